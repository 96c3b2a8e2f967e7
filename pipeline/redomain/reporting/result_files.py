"""The files in results/ whose names hold no job key: tables, figures, runs.csv and the report."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from redomain.artifacts.hashing import compute_digest, hash_file
from redomain.artifacts.overwrite import build_foreign_file_error, check_output_path
from redomain.config.settings import Overrides
from redomain.errors import RedomainError, format_truncated_list
from redomain.planning.jobs import STATE_DIRECTORY, WORKFLOW_LOCK
from redomain.planning.plan import REQUESTED_DIRECTORY, Plan
from redomain.planning.table_specs import REPORT, RUNS, list_names, load_table_specs
from redomain.reporting import staleness
from redomain.reporting.runs_csv import render_runs
from redomain.reporting.tables import TableRenderer
from redomain.utils.filesystem import create_lock, is_lock_held, write_text
from redomain.utils.progress import log_warning

PLAN = "plan.json"  # for DVC
_FIXED_FILE_NAMES = {
    RUNS: ["runs.csv", "metrics.json", "trials.csv"],
    REPORT: ["report.html"],
    PLAN: [PLAN],
}
_OUTDATED_DIRECTORY = Path("results/outdated")
_RECORD_DIRECTORY = STATE_DIRECTORY / "rendered"  # each name's settings and file hashes
# Files are also recognised by content, because DVC and git bring them from other machines.
_SIGNATURES = {
    ".csv": rb"method,labeller,variant,|dataset,(preset,backbone,)?method,labeller,target,seed,",
    ".md": rb"\*\*.*\nPercent; mean ",
    ".tex": rb"% Needs \\usepackage\{booktabs\}\. With graphicx",
    ".html": rb"<!doctype html>.*<title>redomain results</title>",
    ".png": rb".*tEXtDescription\x00[0-9a-f]{12}",
    ".pdf": rb"(?!.*/CreationDate).*Matplotlib",
}


@dataclass(frozen=True)
class ResultFiles:
    """The files of a table, a figure, RUNS, REPORT or PLAN, in the workflow `directory`."""

    name: str
    directory: Path = Path()

    @property
    def paths(self) -> list[Path]:
        """The paths of the files, with the main one first."""
        if not (file_names := _FIXED_FILE_NAMES.get(self.name)):
            is_figure = load_table_specs()[self.name].draw
            suffixes = ("png", "pdf") if is_figure else ("csv", "md", "tex")
            file_names = [f"{self.name}.{suffix}" for suffix in suffixes]
        return [self.directory / "results" / file_name for file_name in file_names]

    @property
    def main_file(self) -> Path:
        """The path of the CSV, PNG or HTML file."""
        return self.paths[0]

    def compute_hashes(self) -> dict[str, str]:
        """Return the SHA-256 of each existing file, by file name."""
        return {file.name: hash_file(file) for file in self.paths if file.is_file()}

    def read_record(self) -> dict[str, Any]:
        """Return what `write_record` stored, or an empty dictionary."""
        return json.loads(self._record_file.read_bytes()) if self._record_file.exists() else {}

    def write_record(self, user_values: Overrides) -> None:
        """Record the files' hashes, and the settings that they were just written with."""
        record = {"settings": user_values, "hashes": self.compute_hashes()}
        write_text(self._record_file, json.dumps(record))
        self._request_file.unlink(missing_ok=True)

    def is_unmodified(self, file: Path) -> bool:
        """Return whether `file` has its recorded hash."""
        recorded_hash = self.read_record().get("hashes", {}).get(file.name)
        return file.is_file() and recorded_hash == hash_file(file)

    def archive_modified(self) -> None:
        """Move redomain's files that were edited or written elsewhere, as they may be unique."""
        outdated_directory = self.directory / _OUTDATED_DIRECTORY
        for file in self.paths:
            if file.is_file() and not self.is_unmodified(file) and _has_signature(file):
                outdated_directory.mkdir(exist_ok=True)
                archived = outdated_directory / f"{file.stem}-{hash_file(file)[:8]}{file.suffix}"
                file.replace(archived)
                log_warning(f"Moved {file}, which was edited or made elsewhere, to {archived}")

    def remove(self) -> None:
        """Delete or archive redomain's files. A table or figure stays in use."""
        if self.name not in (RUNS, REPORT):
            write_text(self._request_file, "")
        self.archive_modified()
        for file in filter(self.is_unmodified, self.paths):
            file.unlink()

    @property
    def _record_file(self) -> Path:
        return self.directory / _RECORD_DIRECTORY / f"{self.name}.json"

    @property
    def _request_file(self) -> Path:
        return self.directory / REQUESTED_DIRECTORY / self.name


def check_result_files(plan: Plan, names: Iterable[str], overwrite: bool = False) -> None:
    """Apply the overwrite rule to the files of `names`. With `overwrite`, delete foreign ones."""
    inputs = [data.path for data in plan.datasets.values()] + plan.settings.list_input_files()
    foreign_files = []
    for name in names:
        files = ResultFiles(name, plan.directory)
        for file in filter(Path.exists, files.paths):
            check_output_path(file, inputs, file.suffix)
            if not files.is_unmodified(file) and not _has_signature(file):
                foreign_files.append(file)
    if foreign_files and not overwrite:
        raise build_foreign_file_error(foreign_files)
    for file in foreign_files:
        file.unlink()


def is_current(plan: Plan, name: str) -> bool:
    """Return whether the files of `name` hold what `plan` and the existing scores give now."""
    files = ResultFiles(name, plan.directory)
    is_complete = all(map(Path.exists, files.paths))
    return is_complete and _is_rendered_by(plan, files, files.compute_hashes())


@contextmanager
def replace_result_files(plan: Plan, names: list[str], overwrite: bool) -> Iterator[None]:
    """Guard the block that writes the files of `names`, and leave no stale file beside them."""
    file_sets = [ResultFiles(name, plan.directory) for name in names]
    # Every table's job also writes runs.csv, so parallel jobs are serialised.
    with create_lock(plan.directory / _RECORD_DIRECTORY / f"{names[-1]}.lock"):
        check_result_files(plan, names, overwrite)
        for files in file_sets:
            files.archive_modified()
        yield
        for files in file_sets:
            files.write_record(plan.settings.user_values)
    if not is_lock_held(plan.directory / WORKFLOW_LOCK):  # a workflow has done so itself
        remove_stale_files(plan, names)


def remove_stale_files(plan: Plan, skipped_names: list[str]) -> None:
    """Remove the files that are out of date under the settings that they were written with."""
    names = (name for name in (*load_table_specs(), RUNS, REPORT) if name not in skipped_names)
    file_sets = (ResultFiles(name, plan.directory) for name in names)
    stale_sets = [files for files in file_sets if _is_stale(plan, files)]
    for files in stale_sets:
        files.remove()
    if stale_sets:
        listing = format_truncated_list((str(files.main_file) for files in stale_sets), 8)
        log_warning(f"Removed as out of date: {listing}. Request them by name to rebuild them.")


def _is_stale(plan: Plan, files: ResultFiles) -> bool:
    if not any(map(_has_signature, filter(Path.is_file, files.paths))):
        return False
    record = files.read_record()
    # The recorded hashes, so that a user's edit does not make a table stale.
    hashes = record.get("hashes") or files.compute_hashes()
    try:
        user_values = record.get("settings", plan.settings.user_values)
        if compute_digest(user_values) != compute_digest(plan.settings.user_values):
            plan = plan.get_offline_plan(user_values)
        names = plan.list_tables_in_use() if files.name in (RUNS, REPORT) else [files.name]
        rows = [row for name in names for row in plan.get_known_rows(name)]
        # Job keys are unknown if the settings are invalid, or images or weights are absent.
        is_invalid = not rows and files.name in list_names("table")
        if is_invalid or any(row.list_absent_inputs() for row in rows):
            return False
        return not _is_rendered_by(plan, files, hashes)
    except RedomainError:
        return False


def _is_rendered_by(plan: Plan, files: ResultFiles, hashes: dict[str, str]) -> bool:
    name, main_file = files.name, files.main_file
    if name == REPORT:
        return staleness.contains_digest(main_file, staleness.compute_report_digest(plan))
    if name != RUNS and load_table_specs()[name].draw:
        return staleness.contains_digest(main_file, staleness.compute_figure_digest(plan, name))
    # CSV cannot embed a digest, and a table from another machine has no record. Rendering is exact.
    if name == RUNS:
        texts = render_runs(plan)
    else:
        texts = TableRenderer(name, plan.get_known_rows(name)).render_files()
    rendered = {file.name: sha256(text.encode()).hexdigest() for file, text in texts.items()}
    return hashes.items() <= rendered.items()


def _has_signature(file: Path) -> bool:
    if not (content := file.read_bytes()):
        return True
    if file.suffix != ".json":
        return bool(re.match(_SIGNATURES[file.suffix], content, re.DOTALL))
    try:
        values = json.loads(content)
        if file.name == PLAN:
            return values.keys() == {"jobs", "order", "report"}
        has_table = not values.keys() or not values.keys().isdisjoint(load_table_specs())
        return has_table and all(" " in label for table in values.values() for label in table)
    except ValueError, AttributeError, TypeError:
        return False
