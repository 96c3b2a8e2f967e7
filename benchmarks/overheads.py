"""The overhead of each method and of the trainer's bookkeeping, relative to an ERM step."""

import cProfile
import inspect
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.race import measure_seconds
from benchmarks.tuned import build_header, build_trainer
from redomain.batching.batches import DeviceImages
from redomain.config import registry
from redomain.config.settings import Overrides, resolve_settings
from redomain.engine import model_io
from redomain.engine.checkpoint import Checkpoint
from redomain.engine.predictor import Predictor
from redomain.engine.selection import SWAD
from redomain.engine.trainer import Trainer
from redomain.engine.validation import ValidationResult, ValidationSet

# Skips the cheaper first phase of each method that has one.
_MAIN_PHASES = {
    "stage2.fvd.warm_up": 0,
    "stage2.fishr.jump_at": 0,
    "stage2.eqrm.jump_at": 0,
    "stage2.erm_plus_plus.warm_up": 0,
}


def measure_methods(
    prepared_directory: Path,
    round_count: int,
    methods: Sequence[str] = (),
    overrides: Overrides | None = None,
) -> None:
    """Print the step time of `methods` (default: all) in the laptop preset, in interleaved rounds.

    That preset's small network makes a method's overhead most visible.
    """
    settings = {"preset": "laptop", **_MAIN_PHASES, **(overrides or {})}
    trainers = {
        name: build_trainer(prepared_directory, name, settings)
        for name in dict.fromkeys(["erm", *(methods or registry.list_plugins("method"))])
    }
    for trainer in trainers.values():
        measure_seconds(trainer.take_step, 2)  # FVD fills its memory bank
    timings = [
        {name: measure_seconds(trainer.take_step) for name, trainer in trainers.items()}
        for _ in range(5 * round_count)
    ]
    for name in trainers:
        seconds = median(timing[name] for timing in timings)
        ratio = median(timing[name] / timing["erm"] for timing in timings)
        print(f"  {name:<14} {seconds:.3f} s   {ratio:.2f}x erm's")


def measure_bookkeeping(prepared_directory: Path, preset: str, scratch_directory: Path) -> None:
    """Print the share of time outside steps and validation, over one checkpoint interval."""
    calibration_trainer = build_trainer(prepared_directory, "erm", {"preset": preset})
    measure_seconds(calibration_trainer.take_step, 2)
    step_count = round(66 / measure_seconds(calibration_trainer.take_step, 2))
    del calibration_trainer
    trainer = build_trainer(
        prepared_directory, "erm", {"preset": preset, "train.steps": step_count}
    )
    # A monotonically decreasing loss maximises SWAD's state, and so the checkpoint size.
    trainer.validation = lambda model: ValidationResult(1 / trainer.step, 0)
    checkpoint = Checkpoint(scratch_directory / preset, "", interval_seconds=60)
    with cProfile.Profile() as profile:
        trainer.fit(checkpoint)
    seconds = {entry.code: entry.totaltime for entry in profile.getstats()}
    total_seconds, step_seconds, averaging_seconds = (
        seconds[inspect.unwrap(function).__code__]
        for function in (Trainer.fit, Trainer.take_step, SWAD.after_step)
    )
    overhead_share = (total_seconds - step_seconds + averaging_seconds) / total_seconds
    size_gb = checkpoint.file.stat().st_size / 1e9 if checkpoint.file.exists() else 0
    print(
        f"  {preset:<10} {overhead_share:.1%} of {total_seconds:.0f} s, "
        f"with a checkpoint of {size_gb:.2f} GB"
    )


def measure_scoring(prepared_directory: Path, scratch_directory: Path) -> None:
    """Print the time of validation in the training precision, and of evaluation in fp32."""
    trainer = build_trainer(prepared_directory, "erm", {})
    data, device = trainer.data, trainer.device
    image_count = min(len(data.classes), 1600 if device.type == "cuda" else 128)
    indices = np.arange(image_count)
    pixels = data.images.pixels.select(indices)
    validation = ValidationSet(
        DeviceImages(pixels, 224, device), data.classes[indices], data.domains[indices]
    )
    header = build_header("erm", resolve_settings({"preset": "paper"}), data.classes)
    model_io.save_model(scratch_directory / "model.safetensors", trainer.objective, header, [])
    predictor = Predictor(scratch_directory / "model.safetensors", device)
    tasks = {
        "copy to the device": lambda: DeviceImages(pixels, 224, device),
        "validation": lambda: validation(trainer.objective),
        "scoring": lambda: predictor.classify(
            lambda batch: (batch, pixels.read(batch)), data.domains[indices]
        ),
    }
    if device.type != "cuda":
        del tasks["copy to the device"]
    for name, task in tasks.items():
        first_seconds, seconds = measure_seconds(task), measure_seconds(task)
        print(
            f"  {name:<24} {seconds:6.2f} s for {image_count:,} images "
            f"({first_seconds:.2f} s the first time) {image_count / seconds:7.0f} images/s",
            flush=True,
        )
