"""The `Job` type and the output paths, which are relative to the workflow directory.

Each output name ends in the job key. A job is therefore done if its output exists, on any machine
and regardless of the file's modification time.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from redomain.artifacts.hashing import compute_digest
from redomain.artifacts.job_keys import INSTANT_LABELLERS, list_feature_sources, trains_backbone
from redomain.artifacts.trial_files import RECORD_PATTERN
from redomain.config import yaml_io
from redomain.config.settings import Overrides, Settings

OUTPUT_PATTERNS = {
    "prepare": "data/prepared/{name}/samples.parquet",
    "features": "data/features/{name}.json",
    "split": "results/splits/{name}.parquet",
    "labels": "results/labels/{name}.parquet",
    "trial": RECORD_PATTERN,
    "train": "results/models/{name}.safetensors",
    "evaluate": "results/scores/{name}.json",
}
# Their outputs are caches: DVC does not track them, and only a pending job makes them necessary.
CACHE_STEPS = ("prepare", "features")
SCRATCH_DIRECTORY = "results/checkpoints"
LOG_DIRECTORY = "results/logs"
STATE_DIRECTORY = Path("results/.state")  # inter-process state, which may be deleted at any time
WORKFLOW_LOCK = STATE_DIRECTORY / "lock"


@dataclass(frozen=True, eq=False)
class Job:
    """One invocation of a pipeline step. Jobs compare and hash by object identity.

    Attributes:
        step: A key of `OUTPUT_PATTERNS`.
        output: The file that the job writes, relative to the workflow directory.
        dependencies: The jobs whose outputs it reads.
        arguments: The command-line arguments of the subcommand.
        modules: The entry modules from which its source digest is traced.
        settings: The settings that it runs with.
        labeller: The labeller name or labels file of a `labels` job. None for the other steps.
        selects_trial: Whether a `train` job takes its model from the best trial of a search.
        optional_outputs: The files that such a job may reuse or write, depending on the results.
    """

    step: str
    output: str
    dependencies: tuple[Job, ...]
    arguments: tuple[str, ...]
    modules: tuple[str, ...]
    settings: Settings
    labeller: str | None = None
    selects_trial: bool = False
    optional_outputs: tuple[str, ...] = ()

    @property
    def subcommand(self) -> str:
        """The redomain command that takes `arguments`."""
        return "trial" if self.selects_trial else self.step

    @property
    def is_training(self) -> bool:
        """Whether the job counts as a training: a trial, or a run without a search."""
        return self.step in ("trial", "train") and not self.selects_trial

    @property
    def output_file(self) -> Path:
        """The file system path of `output`."""
        return self.settings.directory / self.output

    @property
    def is_done(self) -> bool:
        """Whether the output exists. Scores also require their model, which runs.csv refers to."""
        required_jobs = [self, *(job for job in self.dependencies if job.step == "train")]
        return all(job.output_file.exists() for job in required_jobs)

    @property
    def is_long_running(self) -> bool:
        """Whether the job may train, or is `labels` outside `INSTANT_LABELLERS`."""
        return self.step in ("labels", "trial", "train") and self.labeller not in INSTANT_LABELLERS

    @property
    def trains_adapter(self) -> bool:
        """Whether the job trains only an adapter on cached features, which runs on the CPU."""
        is_training = (
            trains_backbone(self.labeller) if self.labeller else self.step in ("trial", "train")
        )
        return is_training and self.settings.train.freeze_backbone

    @property
    def is_short(self) -> bool:
        """Whether a cluster job takes seconds, so that it should share a submission."""
        if self.step not in ("labels", "trial", "train", "evaluate"):
            return False
        if self.settings.preset == "demo" or self.trains_adapter:
            return True
        if self.labeller and not list_feature_sources("labels", self.labeller, self.settings):
            return False
        return self.settings.train.freeze_backbone

    @property
    def log(self) -> Path:
        """The file system path of the job's log file."""
        return self.settings.directory / get_log_file(self.step, Path(self.output))


def get_log_file(step: str, output: Path) -> Path:
    """Return the relative path of the log file of the `step` job that writes `output`."""
    stem = output.parent.name if step == "prepare" else output.stem
    return Path(LOG_DIRECTORY, step, f"{stem}.log")


def get_settings_file(values: Overrides, write: bool, directory: Path = Path()) -> Path:
    """Return a snapshot of `values`, relative to `directory`. Create the file if `write` is true.

    Jobs read the snapshot, so that editing params.yaml does not affect a running workflow.
    """
    file = STATE_DIRECTORY / f"settings-{compute_digest(values)}.yaml"
    if write and not (directory / file).exists():
        yaml_io.write_settings(directory / file, values)
    return file


def build_file_name(*parts: str) -> str:
    """Join `parts` into a readable name that is safe in any shell and file system.

    Parts are sanitised and truncated, so the last must be a job key to keep the name unique.
    """
    return "-".join(re.sub(r"[^a-z0-9]+", "_", part.lower())[:32] for part in parts)
