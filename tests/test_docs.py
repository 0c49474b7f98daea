"""The Python examples of the README and of the transformation's page run, and what they train learns."""

import re

import numpy as np
import pytest

from tests.processes import ROOT


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_example_learns():
    (example,) = examples("README.md")
    names = {}
    exec(example, names)
    assert names["diagnostics"](names["opt_state"]).adversarial_accuracy > 0.7


@pytest.mark.parametrize("number", range(1, len(examples("docs/transformation.md"))))
def test_each_example_of_the_transformation_takes_a_step(number):
    setup, *rest = examples("docs/transformation.md")
    names = {}
    exec(setup + rest[number - 1], names)
    assert np.sum(names["last"].beta) == pytest.approx(1, abs=1e-4)
    assert np.isfinite(names["last"].adversarial_loss)
