"""Scatter plots of each searched setting against its trials' validation accuracy."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from redomain.config.distributions import Choice, Distribution, LogUniform
from redomain.config.search_space import build_search_space
from redomain.reporting.aggregation import RowResult
from redomain.reporting.figures.canvas import create_panels, get_colours
from redomain.reporting.trials import list_trial_rows

_MARKERS = {"selected": "*", "finished": ".", "dropped": "+", "diverged": "x"}


def draw_trials(results: list[RowResult]) -> Figure | None:
    """Plot a row of panels per searched table row, with a panel per setting. None if there is none.

    A dropped trial shows the accuracy of its screening, and a diverged one is on the lower edge.
    """
    searches = [
        (result, space, trials)
        for result in results
        if (trials := list(list_trial_rows(result)))
        and (space := build_search_space(result.row.settings, result.row.method))
    ]
    if not searches:
        return None
    column_count = max(len(space) for _, space, _ in searches)
    figure, grid = create_panels(len(searches), column_count, (2.0, 1.8), sharey="row")
    targets = results[0].row.targets
    colours = dict(zip(targets, get_colours(len(targets)), strict=True))
    for (result, space, trials), axes_row in zip(searches, grid, strict=True):
        for (key, distribution), axes in zip(space.items(), axes_row, strict=False):
            _draw_setting(axes, key, distribution, trials, colours)
        for axes in axes_row[len(space) :]:
            axes.set_visible(False)
        axes_row[0].set_ylabel(f"{result.label}\nvalidation (%)")
    kinds = {_get_kind(trial) for _, _, trials in searches for trial in trials}
    handles = [
        Line2D([], [], color=colour, label=f"without {target}")
        for target, colour in colours.items()
    ] + [
        Line2D([], [], color="gray", linestyle="", marker=marker, label=kind)
        for kind, marker in _MARKERS.items()
        if kind in kinds
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=6, fontsize=8)
    return figure


def _draw_setting(
    axes: Axes,
    key: str,
    distribution: Distribution,
    trials: list[dict[str, Any]],
    colours: dict[str, Any],
) -> None:
    values = [trial["settings"][key] for trial in trials]
    positions = values
    if isinstance(distribution, Choice):
        labels = list(dict.fromkeys(map(str, [*distribution.values, *values])))
        positions = [labels.index(str(value)) for value in values]
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    elif isinstance(distribution, LogUniform) and min(values) > 0:  # trial 0 may be out of range
        axes.set_xscale("log")
        ticks = np.geomspace(distribution.low, distribution.high, 3)
        axes.set_xticks(ticks, [f"{tick:.2g}" for tick in ticks])  # the style disables mathtext
        axes.set_xticks([], minor=True)
        axes.set_xlim(min(distribution.low, *values) / 1.5, max(distribution.high, *values) * 1.5)
    for kind, marker in _MARKERS.items():
        points = [
            (position, _get_height(trial), colours[trial["target"]])
            for position, trial in zip(positions, trials, strict=True)
            if _get_kind(trial) == kind
        ]
        if points:
            xs, heights, point_colours = zip(*points, strict=True)
            transform = axes.get_xaxis_transform() if kind == "diverged" else axes.transData
            axes.scatter(xs, heights, c=point_colours, marker=marker, transform=transform)
    axes.set_xlabel(key.split(".", 2)[-1] if key.startswith("stage2.") else key)


def _get_kind(trial: dict[str, Any]) -> str:
    return "selected" if trial["is_selected"] else trial["status"]


def _get_height(trial: dict[str, Any]) -> float:
    """Return an accuracy or, for a diverged trial, a fraction of the panel's height."""
    if trial["status"] == "diverged":
        return 0.03
    return trial["screening_accuracy" if trial["status"] == "dropped" else "val_accuracy"]
