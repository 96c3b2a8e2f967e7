"""Detects stale figures and reports: each file embeds a digest of its inputs and its code."""

from pathlib import Path

from redomain.artifacts.hashing import compute_digest, hash_file, hash_files_cached
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.planning.plan import Plan, list_input_jobs
from redomain.planning.table_specs import get_main_file, load_table_specs
from redomain.reporting import published
from redomain.reporting.html import list_template_files
from redomain.reporting.notes import get_protocol_fields

REPORT_FILE = Path("results/report.html")


def compute_figure_digest(plan: Plan, name: str) -> str:
    """Return a digest of the inputs of the figure `name` and of the code that draws it."""
    return compute_digest(
        _compute_input_digest(plan, name), compute_source_digest("redomain.commands.figure")
    )


def compute_report_digest(plan: Plan) -> str:
    """Return a digest of the report's inputs, current figures, code and templates."""
    input_digests = [_compute_input_digest(plan, name) for name in plan.list_tables_in_use()]
    return compute_digest(
        input_digests,
        list(find_current_figures(plan)),
        compute_source_digest("redomain.commands.write_report"),
        {file.name: hash_file(file) for file in list_template_files()},
    )


def find_current_figures(plan: Plan) -> dict[str, Path]:
    """Return the PNG path of each figure in use that is up to date, by name."""
    files = {
        name: plan.directory / get_main_file(name)
        for name in plan.list_tables_in_use()
        if load_table_specs()[name].draw
    }
    return {
        name: file
        for name, file in files.items()
        if contains_digest(file, compute_figure_digest(plan, name))
    }


def contains_digest(file: Path, digest: str) -> bool:
    """Return whether `file` exists and contains `digest`."""
    return file.exists() and digest.encode() in file.read_bytes()


def compute_definition_digest(plan: Plan, name: str) -> str:
    """Return a digest of what defines the table or figure `name`, before any job has run."""
    rows = plan.get_known_rows(name)
    return compute_digest(
        name,
        load_table_specs()[name],
        [get_protocol_fields(row) for row in rows],
        [
            (row.table_settings.metric, row.table_settings.group_by, row.table_settings.baseline)
            for row in rows[:1]
        ],
        _list_input_files(plan, name),
        hash_file(published.PUBLISHED_FILE),
    )


def _compute_input_digest(plan: Plan, name: str) -> str:
    files = _list_input_files(plan, name)
    file_hashes = hash_files_cached(plan.directory, files) if files else []
    return compute_digest(compute_definition_digest(plan, name), file_hashes)


def _list_input_files(plan: Plan, name: str) -> list[str]:
    jobs = list_input_jobs(load_table_specs()[name], plan.get_known_rows(name))
    return [job.output for job in jobs]
