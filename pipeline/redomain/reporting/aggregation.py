"""Reads a table's scores and aggregates them over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from redomain.artifacts import headers
from redomain.artifacts.header_types import Scores
from redomain.planning.job_builder import RunJobs
from redomain.planning.plan import Row, RowKey
from redomain.planning.table_specs import TableSpec
from redomain.reporting.run_metrics import RunMetrics


@dataclass(frozen=True)
class SeedStatistics:
    """One value per finished seed, with summary statistics."""

    by_seed: dict[int, float] = field(default_factory=dict)

    @property
    def seed_count(self) -> int:
        """The number of seeds."""
        return len(self.by_seed)

    @property
    def mean(self) -> float | None:
        """The mean, or None if there is no seed."""
        return fmean(self.by_seed.values()) if self.by_seed else None

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation, or None with fewer than two seeds."""
        return stdev(self.by_seed.values()) if self.seed_count > 1 else None

    def compute_interval(self, comparison_count: int = 1) -> tuple[float, float] | None:
        """Return Student's 95% interval for the mean, or None with fewer than two seeds.

        Args:
            comparison_count: The number of intervals that must hold together (Bonferroni).
        """
        if self.mean is None or self.deviation is None:
            return None
        from scipy.special import stdtrit

        quantile = float(stdtrit(self.seed_count - 1, 1 - 0.025 / comparison_count))
        half_width = quantile * self.deviation / self.seed_count**0.5
        return self.mean - half_width, self.mean + half_width

    def compute_percentage_interval(self) -> tuple[float, float] | None:
        """Return the 95% interval, clipped to the range of a percentage."""
        interval = self.compute_interval()
        return interval and (max(interval[0], 0.0), min(interval[1], 100.0))

    def __sub__(self, other: SeedStatistics) -> SeedStatistics:
        """Return the differences paired by seed, and therefore by split."""
        return SeedStatistics(
            {
                seed: value - other.by_seed[seed]
                for seed, value in self.by_seed.items()
                if seed in other.by_seed
            }
        )


def average_statistics(cells: Sequence[SeedStatistics]) -> SeedStatistics:
    """Return the per-seed mean of `cells`, for the seeds that all of them have."""
    seeds = [seed for seed in cells[0].by_seed if all(seed in cell.by_seed for cell in cells)]
    return SeedStatistics({seed: fmean(cell.by_seed[seed] for cell in cells) for seed in seeds})


def read_scores(run: RunJobs) -> Scores | None:
    """Return the scores of `run`, or None if it has not finished."""
    file = run.evaluate_job.output_file
    return headers.parse_header(file, "scores", file.read_bytes()) if file.exists() else None


class RowResult:
    """A table row and the aggregated scores of its finished runs.

    Args:
        row: The planned row.
        table_results: The results of all rows of the table, which are searched for baselines.

    Attributes:
        metric: The metric of `by_target`, `average` and `gain`, which all rows of a table share.
    """

    def __init__(self, row: Row, table_results: Sequence[RowResult]) -> None:
        self.row = row
        self._table_results = table_results
        self.metric: str = row.table_settings.metric
        self.scores_by_run = {run: scores for run in row.runs if (scores := read_scores(run))}
        self.metrics_by_run = {
            run: RunMetrics(scores, row.table_settings.group_by)
            for run, scores in self.scores_by_run.items()
        }
        self.missing_run_count = len(row.runs) - len(self.scores_by_run)
        self.key = row.key
        self.label = _format_row_name(self.key)

    @cached_property
    def by_target(self) -> dict[str, SeedStatistics]:
        """The metric on each target domain."""
        return self.group_by_target(self.metric)

    @cached_property
    def average(self) -> SeedStatistics:
        """The metric, averaged over the targets."""
        return self.compute_average(self.metric)

    @cached_property
    def validation_accuracy(self) -> SeedStatistics:
        """The source validation accuracy, averaged over the targets."""
        return self.compute_average("val_accuracy")

    @cached_property
    def baseline(self) -> RowResult | None:
        """The row of the same dataset that the setting `baseline` names, which may be this one.

        `METHOD+LABELLER[, VARIANT]` names one row. `METHOD` alone names that method's row with
        this row's training and split settings, preferably with the labeller `given`.
        """
        method, labeller, variant = _split_row_name(self.row.table_settings.baseline)
        candidates = [
            result for result in self._list_dataset_results() if result.row.method == method
        ]
        if labeller or variant:
            candidates = [
                result
                for result in candidates
                if labeller.lower() in ("", result.key[1].lower()) and variant == result.key[2]
            ]
        else:
            candidates = [
                result
                for result in candidates
                if result.row.settings.train == self.row.settings.train
                and result.row.settings.split == self.row.settings.split
            ]
        return min(
            candidates,
            key=lambda result: (result.row.labeller != "given", bool(result.row.spec.settings)),
            default=None,
        )

    @property
    def baseline_name(self) -> str:
        """The setting `baseline`, normalised for headings."""
        return _format_row_name(_split_row_name(self.row.table_settings.baseline))

    @property
    def is_compared(self) -> bool:
        """Whether another row is this row's baseline."""
        return self.baseline not in (None, self)

    @cached_property
    def gain(self) -> SeedStatistics:
        """The gain in the metric over the baseline."""
        return self.compute_gain(self.metric)

    def group_by_target(self, metric: str) -> dict[str, SeedStatistics]:
        """Return `metric` on each target. It is any name that `RunMetrics.get_value` takes."""
        cells = {target: SeedStatistics() for target in self.row.targets}
        for run, metrics in self.metrics_by_run.items():
            if (value := metrics.get_value(metric)) is not None:
                cells[run.target].by_seed[run.seed] = value
        return cells

    def compute_average(self, metric: str) -> SeedStatistics:
        """Return `metric`, averaged over the targets."""
        return average_statistics(list(self.group_by_target(metric).values()))

    def compute_gain(self, metric: str) -> SeedStatistics:
        """Return the gain in `metric` over the baseline. Empty unless `is_compared`."""
        return self._subtract_row(self.baseline, metric)

    def compute_labeller_gain(self, labeller: str) -> SeedStatistics:
        """Return the gain over the row with the same method, `labeller` and no row settings."""
        candidates = (
            result
            for result in self._list_dataset_results()
            if result.row.method == self.row.method
            and result.row.labeller == labeller
            and not result.row.spec.settings
        )
        return self._subtract_row(next(candidates, None), self.metric)

    def compute_class_accuracies(self, target: str | None = None) -> dict[str, float]:
        """Return each class's mean accuracy over seeds, on `target` or averaged over all."""
        accuracies: dict[str, dict[str, list[float]]] = {}
        for run, scores in self.scores_by_run.items():
            if target not in (None, run.target):
                continue
            for name, accuracy in scores["accuracy_by_class"].items():
                accuracies.setdefault(name, {}).setdefault(run.target, []).append(accuracy)
        return {name: fmean(map(fmean, values.values())) for name, values in accuracies.items()}

    @property
    def changed_domain_percent(self) -> float | None:
        """The mean percentage of images that changed domain, or None if any run lacks it."""
        percents = [scores["changed_domain_percent"] for scores in self.scores_by_run.values()]
        known = [percent for percent in percents if percent is not None]
        return fmean(known) if known and len(known) == len(percents) else None

    @property
    def idle_terms(self) -> list[str]:
        """The loss terms that found no pairs in more than half of the steps of any run."""
        return sorted(
            {
                term
                for scores in self.scores_by_run.values()
                for term, idle_step_count in scores["idle_steps"].items()
                if idle_step_count > scores["steps"] / 2
            }
        )

    def _list_dataset_results(self) -> list[RowResult]:
        return [result for result in self._table_results if result.row.data is self.row.data]

    def _subtract_row(self, other: RowResult | None, metric: str) -> SeedStatistics:
        if other is None or other is self:
            return SeedStatistics()
        return self.compute_average(metric) - other.compute_average(metric)


class DatasetAverage(NamedTuple):
    """One row's metric and gain over the baseline, averaged over the datasets."""

    score: SeedStatistics
    gain: SeedStatistics
    is_compared: bool


def average_over_datasets(
    results_by_dataset: Sequence[Sequence[RowResult]],
) -> dict[RowKey, DatasetAverage]:
    """Average each row that every dataset has. The result is empty for a single dataset."""
    results_by_key: dict[RowKey, list[RowResult]] = {}
    for results in results_by_dataset:
        for result in results:
            results_by_key.setdefault(result.key, []).append(result)
    return {
        key: DatasetAverage(
            average_statistics([result.average for result in results]),
            average_statistics([result.gain for result in results]),
            all(result.is_compared for result in results),
        )
        for key, results in results_by_key.items()
        if len(results) == len(results_by_dataset) > 1
    }


def _format_row_name(key: RowKey) -> str:
    return ", ".join(filter(None, ["+".join(filter(None, key[:2])), key[2]]))


def _split_row_name(name: str) -> RowKey:
    """Split `METHOD[+LABELLER][, VARIANT]` into its parts. An absent part is empty."""
    head, _, variant = name.partition(",")
    method, _, labeller = head.partition("+")
    return method.strip().lower(), Path(labeller.strip()).name, variant.strip()


def count_comparisons(results: Sequence[RowResult]) -> int:
    """Return the number of `results` that are compared with a baseline, finished or not."""
    return sum(result.is_compared for result in results)


def is_sweep(results: Sequence[RowResult]) -> bool:
    """Return whether some `results` of one dataset differ only in their settings."""
    return len({result.key[:2] for result in results}) < len(results)


def aggregate_rows(spec: TableSpec, rows: Sequence[Row]) -> list[list[RowResult]]:
    """Read the scores of the `rows` of the table `spec`. Return one list of results per dataset."""
    results: list[RowResult] = []
    results += [RowResult(row, results) for row in rows]
    if spec.group_metrics and all(result.metric == "accuracy" for result in results):
        has_minority_groups = all(
            metrics.get_value("minority_accuracy") is not None
            for result in results
            for metrics in result.metrics_by_run.values()
        )
        for result in results:
            result.metric = "minority_accuracy" if has_minority_groups else "worst_group_accuracy"
    datasets = dict.fromkeys(row.data for row in rows)
    return [[result for result in results if result.row.data is dataset] for dataset in datasets]
