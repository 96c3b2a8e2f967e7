"""python -m benchmarks [PART]... [--data DIRECTORY] [--peer FILE]"""

import runpy
import sys
import tempfile
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

import redomain
from benchmarks import baseline, commands, overheads, tuned
from benchmarks.photos import generate_photos
from benchmarks.race import compare_implementations, run_in_subprocess
from redomain.engine.devices import choose_dtype

Part = StrEnum(
    "Part",
    ["step", "stage1", "fvd", "scoring", "run", "methods", "bookkeeping", "startup", "prepare"],
)
GPU_PARTS = [Part.step, Part.stage1, Part.fvd, Part.scoring, Part.run]


def load_peer(file: Path, data: Path) -> Callable[[], None]:
    """Return the step function that `stage2(data)` in the Python `file` builds."""
    return runpy.run_path(str(file))["stage2"](data)


def main(
    parts: Annotated[
        list[Part] | None, typer.Argument(help="Default: the parts that suit the device.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="A domain/class/image directory. Default: synthetic images.")
    ] = None,
    peer: Annotated[
        Path | None,
        typer.Option(help="A Python file whose stage2(data) returns a third-party HTCL step."),
    ] = None,
    targets: Annotated[
        str | None,
        typer.Option(help="Target domains for the part `run`. Default: the last domain."),
    ] = None,
    rounds: Annotated[int | None, typer.Option(help="Default: 2 on a CPU, 1 on a GPU.")] = None,
) -> None:
    """Run the speed and memory benchmarks, and print the results."""
    on_gpu = torch.cuda.is_available()
    parts = parts or (GPU_PARTS if on_gpu else [part for part in Part if part != Part.run])
    rounds = rounds or (1 if on_gpu else 2)
    sys.stdout.reconfigure(line_buffering=True)
    device_name = (
        torch.cuda.get_device_name() if on_gpu else torch.cpu.get_capabilities()["cpu_name"]
    )
    print(f"{device_name}, {torch.get_num_threads()} threads, torch {torch.__version__}")

    with tempfile.TemporaryDirectory() as directory:
        scratch_directory = Path(directory)
        photos = (
            data.absolute()
            if data
            else generate_photos(scratch_directory / "photos", 2000, domain_count=4)
        )

        def prepare_images(preset: str) -> Path:
            return redomain.prepare(photos, scratch_directory / f"for-{preset}", {"preset": preset})

        if Part.step in parts:
            print("One HTCL step: ResNet-50, 96 images of 224 px")
            implementations = {"peer": partial(load_peer, peer, photos)} if peer else {}
            implementations["baseline"] = partial(baseline.build_stage2_step, photos)
            build_redomain_step = partial(tuned.build_stage2_step, prepare_images("paper"))
            if on_gpu:
                implementations["redomain, not captured"] = partial(
                    build_redomain_step, use_cuda_graphs=False
                )
            else:
                implementations["baseline, keeping memory"] = partial(
                    baseline.build_stage2_step, photos, True
                )
                if choose_dtype("auto", tuned.DEVICE) == torch.bfloat16:
                    implementations["redomain, fp32"] = partial(build_redomain_step, "fp32")
            implementations["redomain"] = build_redomain_step
            compare_implementations(implementations, 96, rounds, step_count=3)
        if Part.stage1 in parts:
            print("One stage-1 step with L_H: ResNet-18, 64 images of 224 px")
            implementations = {
                "baseline": partial(baseline.build_stage1_step, photos),
                "redomain": partial(tuned.build_stage1_step, prepare_images("paper")),
            }
            compare_implementations(implementations, 64, rounds, step_count=6)
        if Part.fvd in parts:
            print("One FVD step: ResNet-18, 96 images of 224 px")
            implementations = {
                "baseline": partial(baseline.build_fvd_step, photos),
                "redomain": partial(tuned.build_fvd_step, prepare_images("paper")),
            }
            compare_implementations(implementations, 96, rounds, step_count=3)
        if Part.scoring in parts:
            print("Validation and scoring: ResNet-50, 224 px")
            run_in_subprocess(overheads.measure_scoring, prepare_images("paper"), scratch_directory)
        if Part.run in parts:
            print("HTCL in the paper preset, from the image files to the table")
            commands.measure_run(photos, targets, scratch_directory)
        if Part.methods in parts:
            print("Each method's step: ResNet-18, 96 images of 112 px")
            run_in_subprocess(overheads.measure_methods, prepare_images("laptop"), rounds)
        if Part.bookkeeping in parts:
            print("SWAD, checkpoints and logging")
            for preset in ("laptop", "paper"):
                run_in_subprocess(
                    overheads.measure_bookkeeping, prepare_images(preset), preset, scratch_directory
                )
        if Part.startup in parts:
            print("Start-up")
            commands.measure_startup(photos, scratch_directory)
        if Part.prepare in parts:
            print("prepare, at 112 px")
            commands.measure_prepare(scratch_directory)


if __name__ == "__main__":
    typer.run(main)
