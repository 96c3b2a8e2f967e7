"""Compares the step time and peak memory of implementations, in interleaved rounds.

Each measurement runs in a new process, so that it has its own heap and peak RSS.
"""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any, NamedTuple

import torch

StepFactory = Callable[[], Callable[[], None]]  # does the setup, and returns the step function
_GPU_STEP_COUNT = 20  # GPU execution is asynchronous, so each timing covers many steps


def run_in_subprocess(function: Callable, *arguments: Any) -> Any:
    """Return `function(*arguments)`, computed in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_seconds(function: Callable[[], Any], call_count: int = 1) -> float:
    """Return the mean seconds per call of `function`, including pending GPU work."""
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / call_count


class Measurement(NamedTuple):
    """The step times and peak memory of one implementation in one round."""

    step_seconds: list[float]
    peak_gb: float
    host_seconds: float | None = None  # on a GPU: until a step returns, from an idle device
    device_seconds: float | None = None  # on a GPU: the sum of a step's kernels and copies


def compare_implementations(
    implementations: dict[str, StepFactory], image_count: int, round_count: int, step_count: int
) -> None:
    """Print each implementation's median step time and peak memory, and ratios to the first."""
    results: dict[str, list[Measurement]] = {name: [] for name in implementations}
    for round_index in range(round_count):
        for name, build_step in implementations.items():
            results[name].append(run_in_subprocess(_measure_implementation, build_step, step_count))
            if round_index == round_count - 1:
                reference = next(iter(results.values()))
                print(f"  {name:<24} {_format_row(results[name], reference, image_count)}")


def _format_row(
    measurements: list[Measurement], reference: list[Measurement], image_count: int
) -> str:
    times_ms, reference_times_ms = (
        [1e3 * seconds for result in results for seconds in result.step_seconds]
        for results in (measurements, reference)
    )
    peak, reference_peak = (
        max(result.peak_gb for result in results) for results in (measurements, reference)
    )
    median_ms, last = median(times_ms), measurements[-1]
    row = (
        f"{median_ms:7.1f} ms ({min(times_ms):.1f}–{max(times_ms):.1f}) "
        f"{1e3 * image_count / median_ms:7.1f} images/s {peak:5.1f} GB   "
        f"{median(reference_times_ms) / median_ms:.2f}x the speed, "
        f"{peak / reference_peak:.2f} of the memory"
    )
    if last.host_seconds is None:
        return row
    return (
        f"{row}; host {1e3 * last.host_seconds:.1f} ms, device {1e3 * last.device_seconds:.1f} ms"
    )


def _measure_implementation(build_step: StepFactory, step_count: int) -> Measurement:
    # Otherwise DataLoader workers inherit the spawn start method, and each imports torch.
    multiprocessing.set_start_method("fork", force=True)
    take_step = build_step()
    if not torch.cuda.is_available():
        measure_seconds(take_step, 3)  # warm-up: kernel selection and heap growth
        step_seconds = [measure_seconds(take_step) for _ in range(step_count)]
        return Measurement(
            step_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        )
    measure_seconds(take_step, _GPU_STEP_COUNT)  # warm-up, which also drains the prefetched batches
    step_seconds = [measure_seconds(take_step, _GPU_STEP_COUNT) for _ in range(step_count)]
    peak_gb = torch.cuda.max_memory_allocated() / 1e9
    return Measurement(
        step_seconds, peak_gb, _measure_host_seconds(take_step), _measure_device_seconds(take_step)
    )


def _measure_host_seconds(take_step: Callable[[], None], step_count: int = 8) -> float:
    total_seconds = 0.0
    for _ in range(step_count):
        start_time = time.perf_counter()
        take_step()
        total_seconds += time.perf_counter() - start_time
        torch.cuda.synchronize()
    return total_seconds / step_count


def _measure_device_seconds(take_step: Callable[[], None], step_count: int = 2) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        measure_seconds(take_step, step_count)
    return sum(event.self_device_time_total for event in profile.key_averages()) / 1e6 / step_count
