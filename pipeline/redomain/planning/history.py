"""Records which settings made which results, so that `clean` can tell the outdated ones.

A result is outdated if planning its row again, on the present data and code, no longer names it.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from redomain.artifacts.hashing import compute_digest
from redomain.config.settings import is_labels_file
from redomain.data.listing import TEST_TARGET
from redomain.errors import RedomainError
from redomain.planning.job_builder import substitute_target
from redomain.planning.jobs import STATE_DIRECTORY
from redomain.planning.plan import Plan, Row, collect_dependencies
from redomain.utils.filesystem import write_text

_DIRECTORY = STATE_DIRECTORY / "history"


def record_plan(plan: Plan) -> None:
    """Write a record of each planned row: its settings, and the outputs that it names."""
    for row in plan.list_planned_rows():
        record = {
            "plan_settings": plan.settings.user_values,
            "row_settings": row.settings.user_values,
            "data": row.data.setting,
            "method": row.method,
            "labeller": row.labeller,
            "targets": row.targets,
            "outputs": sorted(_list_outputs(row)),
        }
        if not (file := plan.directory / _DIRECTORY / f"{compute_digest(record)}.json").exists():
            write_text(file, json.dumps(record))


def find_outdated_outputs(plan: Plan) -> set[str]:
    """Return the outputs recorded in `plan.directory` that no recorded settings name any more."""
    recorded: set[str] = set()
    usable: set[str] = set()
    labels_files: set[Path] = set()
    for file in (plan.directory / _DIRECTORY).glob("*.json"):
        record = json.loads(file.read_bytes())
        recorded.update(record["outputs"])
        usable.update(_list_usable_outputs(plan, record))
        labels_files |= resolve_labels_files(plan, record["labeller"], record["targets"])
    return {
        output
        for output in recorded - usable
        if (plan.directory / output).resolve() not in labels_files
    }


def resolve_labels_files(plan: Plan, labeller: str, targets: Iterable[str]) -> set[Path]:
    """Return the real paths of the files that `labeller` names. They may be job outputs."""
    if not is_labels_file(labeller):
        return set()
    files = (substitute_target(labeller, target) for target in targets)
    return {plan.settings.resolve_path(file).resolve() for file in files}


def _list_usable_outputs(plan: Plan, record: dict[str, Any]) -> Iterable[str]:
    """Return every output if its data, weights or code are missing, which may be temporary."""
    try:
        plan = plan.get_offline_plan(record["plan_settings"])
        data = plan.get_dataset(record["data"])
        settings = plan.resolve_settings(record["row_settings"], benchmark=data.benchmark_name)
        valid_targets = [*data.targets, *[TEST_TARGET] * data.has_test_split]
        targets = [target for target in record["targets"] if target in valid_targets]
        row = plan.build_row(data, record["method"], record["labeller"], settings, targets)
    except RedomainError:
        return record["outputs"]
    return record["outputs"] if row.list_absent_inputs() else _list_outputs(row)


def _list_outputs(row: Row) -> set[str]:
    jobs = collect_dependencies(run.evaluate_job for run in row.runs)
    outputs = {output for job in jobs for output in (job.output, *job.optional_outputs)}
    return outputs | set(map(Path.as_posix, row.data.discovery_files))
