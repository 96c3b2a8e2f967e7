"""Writes all finished results to one HTML page."""

from pathlib import Path

from redomain.config.settings import Overrides
from redomain.planning.plan_loader import load_plan
from redomain.planning.table_specs import REPORT
from redomain.reporting.result_files import replace_result_files
from redomain.reporting.results_page import render_results_page
from redomain.reporting.staleness import REPORT_FILE
from redomain.utils.filesystem import PathLike, write_text


def write_report(
    workdir: PathLike = ".", settings: Overrides | None = None, overwrite: bool = False
) -> Path:
    """Write results/report.html, and return its path. No job is run."""
    with (
        load_plan(workdir, settings, fetch=False) as plan,
        replace_result_files(plan, [REPORT], overwrite),
    ):
        write_text(plan.directory / REPORT_FILE, render_results_page(plan))
    return plan.directory / REPORT_FILE
