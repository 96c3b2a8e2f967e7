"""Builds the shell command and resource requests that Snakemake receives for a job."""

import math
import os
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from redomain.artifacts.pretrained_weights import NON_TIMM_BACKBONES
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.orchestration.fork_server import format_launcher
from redomain.planning.jobs import Job
from redomain.planning.plan import collect_dependencies

_DEFAULT_THREAD_COUNT = 4
_CACHE_THREAD_COUNT = 8
_GPU_JOB_THREAD_COUNT = 2  # host load is low, and fewer threads let more jobs share the GPUs
SHORT_GROUP = "short"  # the profile's `group-components` says how many of these to merge
_SHORT_JOB_TIME_DIVISOR = 24  # 12 trainings and their evaluations request compute.minutes in all
_SHORT_TRIAL_TIME_DIVISOR = 240  # a submission holds all trials of its runs


class JobSubmission(NamedTuple):
    """A job's shell command and Snakemake resources. The default command fails if it is run."""

    command: str = "false"
    launcher: str = ""  # the prefix that runs `command` in the fork server
    threads: int = 1
    mem_mb: int = 2000
    runtime: int = 30  # minutes
    gpu: int = 0
    group: str | None = None  # the Snakemake group, in which jobs share a cluster submission
    inputs: tuple[str, ...] = ()  # of a job in a group, so that the node can order the group

    @property
    def group_slots(self) -> int:
        """The job's use of the one slot of its submission, which makes a group run serially."""
        return int(self.group is not None)


def build_submission(job: Job, settings_file: Path, on_cluster: bool) -> JobSubmission:
    """Return the command and resource requests for `job`.

    Args:
        job: The job to submit.
        settings_file: The file to pass as `--config`, from `get_settings_file`.
        on_cluster: Whether a cluster executor runs the job.
    """
    source_option = f"--source={','.join(job.modules)}={compute_source_digest(*job.modules)}"
    # The features job has done all the work for which a probe's evaluation could use a GPU.
    evaluates_adapter = job.step == "evaluate" and job.settings.train.freeze_backbone
    options = [f"--config={settings_file}", "--overwrite"]
    options += ["--set=compute.device=cpu"] * evaluates_adapter
    command = format_command(source_option, job.subcommand, *options, *job.arguments)
    launcher = format_launcher([*job.modules, *_list_deferred_imports(job)])
    if job.step == "prepare":
        return JobSubmission(command, launcher, _CACHE_THREAD_COUNT, mem_mb=8000, runtime=120)
    if not job.is_long_running and job.step not in ("features", "evaluate"):
        return JobSubmission(command, launcher)
    compute = job.settings.compute
    is_adapter_job = job.trains_adapter or evaluates_adapter
    device = "cpu" if is_adapter_job else compute.device
    requests_gpu = device == "cuda" or (device == "auto" and on_cluster and _has_cluster_gpus())
    minutes = (
        compute.minutes
        if job.step != "evaluate"
        else JobSubmission().runtime * (1 if requests_gpu else 4)
    )
    has_local_gpu = not on_cluster and device != "cpu" and _has_local_gpu()
    default_thread_count = _GPU_JOB_THREAD_COUNT if has_local_gpu else _DEFAULT_THREAD_COUNT
    # An adapter's operations are so small that threads mostly wait for each other.
    thread_count = compute.threads or (1 if is_adapter_job else default_thread_count)
    if job.step == "features" and not on_cluster and job.settings.preset != "demo":  # others wait
        thread_count = max(thread_count, _CACHE_THREAD_COUNT)
    return JobSubmission(
        command, launcher, thread_count, compute.memory_gb * 1000, minutes, int(requests_gpu)
    )


def assign_group(job: Job, submission: JobSubmission) -> JobSubmission:
    """Return `submission` as a member of a cluster group, if `job` and its labelling are short.

    A group waits for all of its inputs, so a long labelling that failed would block other runs.
    """
    pending_jobs = collect_dependencies([job], only_pending=True)
    if not job.is_short or any(
        other.is_long_running and not other.is_short for other in pending_jobs
    ):
        return submission
    divisor = _SHORT_TRIAL_TIME_DIVISOR if job.step == "trial" else _SHORT_JOB_TIME_DIVISOR
    return submission._replace(
        group=SHORT_GROUP,
        runtime=math.ceil(job.settings.compute.minutes / divisor),
        inputs=tuple(dependency.output for dependency in job.dependencies),
    )


def format_command(*arguments: str) -> str:
    """Return the shell command that runs redomain with `arguments` in this interpreter."""
    return shlex.join([sys.executable, "-m", "redomain", *arguments])


def _list_deferred_imports(job: Job) -> list[str]:
    """Return the slow imports that `job` makes inside functions, for the fork server to preload."""
    if not job.is_long_running and job.step not in ("features", "evaluate"):
        return []
    modules = ["huggingface_hub.file_download"]  # locates pretrained weights
    if job.is_long_running:
        modules.append("torch._dynamo")  # imported by the optimisers
    runs_model = job.step in ("trial", "train", "evaluate")
    if runs_model and job.settings.train.backbone not in NON_TIMM_BACKBONES:
        modules.append("timm")
    return modules


@cache
def _has_cluster_gpus() -> bool:
    process = subprocess.run("sinfo --noheader --format=%G", shell=True, capture_output=True)
    return b"gpu" in process.stdout


@cache
def _has_local_gpu() -> bool:
    """Query nvidia-smi, since planning must not import torch."""
    process = subprocess.run("nvidia-smi --list-gpus", shell=True, capture_output=True)
    return process.stdout.startswith(b"GPU") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
