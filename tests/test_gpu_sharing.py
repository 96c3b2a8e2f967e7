"""Reservations and memory estimates. None of this needs a GPU."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from redomain import RedomainError
from redomain.config.settings import Compute
from redomain.engine import devices
from redomain.engine.gpu_memory import Workload
from redomain.engine.gpu_sharing import reserve_gpu


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def reserve(required_bytes, max_job_count=0):
    """Reserve one of two GPUs with 100 free bytes each."""
    return reserve_gpu(["a", "b"], required_bytes, max_job_count, lambda index: 100)


def reserve_and_release(*arguments):
    with reserve(*arguments) as index:
        return index


@pytest.mark.parametrize(
    ("sizes", "max_job_count", "expected"),
    [
        ([40, 40, 40, 40, 40], 0, [0, 1, 0, 1]),
        ([90, 20, 20, 20, 50], 0, [0, 1, 1, 1]),
        ([None, 500, 1], 0, [0, 1]),  # unknown and oversized jobs run alone
        ([1, 1, None], 0, [0, 1]),
        ([1, 1, 1], 1, [0, 1]),
        ([90, 90, 90, 90, 90], 2, [0, 1, 0, 1]),
    ],
)
def test_reservation_blocks_when_gpus_are_full(sizes, max_job_count, expected):
    with ThreadPoolExecutor() as pool:
        with ExitStack() as stack:
            indices = [stack.enter_context(reserve(size, max_job_count)) for size in sizes[:-1]]
            last_reservation = pool.submit(reserve_and_release, sizes[-1], max_job_count)
            with pytest.raises(TimeoutError):
                last_reservation.result(0.1)
        assert indices == expected
        assert last_reservation.result(30) in (0, 1)


def test_killed_job_releases_reservation():
    code = """
import os
from redomain.engine.gpu_sharing import reserve_gpu
with reserve_gpu(["a"], 100, 0, lambda index: 100):
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert reserve_and_release(100) == 0


def test_memory_estimate_includes_activations_and_resident_images():
    def estimate_bytes(image_count, batch_size):
        return Workload("small_cnn", 28, image_count, batch_size).estimate_bytes(10**9)

    first_layer_bytes = 16 * 28 * 28 * 4
    assert first_layer_bytes < estimate_bytes(0, 3) - estimate_bytes(0, 2) < 8 * first_layer_bytes
    assert estimate_bytes(1000, 2) - estimate_bytes(0, 2) == 1000 * 32 * 32 * 3
    assert estimate_bytes(10**6, 2) - estimate_bytes(0, 2) == 10**9 // 4  # larger data is streamed


@pytest.mark.parametrize(("device_count", "slurm_gpus"), [(1, ""), (0, "0")])
def test_unusable_gpu_raises_error(monkeypatch, device_count, slurm_gpus):
    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setenv("SLURM_JOB_GPUS", slurm_gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    message = r"given a GPU.*driver on your system is too old.*compute\.device=cpu"
    with pytest.raises(RedomainError, match=message), devices.acquire_device(Compute()):
        pass
    with devices.acquire_device(Compute(device="cpu")) as device:
        assert device.type == "cpu"
