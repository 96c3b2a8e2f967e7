"""Reads the trials of searched runs from their scores, for trials.csv and a table's notes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from redomain.artifacts.header_types import SearchSummary
from redomain.config.search_space import REDUCTION_FACTOR, count_finalists
from redomain.reporting.aggregation import RowResult
from redomain.utils.csv_writer import format_records

_COLUMNS = [
    *("dataset", "method", "labeller", "target", "seed", "trial", "val_accuracy", "is_selected"),
    *("status", "screening_accuracy", "oracle_accuracy", "steps", "train_seconds", "selection"),
    "model",
]
_SELECTION_DESCRIPTIONS = {
    "source_validation": "source validation accuracy",
    "leave_one_domain_out": "accuracy on each source domain when it is left out of training",
    "oracle": "accuracy on the target",
}


def list_trial_rows(result: RowResult) -> Iterator[dict[str, Any]]:
    """Yield a row per trial of each finished search. `settings` holds the drawn values."""
    for run, scores in result.scores_by_run.items():
        run_fields = {
            "dataset": result.row.data.name,
            "method": run.method,
            "labeller": scores["labeller"],
            "target": run.target,
            "seed": run.seed,
            "model": run.train_job.output,
        }
        if search := scores.get("search"):
            yield from (row | run_fields for row in _merge_records(search))


def _merge_records(search: SearchSummary) -> Iterator[dict[str, Any]]:
    """Yield one row per trial, from its screening and its full training. Either may be absent."""
    screening = {record["trial"]: record for record in search["screening"]}
    full = {record["trial"]: record for record in search["trials"]}
    for index in sorted(screening | full):
        records = [stage[index] for stage in (screening, full) if index in stage]
        is_diverged = records[-1]["is_diverged"]
        yield {
            **full.get(index, {}),
            "trial": index,
            "settings": records[0]["settings"],
            "is_selected": index == search["selected_trial"],
            "status": "diverged" if is_diverged else "finished" if index in full else "dropped",
            "screening_accuracy": screening[index]["val_accuracy"] if index in screening else None,
            "selection": search["selection"],
            "steps": sum(record["steps"] for record in records),
            "train_seconds": sum(record["train_seconds"] for record in records),
        }


def render_trials(results: Iterable[RowResult]) -> str:
    """Return trials.csv, with a column per searched setting. Shared runs appear once."""
    rows = {
        (row["model"], row["trial"]): row for result in results for row in list_trial_rows(result)
    }
    keys = dict.fromkeys(key for row in rows.values() for key in row["settings"])
    # As text, because `format_records` would round a learning rate to four decimals.
    records = (
        row | {key: str(value) for key, value in row["settings"].items()} for row in rows.values()
    )
    return format_records([*_COLUMNS, *keys], records)


def describe_search(results: Sequence[RowResult]) -> list[str]:
    """Return the notes on the search of `results`, which are rows of one table."""
    search = results[0].row.table_settings.search
    if search.trial_count == 1:
        return []
    notes = [
        f"Random search: each run is the best of {search.trial_count} trials by "
        f"{_SELECTION_DESCRIPTIONS[search.selection]}."
    ]
    if search.selection == "oracle":
        notes.append(
            "ORACLE SELECTION: the target's images chose the settings, so these scores overstate "
            "the accuracy on an unseen domain."
        )
    if search.drop_early:
        notes.append(
            f"Only the best {count_finalists(search.trial_count)} by source validation at "
            f"1/{REDUCTION_FACTOR} of the steps trained in full."
        )
    statuses = [row["status"] for result in results for row in list_trial_rows(result)]
    if diverged_count := statuses.count("diverged"):
        notes.append(f"{diverged_count:,} of {len(statuses):,} trials diverged.")
    return notes
