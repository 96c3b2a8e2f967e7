"""States in sentences what the rows of one dataset show."""

from typing import NamedTuple

from redomain.errors import format_truncated_list
from redomain.reporting.aggregation import RowResult, count_comparisons, is_sweep
from redomain.reporting.cells import format_difference
from redomain.reporting.run_metrics import METRIC_DESCRIPTIONS

_MIN_IMBALANCE_GAP = 2.0  # points by which accuracy must differ from balanced accuracy
_MAX_LISTED_ROWS = 5


class Imbalance(NamedTuple):
    """A cell whose accuracy differs from its balanced accuracy. Both are means over seeds."""

    result: RowResult
    target: str
    accuracy: float
    balanced_accuracy: float

    @property
    def gap(self) -> float:
        """The absolute difference, in points."""
        return abs(self.accuracy - self.balanced_accuracy)


def summarise_results(results: list[RowResult]) -> list[str]:
    """Return the best complete row, and which rows differ from the baseline."""
    complete_results = [result for result in results if not result.missing_run_count]
    if not complete_results:
        return ["No row has finished all its runs."]
    metric = METRIC_DESCRIPTIONS[results[0].metric]
    if is_sweep(results):  # naming the best on the target would invite selecting on it
        best = max(complete_results, key=lambda result: result.validation_accuracy.mean or 0)
        sentence = (
            f"{_format_label(best)} has the highest validation accuracy, "
            f"{best.validation_accuracy.mean:.1f}%, and its {metric} on the targets is "
            f"{best.average.mean:.1f}%."
        )
    else:
        best = max(complete_results, key=lambda result: result.average.mean or 0)
        subject = (
            f"the highest mean {metric}:" if len(complete_results) > 1 else f"a mean {metric} of"
        )
        sentence = f"{_format_label(best)} has {subject} {best.average.mean:.1f}%."
    sentences, comparison_count = [sentence], count_comparisons(results)
    for direction, adjective in ((1, "Better"), (-1, "Worse")):
        selected = [
            result
            for result in results
            if _compare_with_baseline(result, comparison_count) == direction
        ]
        selected.sort(key=lambda result: -abs(result.gain.mean or 0))
        gains = [
            f"{_format_label(result)} by {format_difference(result.gain, comparison_count)}"
            for result in selected
        ]
        if gains:
            sentences.append(
                f"{adjective} than {results[0].baseline_name}: "
                f"{format_truncated_list(gains, _MAX_LISTED_ROWS)}."
            )
    return sentences + describe_undecided_rows(results) + describe_imbalance(results)


def describe_undecided_rows(results: list[RowResult]) -> list[str]:
    """Name the rows whose corrected interval includes 0, or that have too few seeds for one."""
    comparison_count = count_comparisons(results)
    compared = [result for result in results if result.gain.seed_count]
    undecided = [
        result for result in compared if not _compare_with_baseline(result, comparison_count)
    ]
    if not undecided:
        return []
    labels = format_truncated_list(map(_format_label, undecided), _MAX_LISTED_ROWS)
    subject = "any row" if len(undecided) == len(compared) > 1 else labels
    has_intervals = any(result.gain.seed_count > 1 for result in undecided)
    kind = "corrected interval" if comparison_count > 1 else "interval"
    reason = f"the {kind} includes 0" if has_intervals else "an interval needs at least 2"
    return [f"Too few seeds to tell {subject} from {results[0].baseline_name}: {reason}."]


def find_imbalance(results: list[RowResult]) -> Imbalance | None:
    """Return the cell that class imbalance distorts most, if the metric is plain accuracy."""
    cells = [
        Imbalance(result, target, accuracy, balanced.mean)
        for result in results
        if result.metric == "accuracy"
        for target, balanced in result.group_by_target("balanced_accuracy").items()
        if balanced.mean is not None and (accuracy := result.by_target[target].mean) is not None
    ]
    largest = max(cells, key=lambda cell: cell.gap, default=None)
    return largest if largest and largest.gap >= _MIN_IMBALANCE_GAP else None


def describe_imbalance(results: list[RowResult]) -> list[str]:
    """Describe the cell that `find_imbalance` returns, with its weakest class."""
    if not (cell := find_imbalance(results)):
        return []
    accuracies = cell.result.compute_class_accuracies(cell.target)
    weakest = min(accuracies, key=accuracies.__getitem__)
    return [
        f"The classes are imbalanced: on {cell.target}, {_format_label(cell.result)} has accuracy "
        f"{cell.accuracy:.1f} but balanced accuracy {cell.balanced_accuracy:.1f}, and the class "
        f"{weakest} scores {accuracies[weakest]:.1f}. metric=balanced_accuracy weighs all classes "
        "equally."
    ]


def _format_label(result: RowResult) -> str:
    """Parenthesise the variant, since commas separate the rows of a list."""
    method, labeller, variant = result.key
    return f"{method}+{labeller}" + (f" ({variant})" if variant else "")


def _compare_with_baseline(result: RowResult, comparison_count: int) -> int:
    """Return 1 or -1 if the corrected interval of the gain is above or below 0, and else 0."""
    low, high = result.gain.compute_interval(comparison_count) or (0, 0)
    return (low > 0) - (high < 0)
