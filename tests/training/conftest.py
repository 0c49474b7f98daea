import shutil

import numpy as np
import pytest

from exgrad_jax import train
from tests import toys
from tests.training import runs


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "stripes.npz"
    np.savez(path, **toys.stripes())
    return path


@pytest.fixture(scope="session")
def unbroken(data, tmp_path_factory):
    return train(runs.config(data, tmp_path_factory.mktemp("unbroken")))


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")
