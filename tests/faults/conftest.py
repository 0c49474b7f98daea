import shutil

import pytest

from exgrad_jax import train
from tests.faults import bars


@pytest.fixture(scope="session")
def trained_on_bars(tmp_path_factory):
    return train(bars.config(tmp_path_factory.mktemp("bars")), model=bars.Linear(), data=bars.arrays())


@pytest.fixture
def run(trained_on_bars, tmp_path):
    """A copy of a finished run of `bars.Linear` on `bars.arrays`."""
    return type(trained_on_bars)(shutil.copytree(trained_on_bars.path, tmp_path / "run"))
