import os
import tempfile

import pytest

_cache = tempfile.TemporaryDirectory()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on an NVIDIA GPU, in true float32")


def pytest_configure(config):
    """This comes before JAX loads."""
    # The tests of several devices run in subprocesses.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")
    if config.getoption("gpu"):
        # The tests expect float32's rounding, and results that repeat. `make check-device` covers the defaults.
        flags = "--xla_gpu_deterministic_ops --xla_gpu_enable_triton_gemm=false"
        os.environ.update(JAX_PLATFORMS="cuda,cpu", NVIDIA_TF32_OVERRIDE="0", XLA_FLAGS=flags)
        os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_DISABLE_MOST_OPTIMIZATIONS="0")
    # Tests compile the same small programs again and again, in this process and its children.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    # Compiling takes most of the tests' time. Those of numerical detail ask for `optimised`, to run what users run.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("gpu") and item.get_closest_marker("cpu"):
            item.add_marker(pytest.mark.skip(reason="it is about the CPU"))


@pytest.fixture(scope="module")
def optimised():
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
