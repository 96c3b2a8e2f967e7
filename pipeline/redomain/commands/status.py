"""Reports the state of each job: done, running, stopped, failed or left."""

import re
from collections import Counter
from pathlib import Path

from redomain.config.settings import Overrides
from redomain.planning.jobs import OUTPUT_PATTERNS, SCRATCH_DIRECTORY, Job
from redomain.planning.plan import collect_dependencies
from redomain.planning.plan_loader import load_plan
from redomain.reporting.text_table import TextTable
from redomain.utils.filesystem import PathLike, get_lock_file, is_lock_held

_STATES = ("done", "running", "stopped", "failed", "left")
_ERROR_PATTERN = re.compile(r"[\w.]*(Error|Exception)\b|Traceback")


def status(workdir: PathLike = ".", settings: Overrides | None = None) -> str:
    """Return job counts by step and state, as text, for the tables and figures in use.

    `settings` is as for `table`.
    """
    with load_plan(workdir, settings, fetch=False) as plan:
        names = plan.list_tables_in_use()
        required_jobs = plan.get_required_jobs(names, known=True)
        pending = set(collect_dependencies(required_jobs, only_pending=True))
        states = {
            job: _get_job_state(job)
            for job in collect_dependencies(required_jobs)
            if job in pending or job.is_done
        }
        notes = [
            line
            for listed_state in ("running", "stopped", "failed")
            for job, state in states.items()
            if state == listed_state
            for line in (
                f"{state.capitalize()}: {job.log}",
                f"    {_read_log_summary(job.log)}",
            )
        ]
        if "stopped" in states.values():
            notes.append(
                "A stopped job logged no error: it was interrupted, or killed for time or memory. "
                "Repeat the command to resume it."
            )
        notes += filter(None, [plan.describe_absent_inputs()])
    counts = Counter((job.step, state) for job, state in states.items())
    has_trials = any(job.step == "trial" for job in states)
    steps = [step for step in OUTPUT_PATTERNS if step != "trial" or has_trials]
    rows = [[step, *(f"{counts[step, state]:,}" for state in _STATES)] for step in steps]
    title = f"Jobs for {', '.join(names)} (preset {plan.settings.preset})"
    return TextTable(title, [["step", *_STATES], *rows], 1, notes).to_text()


def _get_job_state(job: Job) -> str:
    if job.is_done:
        return "done"
    output, scratch_directory = job.output_file, job.settings.directory / SCRATCH_DIRECTORY
    lock_file = get_lock_file(output, None if job.step == "features" else scratch_directory)
    if is_lock_held(get_lock_file(output.with_name("pixels.npy"))) or is_lock_held(lock_file):
        return "running"
    if not job.log.exists():
        return "left"
    if _ERROR_PATTERN.match(_read_log_summary(job.log)):
        return "failed"
    # A killed job logs no error, but its lock file remains. A starting job has no lock file yet.
    return "stopped" if lock_file.exists() else "left"


def _read_log_summary(log_file: Path) -> str:
    """Return the first line of the last error in `log_file`, or its last line if it has none."""
    lines = log_file.read_text(errors="replace").splitlines() if log_file.exists() else []
    lines = [line for line in lines if _ERROR_PATTERN.match(line)] or lines
    return lines[-1] if lines else "(nothing logged)"
