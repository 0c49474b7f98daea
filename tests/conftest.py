import os
import tempfile

import pytest

# Before JAX loads. The tests of several devices run in subprocesses.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")
# Tests compile the same small programs again and again, in this process and its children.
_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
# Compiling takes most of the tests' time. Those of numerical detail ask for `optimised`, to run what users run.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


@pytest.fixture(scope="module")
def optimised():
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
