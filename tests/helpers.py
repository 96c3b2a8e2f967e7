import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch
import yaml
from PIL import Image, ImageDraw
from safetensors.torch import load_file

import redomain
from redomain.cli import app
from redomain.config.settings import resolve_settings
from redomain.engine.trainer import Trainer
from redomain.orchestration.job_submissions import build_submission
from redomain.planning.jobs import get_settings_file
from redomain.planning.plan import Plan, collect_dependencies

REPOSITORY = Path(__file__).parents[1]
COLOURS = {"blue": (40, 60, 220), "green": (40, 180, 60), "red": (220, 40, 40)}
SHAPES = ("bar", "disc", "ring")
RUN = ("redomain", "run", "--config", "params.yaml")
NON_TERMINATING = {
    "train.steps": 10**6,
    "train.selection": "last",
    "compute.checkpoint_seconds": 0.1,
}
TINY_SETTINGS = {
    "preset": "demo",
    "train.steps": 12,
    "train.batch_size": 24,
    "train.validate_every": 0.25,
    "stage1.htcl.pretrain_epochs": 1,
    "stage1.htcl.rounds": 2,
    "stage1.htcl.round_epochs": 2,
    "compute.device": "cpu",
}
CHECKPOINT_EVERY_STEP = {"compute.checkpoint_seconds": 0}


def make_images(root, per_class=10, seed=0, domains=COLOURS):
    """Write noisy shape images. The shape is the class and the colour is the domain."""
    rng = np.random.default_rng(seed)
    for domain in domains:
        for shape in SHAPES:
            (root / domain / shape).mkdir(parents=True, exist_ok=True)
            for index in range(per_class):
                image = Image.fromarray(rng.integers(190, 256, (32, 40, 3), np.uint8))
                x, y = rng.integers(4, 12, 2)
                draw, colour = ImageDraw.Draw(image), COLOURS[domain]
                if shape == "bar":
                    draw.rectangle((x, y + 6, x + 22, y + 10), colour)
                else:
                    fill = colour if shape == "disc" else None
                    draw.ellipse((x, y, x + 18, y + 18), fill, colour, 2)
                image.save(root / domain / shape / f"{index}.png")
    return root


def have_equal_weights(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(
        torch.equal(first[key], second[key]) for key in first
    )


def read_parquet_header(path):
    return json.loads(pq.read_schema(path).metadata[b"redomain"])


class Clone:
    """A copy of the repository whose commands use its own, editable, source."""

    def __init__(self, directory, is_copied=False):
        self.directory, self.command_prefix = directory, ()
        directory.mkdir(exist_ok=True)
        self.environment = os.environ | {
            "PYTHONPATH": str(directory / "pipeline"),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "DVC_SITE_CACHE_DIR": str(directory.parent / "dvc-site"),
        }
        if not is_copied:
            self._copy()
            self.run("git", "init", "--quiet")

    def _copy(self):
        directory = self.directory
        ignore_patterns = shutil.ignore_patterns("__pycache__", "cache", "tmp")
        for name in ("pipeline", "workflow", ".dvc"):
            shutil.copytree(REPOSITORY / name, directory / name, ignore=ignore_patterns)
        for name in (
            "Snakefile",
            "dvc.yaml",
            "params.yaml",
            "profiles",
            ".gitignore",
            ".dvcignore",
        ):
            shutil.copy(REPOSITORY / name, directory / name, follow_symlinks=False)

    def drop_privileges(self):
        """Drop root's capabilities, so that file permissions apply to it."""
        if os.geteuid() == 0:
            self.command_prefix = ("setpriv", "--inh-caps=-all", "--bounding-set=-all")

    def start(self, *command):
        return subprocess.Popen(
            (*self.command_prefix, *command),
            cwd=self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *command, succeeds=True):
        process = self.start(*command)
        output = process.communicate(timeout=600)[0]
        assert (process.returncode == 0) == succeeds, output
        return output

    def edit(self, file, old="", new="\nIS_EDITED = True\n"):
        text = (self.directory / file).read_text()
        assert old in text
        (self.directory / file).write_text(text.replace(old, new) if old else text + new)

    def get_result_mtimes(self, *directory_names):
        """Map each file name in `results/<directory_name>` to its mtime in nanoseconds."""
        files = (
            file
            for name in directory_names
            for file in (self.directory / "results" / name).glob("[!.]*")
        )
        return {file.name: file.stat().st_mtime_ns for file in files}


def wait_for_checkpoint(clone, process, job="*"):
    while not (
        checkpoints := list(clone.directory.glob(f"results/checkpoints/{job}/checkpoint.pt"))
    ):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    return checkpoints[0]


def wait_until_stopped(clone):
    for _ in range(100):  # a job may exit after its parent process
        if "Running:" not in (status := redomain.status(clone.directory)):
            break
        time.sleep(0.1)
    return status


def interrupt_at(monkeypatch, call_number):
    """Raise KeyboardInterrupt on call `call_number` of `take_step`. Return the step log."""
    executed_steps, take_step = [], Trainer.take_step

    def take_counted_step(trainer):
        executed_steps.append(trainer.step)
        if len(executed_steps) == call_number:
            raise KeyboardInterrupt
        take_step(trainer)

    monkeypatch.setattr(Trainer, "take_step", take_counted_step)
    return executed_steps


def run_in_process(settings):
    """Run the plan's pending job commands in this process, and return the plan."""
    plan = Plan(resolve_settings(settings), fetch=True)
    for job in collect_dependencies(
        plan.get_required_jobs([*plan.tables, *plan.figures]), only_pending=True
    ):
        command = build_submission(job, get_settings_file(job.settings.values, True), False).command
        app(shlex.split(command)[3:], standalone_mode=False)
    return plan


def create_clone(directory, **settings):
    clone = Clone(directory)
    make_images(directory / "shapes")
    values = TINY_SETTINGS | {
        "data": "shapes",
        "tables": ["table1"],
        "figures": [],
        "targets": ["red"],
        "seeds": [0],
    }
    values |= settings
    train = {key[6:]: values.pop(key) for key in list(values) if key.startswith("train.")}
    # Snakemake's YAML parser reads 5e-3 as a string; DVC's reads it as a float.
    text = yaml.safe_dump(values) + yaml.safe_dump({"train": train}) + "  lr: 5e-3\n"
    (directory / "params.yaml").write_text(text)
    return clone


def read_table(clone, name="table1"):
    return pd.read_csv(clone.directory / f"results/{name}.csv")
