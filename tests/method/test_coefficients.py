import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exgrad_jax import solve_coefficients
from tests import reference

# The optima were computed in float64 by another method.
CASES = json.loads(Path(__file__).with_name("solver_cases.json").read_text())
solve = jax.jit(solve_coefficients, static_argnums=3)
FREE = (None, None, None)
pytestmark = pytest.mark.usefixtures("optimised")


def problem(seed, size):
    random = np.random.RandomState(seed)
    responses = size * (random.normal(size=(32, 3)) + random.normal(size=3) * random.uniform(0, 2))
    return responses.astype(np.float32), random.normal(0, 2, 32).astype(np.float32)


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_recorded_cases_in_float32(case):
    beta = solve_coefficients(np.float32(case["responses"]), np.float32(case["margins"]), case["radius"])
    chex.assert_type(beta, np.float32)
    assert np.linalg.norm(beta - np.array(case["beta"])) <= case["tolerance"]


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    power=st.floats(-6, 1),
    radius=st.floats(0.9, 3),
    fixed=st.sampled_from([FREE, FREE, (-0.2, None, None), (None, 0.0, None), (None, None, 0.4)]),
)
def test_the_answer_is_the_optimum(seed, power, radius, fixed):
    responses, margins = problem(seed, 10**power)
    best = reference.best_coefficients(responses.astype(float), margins.astype(float), radius, fixed)
    assert np.linalg.norm(solve(responses, margins, radius, fixed) - best) <= 1e-3


@settings(max_examples=200, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), power=st.floats(-35, 12), radius=st.floats(0.57736, 50), shift=st.floats(-300, 300))
def test_the_answer_is_feasible_at_any_scale(seed, power, radius, shift):
    responses, margins = problem(seed, 10**power)
    beta = np.asarray(solve(responses, margins + np.float32(shift), radius, FREE), float)
    assert abs(beta.sum() - 1) <= 1e-5 * radius
    assert np.linalg.norm(beta) <= radius * (1 + 1e-5)


@pytest.mark.parametrize("size", [1e-4, 0.1, 3])
def test_collinear_responses_reach_the_best_value(size):
    responses, margins = problem(0, size)
    responses[:, 2] = responses[:, 1]
    best = reference.best_coefficients(responses.astype(float), margins.astype(float), 1.0)
    values = [reference.objective(responses, margins, beta) for beta in (solve(responses, margins, 1.0, FREE), best)]
    assert values[0] >= values[1] - 1e-5 * size


@pytest.mark.parametrize(("radius", "lowest"), [(0.8, -0.119), (1.0, -0.333), (1.2, -0.526)])
def test_the_radius_bounds_the_norm_of_beta_itself(radius, lowest):
    assert solve(np.float32([[-1e-3, 0, 0]]), np.zeros(1), radius, FREE)[0] == pytest.approx(lowest, abs=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_response_gives_a_non_finite_beta(bad):
    responses, margins = problem(0, 0.1)
    responses[3, 1] = bad
    assert np.isnan(solve(responses, margins, 1.0, FREE)).all()


def test_two_fixed_coefficients_settle_the_third():
    np.testing.assert_allclose(solve(*problem(0, 1), 1.0, (0.1, None, 0.6)), [0.1, 0.3, 0.6], atol=1e-7)


def test_it_is_straight_line_code_with_no_product_for_an_accelerator_to_round():
    program = solve.lower(*problem(0, 1), 1.0, FREE).as_text()
    assert "stablehlo.while" not in program
    assert "dot_general" not in program


def test_shapes_are_checked():
    with pytest.raises(AssertionError, match=r"responses must be \[batch, 3\]"):
        solve_coefficients(np.zeros((3, 8)), np.zeros(8), 1.0)
