import subprocess
import sys

import numpy as np
import pytest

from exgrad_jax.attacks.verdicts import BROKEN, SURVIVED, UNTRIED, Verdicts
from tests.processes import ROOT

BREAKS = {"pgd": [1], "apgd-ce": [1, 2], "apgd-t": [2, 3], "fab-t": [], "square": [4], "ours": [5]}
ALL = np.arange(6)


@pytest.fixture
def verdicts():
    """Image 0 is misclassified."""
    verdicts = Verdicts(6)
    verdicts.record("clean", ALL, ALL == 0)
    return verdicts


def work(verdicts, names, indices=ALL):
    asked = []
    for name, remaining in verdicts.pending(names, indices):
        asked.append((name, remaining.tolist()))
        verdicts.record(name, remaining, np.isin(remaining, BREAKS[name]))
    return asked


def test_each_stage_gets_what_the_earlier_ones_left(verdicts):
    assert work(verdicts, ["autoattack", "clean", "pgd"]) == [
        ("pgd", [1, 2, 3, 4, 5]),
        ("apgd-ce", [1, 2, 3, 4, 5]),
        ("apgd-t", [3, 4, 5]),
        ("fab-t", [4, 5]),
        ("square", [4, 5]),
    ]
    assert verdicts.table["apgd-t"].tolist() == [UNTRIED] * 3 + [BROKEN, SURVIVED, SURVIVED]
    assert verdicts.survivors(["autoattack"], ALL).tolist() == [False] * 5 + [True]


def test_an_attack_that_is_wanted_alone_gets_every_correct_image(verdicts):
    asked = dict(work(verdicts, ["ours", "autoattack", "apgd-t"]))
    assert list(asked) == ["apgd-ce", "apgd-t", "fab-t", "square", "ours"]
    assert asked["apgd-t"] == asked["ours"] == [1, 2, 3, 4, 5] and asked["fab-t"] == [4, 5]


def test_no_work_is_done_twice(verdicts):
    assert work(verdicts, ["autoattack"], [0, 2, 3]) == [("apgd-ce", [2, 3]), ("apgd-t", [3])]
    assert work(verdicts, ["apgd-t"]) == [("apgd-t", [1, 2, 4, 5])]
    assert work(verdicts, ["autoattack"]) == [("apgd-ce", [1, 4, 5]), ("fab-t", [4, 5]), ("square", [4, 5])]
    assert work(verdicts, ["autoattack", "apgd-t"]) == []


def test_survivors_are_unknown_until_every_image_is_decided(verdicts):
    work(verdicts, ["autoattack"])
    assert verdicts.survivors(["apgd-t"], ALL) is None
    assert verdicts.survivors(["apgd-t"], [5, 0, 3]).tolist() == [True, False, False]
    assert verdicts.survivors([], [0, 1]).tolist() == [False, True]
    assert Verdicts(2).survivors(["clean"], [0]) is None


def test_the_names_and_the_verdicts_load_without_jax():
    code = (
        "import sys; from exgrad_jax.attacks import catalog, norms, verdicts;"
        "assert {'linf', 'l2'} <= set(norms.NAMES) and 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
