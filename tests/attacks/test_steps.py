"""The steps of APGD, FAB and Square, apart from any model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax.attacks import scheduler
from exgrad_jax.attacks.apgd import APGD, TargetedAPGD, initial_state
from exgrad_jax.attacks.base import Batch
from exgrad_jax.attacks.classifier import CompiledModel, ModelOutput
from exgrad_jax.attacks.fab import FAB, move_to_plane
from exgrad_jax.attacks.screen import Screen
from exgrad_jax.attacks.square import Square, pattern, window_sides
from exgrad_jax.attacks.threat import Threat
from exgrad_jax.backend import as_written
from tests.attacks.toys import row_model, shortest_move, size

pytestmark = pytest.mark.usefixtures("quick_compilation")
both_norms = pytest.mark.parametrize("norm", ["linf", "l2"])
move = jax.jit(move_to_plane, static_argnums=3)


def batch_of(images):
    zeros = np.zeros(len(images), np.int32)
    return Batch(np.asarray(images, np.float32), zeros, zeros + 1, jax.random.split(jax.random.key(0), len(images)))


def test_apgd_halves_each_step_size_by_its_own_losses():
    count = np.arange(101.0)
    losses = np.stack(
        [
            1 + count,  # always rises: never halved
            0 * count,  # never rises: halved at every checkpoint
            np.where(count == 0, 999, 1 + count),  # rises below its start: halved at every second one
            np.minimum(count, 17) - 20,  # 16 rises of 22, since step 1 is compared with zero
            np.minimum(count, 17) + 20,  # 17 rises of 22
        ],
        axis=1,
    ).astype(np.float32)
    apgd, batch = APGD(Threat(0.125)), batch_of(np.full((5, 1, 1, 1), 0.5))
    state, update, halvings = initial_state(apgd.threat, batch.image), jax.jit(apgd.update), [[] for _ in range(5)]
    for step, loss in enumerate(losses):
        before = np.asarray(state.step_size)
        state = update(batch, state, ModelOutput(None, None, loss, batch.image), np.full(5, step))
        for row in np.flatnonzero(np.asarray(state.step_size) == before / 2):
            halvings[row].append(step)
    every = [22, 41, 57, 70, 80, 87, 93, 99]
    assert halvings == [[], every, every[1::2], every, every[1:]]


def test_apgd_takes_the_same_steps_together_and_one_by_one():
    apgd, rng = APGD(Threat(0.2, "l2")), np.random.default_rng(0)
    images, starts = rng.uniform(0.45, 0.55, (2, 8, 2, 2, 1)).astype(np.float32)
    losses = rng.normal(0.7, size=(101, 8)).cumsum(axis=0).astype(np.float32)  # They rise three times in four.
    gradients = rng.normal(size=(101, *images.shape)).astype(np.float32)

    @jax.jit
    def run(rows):
        def step(state, seen):
            count, loss, gradient = seen
            batch, output = Batch(jnp.array(images)[rows], *[None] * 3), ModelOutput(None, None, loss, gradient)
            return apgd.update(batch, state, output, jnp.full(len(rows), count)), state.point

        seen = jnp.arange(101), jnp.array(losses)[:, rows], jnp.array(gradients)[:, rows]
        return jax.lax.scan(step, initial_state(apgd.threat, jnp.array(starts)[rows]), seen)

    state, together = run(np.arange(8))
    assert len(np.unique(state.step_size)) > 1
    np.testing.assert_allclose(np.hstack([run(np.array([i]))[1] for i in range(8)]), together, atol=1e-5)


@pytest.mark.parametrize(("norm", "expected"), [("linf", [-0.1, -0.3, 0.3]), ("l2", [-0.1, -0.36, 0.18])])
def test_fab_projection_on_worked_examples(norm, expected):
    normals = np.array([[1, 2, -1], [1, 2, -1], [-1, -2, 1], [0, 0, 0], [1, 2, -1]], np.float32)
    moves = move(np.tile([0.1, 0.5, 0.5], (5, 1)), normals, np.array([1.0, 2, -1, 1, 0]), norm)
    np.testing.assert_allclose(moves, [expected, [-0.1, -0.5, 0.5], expected, [0, 0, 0], [0, 0, 0]], atol=1e-6)


@both_norms
@pytest.mark.parametrize("branch", ["cpu", "default"])
def test_fab_projection_agrees_with_sorting(norm, branch, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, **branches: branches[branch](*args))
    rng = np.random.default_rng(0)
    points = rng.uniform(-0.2, 1.2, (60, 200)).clip(0, 1).astype(np.float32)
    normals = rng.normal(size=points.shape) * 10 ** rng.uniform(-3, 1, points.shape) * (rng.random(points.shape) > 0.1)
    offsets = rng.uniform(-0.6, 0.6, 60) * abs(normals).sum(axis=1)
    expected, reached = zip(*map(functools.partial(shortest_move, norm=norm), points, normals, offsets), strict=True)
    assert 0 < sum(reached) < 60
    moves = jax.jit(lambda *plane: move_to_plane(*plane, norm))(points, normals, offsets)
    np.testing.assert_allclose(moves, expected, atol=1e-3)


def test_square_schedule_and_pattern():
    assert window_sides(32, 32) == [29, 20, 14, 10, 7, 5, 4, 3, 2, 1]
    assert window_sides(32, 32, odd=True) == [29, 21, 15, 11, 7, 5, 5, 3, 3, 3]
    expected = [[0.1361, 0.6804, 0.1361], [-0.1291, -0.1291, -0.1291], [-0.1291, -0.6455, -0.1291]]
    np.testing.assert_allclose(pattern(3), expected, atol=1e-4)


def proposals(square, batch, best, counts):
    """The start, and the proposals that follow `best` when each row has made `counts` passes."""
    state = square.start(batch)
    kept = state._replace(point=state.point if best is None else best)
    return state.point, square.update(batch, kept, ModelOutput(None, jnp.zeros(len(counts))), counts).point


def test_linf_square_paints_stripes_and_then_one_window():
    batch, counts = batch_of(np.full((6, 32, 32, 3), 0.5)), np.array([0, 10, 11, 500, 501, 4999])
    start, proposal = jax.device_get(
        jax.jit(proposals, static_argnums=0)(Square(Threat(0.25)), batch, batch.image, counts)
    )
    assert (start == start[:, :1]).all() and set(np.unique(start)) == {0.25, 0.75}
    for image, side in zip(proposal, [29, 29, 20, 10, 7, 3], strict=True):
        top, left, _ = np.argwhere(image != 0.5)[0]
        assert np.sum(image != 0.5) == 3 * side**2
        assert (image[top : top + side, left : left + side] == image[top, left]).all()


def test_l2_square_moves_the_mass_of_one_window_into_another():
    rng, batch = np.random.default_rng(0), batch_of(np.full((8, 12, 16, 3), 0.5))
    before = rng.normal(size=batch.image.shape) / 30
    counts, epsilon, side = np.full(8, 300), 1.0, 5
    _, proposal = jax.jit(proposals, static_argnums=0)(
        Square(Threat(epsilon, "l2")), batch, batch.image + before, counts
    )

    def by_hand(delta, draws):
        first, second = (np.s_[r : r + side, c : c + side] for r, c in (draws[:4].reshape(2, 2) * (7, 11)).astype(int))
        both = np.zeros((12, 16), bool)
        both[first] = both[second] = True
        shape = (pattern(side).T if draws[4] < 0.5 else pattern(side))[..., None] * np.where(draws[5:] < 0.5, -1, 1)
        patch = shape + delta[first] / np.linalg.norm(delta[first], axis=(0, 1))
        budget = np.sqrt((epsilon**2 - np.sum(delta**2)) / 3 + np.sum(delta[both] ** 2, axis=0))
        delta[second], delta[first] = 0, budget * patch / np.linalg.norm(patch, axis=(0, 1))
        return 0.5 + epsilon * delta / np.linalg.norm(delta)

    draws = np.asarray(jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, 300), (8,)))(batch.key))
    np.testing.assert_allclose(proposal, list(map(by_hand, before, draws)), atol=1e-5)


@pytest.mark.parametrize("shape", [(12, 12, 3), (32, 24, 3), (1, 1, 1), (224, 224, 3)])
def test_l2_square_stays_on_the_sphere_at_any_size(shape):
    batch = batch_of(np.full((3, *shape), 0.5))
    for points in jax.jit(proposals, static_argnums=0)(Square(Threat(0.4, "l2")), batch, None, np.array([0, 60, 4999])):
        distances = size(np.asarray(points) - batch.image, "l2")
        assert distances.max() <= 0.4 * (1 + 1e-5)
        assert shape == (1, 1, 1) or distances.min() >= 0.4 * (1 - 1e-5)


@both_norms
def test_every_pass_lowers_for_gpu_and_tpu(norm, monkeypatch):
    monkeypatch.setattr("exgrad_jax.backend.lane_jit", jax.jit)  # in jax 0.11 an inner jit takes no compiler options
    threat, batch = Threat(0.1, norm), batch_of(np.zeros((2, 10, 10, 3)))
    with as_written(True):
        model = CompiledModel(row_model(), jax.ShapeDtypeStruct(batch.image.shape, np.float32))

    def passes(batch):
        rows, results = jnp.arange(2), []
        for attack in (TargetedAPGD(threat), FAB(threat), Square(threat), Screen(threat)):
            progress = scheduler.resume(attack, batch, attack.start(batch), rows, rows)
            for loss in attack.losses:
                output = model.evaluate(progress.state.point, rows, rows, loss)
                progress = scheduler.step(attack, batch, progress, output)
            results.append(progress)
        return results

    assert jax.export.export(jax.jit(passes), platforms=("cuda", "tpu"))(batch).platforms == ("cuda", "tpu")


def test_on_a_gpu_every_program_of_the_model_is_deterministic(monkeypatch):
    asked, jit = [], jax.jit
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "jit", lambda f, **options: asked.append(options.get("compiler_options")) or jit(f))
    images, labels = np.zeros((2, 10, 10, 3), np.float32), np.zeros(2, np.int32)
    model = CompiledModel(row_model(), jax.ShapeDtypeStruct(images.shape, images.dtype))
    for loss in (None, *APGD.losses):
        model.evaluate(images, labels, labels, loss)
    assert len(asked) >= 3 and all(options == {"xla_gpu_deterministic_ops": True} for options in asked)
