"""Renders runs.csv (a row per finished run), trials.csv and metrics.json (each row's means)."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

from redomain.planning.plan import Plan
from redomain.planning.table_specs import load_table_specs
from redomain.reporting.aggregation import RowResult, aggregate_rows
from redomain.reporting.notes import get_protocol_fields
from redomain.reporting.trials import render_trials
from redomain.utils.csv_writer import format_records

COLUMNS = [
    *("dataset", "preset", "backbone", "method", "labeller", "target", "seed"),
    *("val_accuracy", "target_accuracy", "steps", "train_seconds", "model", "protocol", "settings"),
    *("dataset_images", "data_fingerprint", "device", "dtype", "redomain_version", "torch_version"),
]


def render_runs(plan: Plan) -> dict[Path, str]:
    """Return the contents of the files by relative path, for all tables in use under `plan`."""
    results_by_table = {
        name: list(chain(*aggregate_rows(load_table_specs()[name], plan.get_known_rows(name))))
        for name in plan.list_tables_in_use()
    }
    records: dict[str, dict[str, Any]] = {}
    for result in chain.from_iterable(results_by_table.values()):
        records |= _build_run_records(result)
    metrics = {
        name: {
            f"{result.row.data.name} {result.label}": _build_metrics(result)
            for result in results
            if not result.missing_run_count
        }
        for name, results in results_by_table.items()
        if not load_table_specs()[name].draw
    }
    return {
        Path("results/runs.csv"): format_records(COLUMNS, records.values()),
        Path("results/metrics.json"): json.dumps(metrics, indent=2) + "\n",
        Path("results/trials.csv"): render_trials(chain(*results_by_table.values())),
    }


def _build_metrics(result: RowResult) -> dict[str, float]:
    """Return validation accuracy first, since it is the only score that may guide tuning."""
    means = {"val_accuracy": result.validation_accuracy.mean} | {
        f"target_{metric}": result.compute_average(metric).mean
        for metric in ("accuracy", result.metric)
    }
    return {name: round(mean, 2) for name, mean in means.items() if mean is not None}


def _build_run_records(result: RowResult) -> dict[str, dict[str, Any]]:
    """Return a record per finished run, keyed by scores path so that shared runs appear once."""
    if not result.scores_by_run:
        return {}
    images, protocol_fields = result.row.data.images, get_protocol_fields(result.row)
    return {
        run.evaluate_job.output: {
            **scores,
            **protocol_fields,
            "model": run.train_job.output,
            "dataset_images": images and len(images.samples),
            **{f"{name}_version": version for name, version in scores["versions"].items()},
        }
        for run, scores in result.scores_by_run.items()
    }
