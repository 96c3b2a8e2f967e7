"""End-to-end timings of command-line invocations."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from statistics import median

import pandas as pd

from benchmarks.photos import generate_photos
from redomain.artifacts import headers
from redomain.config import yaml_io
from redomain.config.settings import resolve_settings
from redomain.locations import WORKFLOW
from redomain.planning.plan import Plan
from redomain.utils.filesystem import write_text

REDOMAIN_COMMAND = [sys.executable, "-m", "redomain"]
# A child inherits its parent's peak RSS, so a small intermediate process launches the command.
_MEASURE_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
"""


def _measure_command(*command: object) -> tuple[float, float, float]:
    """Run `command`, and return its wall-clock seconds, CPU seconds and peak RSS in bytes."""
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _MEASURE_SCRIPT, *map(str, command)])
    cpu_seconds, peak_bytes = map(float, output.split())
    return time.perf_counter() - start_time, cpu_seconds, peak_bytes


def measure_startup(data: Path, scratch_directory: Path) -> None:
    """Print the time of `--help`, and of a workflow whose jobs are all finished."""
    seconds = median(_measure_command(*REDOMAIN_COMMAND, "--help")[0] for _ in range(5))
    print(f"  redomain --help   {seconds:.2f} s")
    with chdir(scratch_directory):
        overrides = {"data": str(data), "seeds": list(range(20))}
        yaml_io.write_settings(Path("settings.yaml"), overrides)
        plan = Plan(resolve_settings(overrides), fetch=True)
        # Planning only checks that these files exist, so placeholders replace days of training.
        for run in plan.list_runs("table1"):
            scores = {"method": run.method, "labeller": run.labeller, "idle_steps": {}}
            scores |= {"skipped": {}, "versions": {}, "dtype": "float32"}
            scores |= {"target": run.target, "worst_domain": None, "worst_domain_accuracy": None}
            scores |= {"accuracy_by_class": {}, "accuracy_by_domain": {}, "confusion": {}}
            scores |= dict.fromkeys(["seed", "steps", "train_seconds", "images"], 0)
            scores |= dict.fromkeys(["accuracy", "balanced_accuracy"], 0)
            scores |= dict.fromkeys(
                ["val_accuracy", "target_accuracy", "changed_domain_percent"], 0
            )
            write_text(
                Path(run.evaluate_job.output),
                json.dumps(headers.add_format_fields("scores", scores)),
            )
            write_text(Path(run.train_job.output), "")
        command = [sys.executable, "-m", "snakemake", "--snakefile", WORKFLOW / "Snakefile"]
        command += ["--cores=8", "results/table1.csv", "--configfile=settings.yaml"]
        _measure_command(*command)  # renders the table
        seconds = median(_measure_command(*command)[0] for _ in range(3))
    image_count = len(plan.get_rows("table1")[0].data.images.samples)
    print(
        f"  nothing to do     {seconds:.2f} s, "
        f"for {len(plan.jobs):,} jobs on {image_count:,} images"
    )


def measure_prepare(scratch_directory: Path) -> None:
    """Print the throughput and peak memory of `redomain prepare` at two dataset sizes."""
    original_files = sorted(generate_photos(scratch_directory / "originals", 1000).rglob("*.jpg"))
    for image_count in (10_000, 100_000):
        root = scratch_directory / "many"
        for index in range(image_count):
            file = root / f"domain{index % 3}" / f"class{index % 100}" / f"{index}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            os.link(original_files[index % len(original_files)], file)
        seconds, cpu_seconds, peak_bytes = _measure_command(
            *REDOMAIN_COMMAND, "prepare", root, "--out", root / "out"
        )
        print(
            f"  {image_count:>7,} images {seconds:6.1f} s {image_count / seconds:6.0f} images/s "
            f"{cpu_seconds / seconds:4.1f} cores busy {peak_bytes / 1e9:5.2f} GB"
        )
        shutil.rmtree(root)


def measure_run(data: Path, targets: str | None, scratch_directory: Path) -> None:
    """Print the time of both HTCL stages and evaluation, including decoding and start-up."""
    targets = targets or max(path.name for path in data.iterdir() if path.is_dir())
    command = [*REDOMAIN_COMMAND, "run", data, "--preset=paper", "--methods=htcl", "--seeds=0"]
    command += [f"--targets={targets}", f"--workdir={scratch_directory / 'run'}"]
    command += ["--set=compute.cuda_graphs=true", "--set=compute.jobs_per_gpu=0"]
    seconds, cpu_seconds, _ = _measure_command(*command)
    print(f"  {targets}: {seconds:.0f} s, {cpu_seconds / seconds:.1f} cores busy")
    for run in pd.read_csv(scratch_directory / "run/results/runs.csv").itertuples():
        print(f"    {run.target}: {run.steps:,} steps of stage 2 in {run.train_seconds:.0f} s")
