"""Builds the notes below a table: its protocol, and warnings about its runs."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import cast

from redomain.artifacts.header_types import Scores
from redomain.config import registry
from redomain.config.settings import Settings
from redomain.errors import format_truncated_list
from redomain.planning.plan import Row
from redomain.planning.table_specs import TableSpec
from redomain.reporting.aggregation import RowResult, count_comparisons, is_sweep
from redomain.reporting.findings import describe_imbalance, describe_undecided_rows
from redomain.reporting.run_metrics import GROUP_METRICS, METRIC_DESCRIPTIONS
from redomain.reporting.trials import describe_search

_SELECTION_DESCRIPTIONS = {
    "swad": "SWAD",
    "best": "best validation accuracy",
    "last": "the last step",
}
_DUPLICATE_NOTES = {
    "excluded": "Source images left out, as copies, near-duplicates or group mates of the target's",
    "grouped": "Copies and near-duplicates within training or within validation",
    "leaked": "Held-out images with a copy or near-duplicate across the benchmark's own split",
}
_CLASS_AND_DOMAIN_NOTES = {
    "unknown_classes": "Classes that only the target has, which count as misses",
    "dropped_domains": "Source domains left out whole, as copies or group mates of the target",
}


def build_notes(spec: TableSpec, results: list[RowResult]) -> list[str]:
    """Return the notes for `results`, which are the rows of one dataset in the table `spec`."""
    row = results[0].row
    run_scores = [scores for result in results for scores in result.scores_by_run.values()]
    notes = [*describe_columns(results, spec.group_metrics), describe_preset(results)]
    notes += describe_search(results)
    for method in dict.fromkeys(result.row.method for result in results):
        if protocol_note := registry.find_plugin("method", method).constants.get("PROTOCOL_NOTE"):
            notes.append(f"{method}: {protocol_note}")
    notes += _describe_absent_baseline(results) + describe_undecided_rows(results)
    notes += describe_imbalance(results)
    if spec.compare_with:
        notes.append(f"gain: over the same method on the labeller {spec.compare_with}.")
    if is_sweep(results):
        notes.append(
            "validation: accuracy on the sources' validation images. Choose settings by it, since "
            "choosing by a target's score would tune on the test images."
        )
    elif spec.in_domain:
        notes.append("in domain: on the sources' validation images, which also chose the weights.")
    if row.data.note:
        notes.append(row.data.note)
    if row.data.images and row.data.benchmark and row.data.benchmark.valid_image_counts:
        notes.append(f"This is the version with {len(row.data.images.samples):,} images.")
    if row.table_settings.split.rule == "official" and any(
        scores["split"]["rule"] != "official" for scores in run_scores
    ):
        notes.append("This copy has no official validation images, so the split is stratified.")
    if len(dtype_counts := Counter(scores["dtype"] for scores in run_scores)) > 1:
        counts = ", ".join(f"{count} in {dtype}" for dtype, count in sorted(dtype_counts.items()))
        notes.append(f"The runs differ in precision: {counts}. train.precision sets one for all.")
    if skipped_paths := sorted({path for scores in run_scores for path in scores["skipped"]}):
        notes.append(f"Unreadable, and skipped: {format_truncated_list(skipped_paths)}.")
    notes += _describe_versions(run_scores) + _describe_splits(run_scores)
    notes += describe_missing_runs(results)
    return notes + [
        f"The {term} term of {result.label} found no pairs in most steps of a run."
        for result in results
        for term in result.idle_terms
    ]


def describe_columns(results: list[RowResult], has_group_columns: bool) -> list[str]:
    """Define the statistics, the groups and the comparison with the baseline."""
    metric, baseline = results[0].metric, results[0].baseline_name
    spread = "and 95% interval" if has_group_columns else "± standard deviation"
    notes = [f"Percent; mean {spread} over {_describe_seed_count(results)}."]
    if has_group_columns or metric in GROUP_METRICS:
        notes += _describe_groups(results, has_group_columns or metric == "minority_accuracy")
    if seed_count := max(result.gain.seed_count for result in results):
        subject = f" in {METRIC_DESCRIPTIONS[metric]}" if metric != "accuracy" else ""
        interval = ", with its 95% interval" if seed_count > 1 else ""
        notes.append(
            f"vs {baseline}: the difference{subject} from {baseline} on the same seeds{interval}."
        )
        first_dataset = [result for result in results if result.row.data is results[0].row.data]
        if seed_count > 1 and count_comparisons(first_dataset) > 1:
            notes.append("corrected: that interval, widened for the number of rows (Bonferroni).")
    return notes


def describe_missing_runs(results: list[RowResult]) -> list[str]:
    """Return a note if any run of `results` has no scores."""
    missing_count = sum(result.missing_run_count for result in results)
    total_count = sum(len(result.row.runs) for result in results)
    note = f"Incomplete: {missing_count} of {total_count} runs are missing or failed."
    return [note] if missing_count else []


def _describe_seed_count(results: list[RowResult]) -> str:
    if any(result.missing_run_count for result in results):
        return "n seeds"
    seed_count = len(results[0].row.settings.seeds)
    return f"{seed_count} seed{'s' * (seed_count > 1)}"


def _describe_groups(results: list[RowResult], has_minority: bool) -> list[str]:
    """Define the groups of each dataset, without repeating a sentence."""
    notes = []
    for metrics in (metrics for result in results for metrics in result.metrics_by_run.values()):
        notes.append(f"A group is one value of ({', '.join(metrics.group_columns)}).")
        if has_minority:
            rule = (
                "have less than an even share of their class's training images"
                if metrics.marked_groups is None
                else "are marked by the column is_minority"
            )
            notes.append(f"Minority groups {rule}. Means over groups are unweighted.")
    return list(dict.fromkeys(notes))


def _describe_absent_baseline(results: list[RowResult]) -> list[str]:
    name = results[0].baseline_name
    if name == Settings.baseline or any(result.baseline for result in results):
        return []
    labels = "; ".join(result.label for result in results)
    return [f"No row is compared, as the baseline {name} is none of these: {labels}."]


def _describe_versions(run_scores: list[Scores]) -> list[str]:
    versions_by_library = defaultdict(set)
    for scores in run_scores:
        for library, version in scores["versions"].items():
            versions_by_library[library].add(version)
    mismatches = [
        f"{library} {' and '.join(sorted(versions))}"
        for library, versions in versions_by_library.items()
        if len(versions) > 1
    ]
    if not mismatches:
        return []
    return [f"The runs differ in library versions: {'; '.join(mismatches)}."]


def _describe_splits(run_scores: list[Scores]) -> list[str]:
    """Describe duplicates, unknown classes and dropped domains by target.

    Each duplicate count is the maximum over the seeds.
    """
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in _DUPLICATE_NOTES}
    names: dict[str, dict[str, set[str]]] = {
        kind: defaultdict(set) for kind in _CLASS_AND_DOMAIN_NOTES
    }
    for scores in run_scores:
        target = scores["target"] or ""
        for kind, count in scores.get("duplicate_counts", {}).items():
            counts[kind] |= Counter({target: count})
        for kind, by_target in names.items():
            for name in cast(list[str], scores.get(kind, [])):
                by_target[target].add(name)
    notes = [
        (_DUPLICATE_NOTES[kind], [f"{count:,} for {target}" for target, count in by_target.items()])
        for kind, by_target in counts.items()
    ] + [
        (
            _CLASS_AND_DOMAIN_NOTES[kind],
            [
                f"{format_truncated_list(sorted(target_names))} for {target}"
                for target, target_names in by_target.items()
            ],
        )
        for kind, by_target in names.items()
    ]
    return [f"{text}: {format_truncated_list(parts, 8)}." for text, parts in notes if parts]


def describe_preset(results: list[RowResult]) -> str:
    """Return a sentence with the preset, protocol, overrides, backbones and selection rule."""
    row = results[0].row
    protocol = f" ({row.table_settings.protocol} protocol)" if row.table_settings.protocol else ""
    overrides = format_overrides(row.table_settings, row.data.benchmark_name)
    backbones = ", ".join(dict.fromkeys(result.row.settings.train.backbone for result in results))
    return (
        f"Preset {row.table_settings.preset}{protocol}{f', but {overrides}' if overrides else ''}: "
        f"{backbones}, selected by {_SELECTION_DESCRIPTIONS[row.table_settings.train.selection]}."
    )


def get_protocol_fields(row: Row) -> dict[str, str | None]:
    """Return the CSV fields that identify the dataset and the settings of `row`."""
    return {
        "dataset": row.data.name,
        "preset": row.settings.preset,
        "protocol": row.settings.protocol,
        "backbone": row.settings.train.backbone,
        "settings": format_overrides(row.settings, row.data.benchmark_name),
    }


def format_overrides(settings: Settings, benchmark: str | None) -> str:
    """Format the overrides of the preset as `key=value`, reducing weights paths to file names."""
    search_values = {
        key: settings.values[key]
        for key in sorted(settings.user_values)
        if key.startswith("search.") and settings.search.trial_count > 1
    }
    return ", ".join(
        f"{key}={Path(value).name if key.endswith('.weights') else value}"
        for key, value in (settings.get_overrides(benchmark) | search_values).items()
    )
