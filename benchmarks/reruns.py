"""The tables of the results page that compare reproductions with published results."""

from statistics import fmean
from typing import NamedTuple

import pandas as pd

from benchmarks.measured import TARGETS, RowSelector, RunSummary, render_markdown
from redomain.config.settings import Overrides, resolve_settings
from redomain.reporting.cells import format_difference, format_statistics
from redomain.reporting.notes import format_overrides
from redomain.reporting.published import load_published_results


class Citation(NamedTuple):
    """The table and row variant of a result in published.csv."""

    table: str
    variant: str = ""


_RESNET18_CITATION = Citation("fvd_table1", "backbone=resnet18")
# Each row that follows a paper's protocol, and the published result that it reproduces.
REPRODUCTIONS = {
    RowSelector("erm", "erm", preset="paper", protocol="fvd"): _RESNET18_CITATION,
    RowSelector("fvd", "fvd", preset="paper", protocol="fvd"): _RESNET18_CITATION,
    RowSelector("htcl", "htcl", "htcl", preset="paper", protocol="htcl"): Citation("table1"),
    RowSelector("recommended", "recommended", preset="paper", protocol="htcl"): None,
}


def _build_scaled_down_selector(label: str, method: str, overrides: Overrides) -> RowSelector:
    train_settings = {"image_size": 64, "epochs": 2, "validate_every": 0.2}
    settings = resolve_settings(
        {"preset": "paper", "protocol": "fvd", "train": train_settings}, overrides
    )
    return RowSelector(label, method, "given", format_overrides(settings, "pacs"), "paper", "fvd")


_SNAPSHOTS = {"train.keep_snapshots": True}
_SLOW_BACKBONE = {"train.lr": 0.001, "train.head_lr_factor": 10}
_BATCHNORM_PER_SOURCE = {"train.batchnorm_per_domain": True}
CHOICE_SEEDS = [0]
CHOICES = [  # the rows of docs/results/fvd_checks.yaml
    _build_scaled_down_selector("erm", "erm", _SNAPSHOTS),
    _build_scaled_down_selector("fvd", "fvd", _SNAPSHOTS),
    _build_scaled_down_selector("erm, slow backbone", "erm", _SLOW_BACKBONE),
    *(
        _build_scaled_down_selector(
            f"fvd, slow backbone, λ = {weight}",
            "fvd",
            _SLOW_BACKBONE | {"stage2.fvd.weight": weight},
        )
        for weight in (0.1, 1, 2)
    ),
    _build_scaled_down_selector("erm, BatchNorm per source", "erm", _BATCHNORM_PER_SOURCE),
    _build_scaled_down_selector("fvd, BatchNorm per source", "fvd", _BATCHNORM_PER_SOURCE),
]


def render_reproductions(runs: pd.DataFrame) -> str:
    """Render the full-scale runs as Markdown, each with the published result it reproduces."""
    rows, missing_labels = [["", "", *TARGETS, "mean"]], []
    for selector, citation in REPRODUCTIONS.items():
        seeds = list(
            resolve_settings({"preset": selector.preset, "protocol": selector.protocol}).seeds
        )
        if (summary := RunSummary(runs, selector, seeds)).runs.empty:
            missing_labels.append(selector.label)
            continue
        # Targets differ in their number of seeds, so the mean is that of the cells as shown.
        means = [statistics.mean for statistics in summary.by_target.values()]
        means.append(None if None in means else fmean(means))
        formatted_cells = [
            format_statistics(statistics, len(seeds)) for statistics in summary.by_target.values()
        ]
        name = f"{selector.label}, {summary.runs['backbone'].iloc[0]}"
        rows.append(
            [name, summary.mark_precision("here"), *formatted_cells, _format_number(means[-1])]
        )
        if citation:
            expected_key = ("pacs", (selector.method, selector.labeller, citation.variant))
            (published,) = (
                result
                for result in load_published_results(citation.table)
                if (result.dataset, result.key) == expected_key
            )
            published_means = [*map(published.targets.__getitem__, TARGETS), published.mean]
            differences = [
                mean and mean - reference
                for mean, reference in zip(means, published_means, strict=True)
            ]
            rows.append(
                ["", f"published, {published.source}", *map(_format_number, published_means)]
            )
            rows.append(
                ["", "difference", *(_format_number(difference, "+") for difference in differences)]
            )
    return render_markdown("paper preset", [], rows, missing_labels, label_column_count=2)


def _format_number(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}.1f}"


def render_choices(runs: pd.DataFrame) -> str:
    """Render ablations of the settings that FVD's paper omits, on a scaled-down protocol."""
    rows = [["target", "", "accuracy", "vs erm", "validation"]]
    for target in TARGETS:
        target_runs = runs[runs["target"] == target]
        erm = RunSummary(target_runs, CHOICES[0], CHOICE_SEEDS).by_target[target]
        for selector in CHOICES:
            if (summary := RunSummary(target_runs, selector, CHOICE_SEEDS)).runs.empty:
                continue
            statistics = summary.by_target[target]
            accuracy = format_statistics(statistics, len(CHOICE_SEEDS))
            gain = "" if selector == CHOICES[0] else format_difference(statistics - erm)
            validation = f"{summary.runs['val_accuracy'].mean():.1f}"
            rows.append(
                [target, summary.mark_precision(selector.label), accuracy, gain, validation]
            )
    return render_markdown(
        "FVD's protocol at 64 px for 2 epochs", CHOICE_SEEDS, rows, [], label_column_count=2
    )
