"""Lists and deletes results that the current data and code cannot reuse."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from redomain.artifacts.trial_files import MODEL_PATTERN
from redomain.config.settings import Overrides
from redomain.errors import RedomainError
from redomain.orchestration import dvc_backup
from redomain.planning import history
from redomain.planning.jobs import (
    LOG_DIRECTORY,
    OUTPUT_PATTERNS,
    SCRATCH_DIRECTORY,
    WORKFLOW_LOCK,
    get_log_file,
)
from redomain.planning.plan import Plan, collect_dependencies
from redomain.planning.plan_loader import load_plan
from redomain.utils.filesystem import PathLike, get_lock_file, is_lock_held
from redomain.utils.progress import log_debug

_PARTIAL_FILES = "results/*/.*.partial"


def clean(
    workdir: PathLike = ".",
    settings: Overrides | None = None,
    delete: bool = False,
    all_unused: bool = False,
) -> dict[Path, int]:
    """List outdated results: those whose images, weights or code have changed.

    Args:
        workdir: The directory that contains results/.
        settings: As for `table`.
        delete: Whether to delete the listed paths.
        all_unused: Also list all other results that no table in use needs under `settings`. A
            table is in use if the settings list it or its file is in results/.

    Returns:
        The size in bytes of each file or directory.

    Raises:
        RedomainError: If `delete` is set while a workflow is running in `workdir`.
    """
    with load_plan(workdir, settings) as plan:
        directory = plan.directory
        if delete and is_lock_held(directory / WORKFLOW_LOCK):
            raise RedomainError(f"A workflow is running in {workdir}. Clean when it has ended.")
        paths = _list_unused_paths(plan)
        if not all_unused:
            outdated_paths = _list_job_paths(directory, history.find_outdated_outputs(plan))
            partial_files = {path for path in directory.glob(_PARTIAL_FILES) if path.is_file()}
            paths &= outdated_paths | partial_files
        unused = {path: _compute_size(path) for path in sorted(paths)}
        if delete:
            for path in unused:
                log_debug(f"Deleting {path}")
                if path.is_dir(follow_symlinks=False):
                    shutil.rmtree(path)
                else:
                    path.unlink()
            dvc_backup.sync_backup_links(directory)
    return unused


def _list_unused_paths(plan: Plan) -> set[Path]:
    """Return the generated paths that no table in use needs."""
    names = plan.list_tables_in_use()
    # This raises if a table cannot be fully planned, since its results would count as unused.
    rows = [row for name in names for row in plan.get_rows_without_download(name)]
    jobs = collect_dependencies(plan.get_required_jobs(names))
    outputs = (output for job in jobs for output in (job.output, *job.optional_outputs))
    used_paths = _list_job_paths(plan.directory, outputs) | {
        plan.directory / file for data in plan.datasets.values() for file in data.discovery_files
    }
    labels_files = {
        file
        for row in rows
        for file in history.resolve_labels_files(plan, row.labeller, row.targets)
    }
    paths = _list_generated_paths(plan.directory) - used_paths
    return {path for path in paths if path.resolve() not in labels_files}


def _list_job_paths(directory: Path, outputs: Iterable[str]) -> set[Path]:
    """Return each job's output (or cache directory), log file and scratch directory."""
    paths = []
    for output in map(Path, outputs):
        if output.match(MODEL_PATTERN.format(name="*")):
            paths += [output, get_lock_file(output).parent]
            continue
        step = next(
            step for step, name in OUTPUT_PATTERNS.items() if output.match(name.format(name="*"))
        )
        paths += [
            output.parent if step == "prepare" else output,
            get_log_file(step, output),
            get_lock_file(output, SCRATCH_DIRECTORY).parent,
        ]
    return {directory / path for path in paths}


def _list_generated_paths(directory: Path) -> set[Path]:
    """Return the unlocked paths that match the workflow's name patterns, and so no user files."""
    name = "*-" + "[0-9a-f]" * 12
    outputs = [
        pattern.format(name=name).removesuffix("/samples.parquet")
        for pattern in (*OUTPUT_PATTERNS.values(), MODEL_PATTERN)
    ]
    patterns = [
        *outputs,
        f"{LOG_DIRECTORY}/*/{name}.log",
        f"{SCRATCH_DIRECTORY}/.{name}.*",
        _PARTIAL_FILES,
    ]
    paths = {path for pattern in patterns for path in directory.glob(pattern)}
    return {path for path in paths if not is_lock_held(path / "lock")}


def _compute_size(path: Path) -> int:
    return sum(entry.lstat().st_size for entry in [path, *path.rglob("*")] if entry.is_file())
