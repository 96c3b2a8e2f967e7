"""Renders a results table as CSV."""

from typing import Any

from redomain.planning.table_specs import TableSpec
from redomain.reporting.aggregation import (
    RowResult,
    SeedStatistics,
    average_over_datasets,
    count_comparisons,
)
from redomain.reporting.cells import KEY_COLUMNS
from redomain.reporting.notes import get_protocol_fields
from redomain.reporting.published import PublishedResult
from redomain.reporting.published_tables import find_published_results
from redomain.reporting.run_metrics import GROUP_METRICS
from redomain.utils.csv_writer import format_records

type Record = dict[str, Any]  # one CSV row, by column name


def render_table_csv(spec: TableSpec, results_by_dataset: list[list[RowResult]]) -> str:
    """Return a row per measured or quoted result, and then the averages over the datasets."""
    records = [
        record for results in results_by_dataset for record in _build_dataset_records(spec, results)
    ]
    first_result = results_by_dataset[0][0]
    averages = average_over_datasets(results_by_dataset)
    comparison_count = sum(average.is_compared for average in averages.values())
    records += [
        dict(zip(KEY_COLUMNS, key, strict=True))
        | _build_statistics_fields("", average.score)
        | _build_gain_fields(first_result, average.gain, comparison_count)
        | {"metric": first_result.metric, "dataset": "average"}
        for key, average in averages.items()
    ]
    # The datasets differ in their targets, whose columns all come before `mean`.
    first_columns = list(records[0])
    summary_columns = [
        column
        for column in first_columns[first_columns.index("mean") :]
        if not column.endswith("_published")
    ]
    columns = dict.fromkeys(column for record in records for column in record)
    leading_columns = [column for column in columns if column not in summary_columns]
    return format_records([*leading_columns, *summary_columns], records)


def _build_dataset_records(spec: TableSpec, results: list[RowResult]) -> list[Record]:
    references, comparison_count = find_published_results(spec, results), count_comparisons(results)
    records = [
        _build_record(spec, result, references.get(result.key), comparison_count)
        for result in results
    ]
    if not spec.follows_methods:
        records += [
            dict(zip(KEY_COLUMNS, key, strict=True))
            | _build_published_fields(reference, results[0].row.targets)
            | {"n": 0, "dataset": results[0].row.data.name}
            for key, reference in references.items()
            if not key[1]  # no labeller: the result is quoted, never measured
        ]
    return records


def _build_record(
    spec: TableSpec, result: RowResult, reference: PublishedResult | None, comparison_count: int
) -> Record:
    record: Record = dict(zip(KEY_COLUMNS, result.key, strict=True))
    record["val_accuracy"] = result.validation_accuracy.mean
    for target, statistics in result.by_target.items():
        record |= _build_statistics_fields(f"{target}_", statistics)
    record |= _build_statistics_fields("", result.average)
    record |= _build_gain_fields(result, result.gain, comparison_count)
    record["metric"] = result.metric
    record["balanced_accuracy"] = result.compute_average("balanced_accuracy").mean
    for metric in GROUP_METRICS if spec.group_metrics else ():
        statistics, gain = result.compute_average(metric), result.compute_gain(metric)
        gain_column = f"{metric}_vs_{result.baseline_name}"
        record[metric] = statistics.mean
        record |= _build_interval_fields(metric, statistics.compute_percentage_interval())
        record[gain_column] = gain.mean
        record |= _build_interval_fields(gain_column, gain.compute_interval())
    if spec.in_domain:
        record["in_domain"] = result.validation_accuracy.mean
        record["in_domain_deviation"] = result.validation_accuracy.deviation
        record["published_in_domain"] = reference and reference.in_domain
    if spec.compare_with:
        gain = result.compute_labeller_gain(spec.compare_with)
        record["gain"], record["gain_deviation"] = gain.mean, gain.deviation
        record["changed_domain_percent"] = result.changed_domain_percent
    record |= _build_published_fields(reference, result.row.targets)
    record["missing"] = result.missing_run_count
    return record | get_protocol_fields(result.row) | {"note": result.row.data.note}


def _build_statistics_fields(prefix: str, statistics: SeedStatistics) -> Record:
    return {
        f"{prefix}mean": statistics.mean,
        f"{prefix}std": statistics.deviation,
        f"{prefix}n": statistics.seed_count,
    }


def _build_gain_fields(result: RowResult, gain: SeedStatistics, comparison_count: int) -> Record:
    column = f"vs_{result.baseline_name}"
    return (
        {column: gain.mean}
        | _build_interval_fields(column, gain.compute_interval())
        | _build_interval_fields(f"{column}_corrected", gain.compute_interval(comparison_count))
    )


def _build_interval_fields(column: str, interval: tuple[float, float] | None) -> Record:
    low, high = interval or (None, None)
    return {f"{column}_low": low, f"{column}_high": high}


def _build_published_fields(reference: PublishedResult | None, targets: list[str]) -> Record:
    mean, spread = reference.average_targets(targets) if reference else (None, None)
    accuracies = reference.targets if reference else {}
    return {
        **{f"{target}_published": accuracies[target] for target in targets if target in accuracies},
        "published": mean,
        "published_spread": spread,
        "published_selection": reference and reference.selection,
        "published_source": reference and reference.source,
    }
