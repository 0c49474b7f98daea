"""What a process asks of JAX when it joins a job. No connection is made."""

import jax
import pytest

from exgrad_jax.backend import hosts


@pytest.fixture
def asked(monkeypatch):
    """The options of `jax.distributed.initialize`, and the settings that were changed before it."""
    options = {}
    monkeypatch.setattr(jax.distributed, "initialize", options.update)
    monkeypatch.setattr(jax.config, "update", options.__setitem__)

    def join(distributed=None, **environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        with hosts.joined(distributed):
            return options

    return join


@pytest.mark.parametrize(
    ("seen", "tasks", "more", "own"),
    [
        ("0,1,2,3", "4(x2)", {"SLURM_LOCALID": "2"}, [2]),
        ("0,1,2,3", "1(x2)", {"SLURM_LOCALID": "0"}, [0, 1, 2, 3]),
        ("4,5,6,7", "4,2", {"SLURM_LOCALID": "1"}, [2, 3]),
        ("0", "4(x2)", {"SLURM_LOCALID": "3"}, [0]),
        ("0,1", "2(x2)", {"SLURM_LOCALID": "1", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("0,1", "2(x2)", {"SLURM_LOCALID": "1", "SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=2"}, [0, 1]),
        ("", "2(x2)", {"SLURM_LOCALID": "1"}, None),
    ],
)
def test_a_slurm_task_takes_its_own_gpus(asked, seen, tasks, more, own):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NODEID": "1", "SLURM_STEP_TASKS_PER_NODE": tasks}
    assert asked(**step, **more, CUDA_VISIBLE_DEVICES=seen)["local_device_ids"] == own


def test_a_lone_task_joins_nothing(asked):
    assert not asked(SLURM_STEP_NUM_TASKS="1")


@pytest.mark.parametrize(
    ("host", "is_bound"), [("node1", False), ("127.0.0.1", True), ("[::1]", True), ("localhost", True)]
)
def test_only_an_exact_address_is_bound_and_the_cache_is_off(asked, host, is_bound):
    options = asked(f"{host}:8476,2,0")
    assert options["coordinator_bind_address"] == (f"{host}:8476" if is_bound else None)
    assert options["jax_enable_compilation_cache"] is False
