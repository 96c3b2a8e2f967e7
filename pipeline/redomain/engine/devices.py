"""Device and precision selection."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from redomain.config.settings import Compute
from redomain.engine.gpu_memory import Workload
from redomain.engine.gpu_sharing import reserve_gpu
from redomain.errors import RedomainError

_SLURM_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


@contextmanager
def acquire_device(compute: Compute, workload: Workload | None = None) -> Iterator[torch.device]:
    """Yield a GPU with enough free memory for `workload`, or the CPU if no GPU is used.

    Blocks until a GPU is available. If `workload` is None, the job reserves a whole GPU.

    Raises:
        RedomainError: The job requests or was allocated a GPU that torch cannot use.
    """
    if not _should_use_gpu(compute):
        yield configure_process(torch.device("cpu"))
        return
    gpu_properties = [
        torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())
    ]
    required_bytes = None
    if workload and not compute.jobs_per_gpu:
        required_bytes = workload.estimate_bytes(gpu_properties[0].total_memory)
    with (
        reserve_gpu(
            [str(gpu.uuid) for gpu in gpu_properties],
            required_bytes,
            compute.jobs_per_gpu,
            lambda index: torch.cuda.mem_get_info(index)[0],
        ) as index,
        torch.cuda.device(index),
    ):
        try:
            yield configure_process(torch.device("cuda", index))
        finally:
            torch.cuda.empty_cache()  # the process may outlive its reservation


def _should_use_gpu(compute: Compute) -> bool:
    """Return whether to use a GPU. Raise RedomainError if one is expected but unusable."""
    if compute.device == "cpu" or torch.cuda.is_available():
        return compute.device != "cpu"
    # device_count queries NVML, which works even if the driver is too old for torch's CUDA.
    has_gpu = torch.cuda.device_count() or any(map(os.environ.get, _SLURM_GPU_VARIABLES))
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # by the user
    if compute.device == "auto" and (is_hidden or not has_gpu):
        return False
    reason = "CUDA is not available"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        reason = " ".join(str(error).split())
    origin = "compute.device is cuda" if compute.device == "cuda" else "This job was given a GPU"
    raise RedomainError(
        f"{origin}, but torch {torch.__version__} sees no GPU ({reason}). Install the build of "
        "torch that matches the NVIDIA driver, update the driver, or set compute.device=cpu."
    )


def configure_process(device: torch.device) -> torch.device:
    """Configure this process for training on `device`, and return `device`."""
    # A GPU needs no setup. cuDNN autotuning stays off: it takes many seconds per batch size.
    if device.type == "cpu":
        configure_malloc()
    return device


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype for `precision`, which is `auto`, `bf16` or `fp32`.

    `auto` selects bf16 only if `device` supports it natively: emulation is slower than fp32.
    """
    if precision == "auto":
        if device.type == "cuda":
            has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            capabilities = torch.cpu.get_capabilities()
            has_native_bf16 = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
        precision = "bf16" if has_native_bf16 else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def configure_malloc() -> None:
    """Stop glibc from returning large freed blocks to the kernel, to avoid page faults on reuse."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, fast_bins = -1, -3, 1  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**31 - 1)
        mallopt(fast_bins, 0)  # fastbin chunks prevent freed blocks from coalescing
