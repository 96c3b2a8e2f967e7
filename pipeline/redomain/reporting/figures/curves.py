"""Line plots: hyperparameter sweeps (HTCL's Figure 4, FVD's Figure 5) and training curves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from redomain.planning.plan import Row, RowKey
from redomain.planning.table_specs import TableSpec
from redomain.reporting.aggregation import RowResult, SeedStatistics, aggregate_rows
from redomain.reporting.figures.canvas import create_panels, get_colours
from redomain.reporting.published_tables import find_published_results
from redomain.reporting.run_metrics import METRIC_DESCRIPTIONS

_MAX_TARGETS = 4


def draw_sweep(spec: TableSpec, rows: list[Row]) -> Figure:
    """Plot a column per swept setting. Each dataset has validation accuracy above the target's."""
    results_by_dataset = aggregate_rows(spec, rows)
    swept_keys = list(
        dict.fromkeys(row.spec.sweep_point[0] for row in rows if row.spec.sweep_point)
    )
    panel_rows = [
        (results, metric)
        for results in results_by_dataset
        for metric in ("val_accuracy", results[0].metric)
    ]
    figure, grid = create_panels(len(panel_rows), len(swept_keys), (3.6, 2.8), sharey="row")
    for (results, metric), axes_row in zip(panel_rows, grid, strict=True):
        dataset, targets = results[0].row.data, results[0].row.targets
        published_means = {
            key: reference.average_targets(targets)[0]
            for key, reference in find_published_results(spec, results).items()
            if metric == "accuracy"
        }
        for swept_key, axes in zip(swept_keys, axes_row, strict=True):
            _draw_sweep_panel(axes, swept_key, metric, results, published_means)
        missing_count = sum(result.missing_run_count for result in results)
        description = (
            "source validation accuracy"
            if metric == "val_accuracy"
            else f"target {METRIC_DESCRIPTIONS[metric]}"
        )
        axes_row[0].set_ylabel(f"{dataset.name}\n{description} (%)\nmean ± deviation over seeds")
        axes_row[0].legend(title=f"{missing_count} runs are missing" if missing_count else None)
    return figure


def _draw_sweep_panel(
    axes: Axes,
    swept_key: str,
    metric: str,
    results: list[RowResult],
    published_means: dict[RowKey, float | None],
) -> None:
    """Draw a series per method and labeller, and a horizontal line per row without a sweep."""
    averages = {result: result.compute_average(metric) for result in results}
    series: dict[str, dict[str, RowResult]] = {}
    for result in results:
        if (swept := result.row.spec.sweep_point) and swept[0] == swept_key:
            series.setdefault("+".join(result.key[:2]), {})[swept[1]] = result
    values = list(dict.fromkeys(value for points in series.values() for value in points))
    for label, points in series.items():
        positions = [values.index(value) for value in points]
        means, deviations = _stack_statistics([averages[result] for result in points.values()])
        axes.errorbar(positions, means, deviations, marker="o", capsize=3, label=label)
        if any(published := [published_means.get(result.key) for result in points.values()]):
            axes.plot(positions, np.array(published, float), "k:x", label="published")
    for result, average in averages.items():
        if not result.row.spec.sweep_point and average.mean is not None:
            axes.axhline(average.mean, color="gray", linestyle="--", label=result.label)
    axes.set_xticks(range(len(values)), values)
    axes.set(xlabel=swept_key, xlim=(-0.4, len(values) - 0.6))


def _stack_statistics(cells: list[SeedStatistics]) -> tuple[np.ndarray, np.ndarray]:
    """Return the means (NaN if missing) and the standard deviations (0 if missing)."""
    means, deviations = np.array([(cell.mean, cell.deviation) for cell in cells], float).T
    return means, np.nan_to_num(deviations)


def draw_training_curves(results: list[RowResult]) -> Figure:
    """Plot loss and validation accuracy of each row's first finished seed, by target.

    Only the first `_MAX_TARGETS` targets are plotted.
    """
    targets = results[0].row.targets[:_MAX_TARGETS]
    figure, grid = create_panels(2, len(targets), (2.7, 2.1), sharex="col", sharey="row")
    lines = {}
    for target, (loss_axes, accuracy_axes) in zip(targets, grid.T, strict=True):
        for result, colour in zip(results, get_colours(len(results)), strict=True):
            target_scores = (
                scores for run, scores in result.scores_by_run.items() if run.target == target
            )
            if (first_scores := next(target_scores, None)) and (
                history := first_scores.get("history")
            ):
                steps = [entry["step"] for entry in history]
                for axes, metric in [
                    (loss_axes, "classification"),
                    (accuracy_axes, "val_accuracy"),
                ]:
                    values = [entry.get(metric, np.nan) for entry in history]
                    (lines[result.label],) = axes.plot(steps, values, color=colour, linewidth=1)
        loss_axes.set_title(f"without {target}")
        accuracy_axes.set_xlabel("step")
    grid[0, 0].set_ylabel("classification loss")
    grid[1, 0].set_ylabel("source validation (%)")
    figure.legend(lines.values(), lines.keys(), loc="outside right center", fontsize=8)
    return figure
