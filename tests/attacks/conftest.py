import jax
import pytest

from exgrad_jax.attacks.square import Square


@pytest.fixture
def quick_compilation():
    """On toy models, compiling the attacks takes longer than running them."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def short_square(monkeypatch):
    """The budget is compiled in, so a test that shortens it needs an epsilon which no other test uses."""
    monkeypatch.setattr(Square, "passes", 3 * Square.check_every)


@pytest.fixture(autouse=True, scope="module")
def _as_users_run_them(optimised):
    """The attacks' loops are long, and their rounding matters."""
