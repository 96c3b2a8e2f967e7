"""Keeps results/curves in step with the finished runs, for TensorBoard and `dvc plots`."""

import shutil
from pathlib import Path

from redomain.planning.plan import Plan
from redomain.reporting.aggregation import read_scores

CURVES_DIRECTORY = Path("results/curves")
_RUN_DIRECTORY_PATTERN = "*-" + "[0-9a-f]" * 12  # so that a user's directories are kept


def update_curves(plan: Plan) -> None:
    """Write the curves of each finished run of the tables in use, and delete other runs' curves.

    A run's directory is named as its model. It is written again only if its scores are newer.
    """
    curves_directory = plan.directory / CURVES_DIRECTORY
    runs = {
        curves_directory / run.train_job.output_file.stem: run
        for name in plan.list_tables_in_use()
        for row in plan.get_known_rows(name)
        for run in row.runs
        if run.evaluate_job.output_file.exists()
    }
    for directory in set(curves_directory.glob(f"{_RUN_DIRECTORY_PATTERN}/")) - runs.keys():
        shutil.rmtree(directory)
    for directory, run in runs.items():
        csv_file, scores_file = directory / "history.csv", run.evaluate_job.output_file
        if csv_file.exists() and csv_file.stat().st_mtime_ns > scores_file.stat().st_mtime_ns:
            continue
        if (scores := read_scores(run)) and (history := scores.get("history")):
            from redomain.engine.training_logs import write_training_logs  # slow to import

            write_training_logs(history, directory)
