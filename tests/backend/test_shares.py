import os

import pytest

from exgrad_jax.backend import allocator, cores, shares


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(shares, "has_gpu_support", lambda: True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")


@pytest.mark.parametrize(
    ("count", "one_each", "gpus"),
    [(4, True, "4 5 6 7"), (2, True, "4 5"), (2, False, "45 67"), (3, False, "4 5 6"), (6, False, "4 5 6 7 4 5")],
)
def test_the_gpus_and_the_cores_are_divided(four_gpus, count, one_each, gpus):
    parts = shares.divide(count, 8, one_each)
    assert " ".join("".join(part.gpus) for part in parts) == gpus
    assert {part.has_company for part in parts} == {count > 4}
    used = [core for part in parts for core in part.cores]
    assert len(set(used)) == len(used) == 8 // count * count


def test_a_gpus_host_keeps_its_allocator(four_gpus, monkeypatch):
    monkeypatch.setattr(allocator, "tune", pytest.fail)
    monkeypatch.setattr(cores, "requested", False)
    cores.use_all_cores()
    assert not cores.requested
