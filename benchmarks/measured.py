"""Selects and aggregates the runs in runs.csv for one row of the results page."""

from typing import NamedTuple

import pandas as pd

from redomain.data.benchmarks import BENCHMARKS
from redomain.reporting.aggregation import SeedStatistics, average_statistics
from redomain.reporting.text_table import TextTable

TARGETS = list(BENCHMARKS["pacs"].images_per_domain)


class RowSelector(NamedTuple):
    """A table row: its label, and the runs.csv column values that select its runs."""

    label: str
    method: str
    labeller: str = "given"
    settings: str = ""
    preset: str = "laptop"
    protocol: str = ""


class RunSummary:
    """The runs that match `selector` and `seeds`, with their accuracy per target and on average."""

    def __init__(self, runs: pd.DataFrame, selector: RowSelector, seeds: list[int]) -> None:
        expected = pd.Series(selector._asdict() | {"dataset": "pacs"}).drop("label")
        self.runs = runs[(runs[expected.index] == expected).all(axis=1) & runs["seed"].isin(seeds)]
        self.by_target = {target: SeedStatistics() for target in TARGETS}
        for run in self.runs.itertuples():
            self.by_target[run.target].by_seed[run.seed] = run.target_accuracy
        self.average = average_statistics(list(self.by_target.values()))

    def format_minutes(self) -> str:
        """Return the median training time in minutes."""
        return self.mark_precision(f"{self.runs['train_seconds'].median() / 60:.1f}")

    def mark_precision(self, text: str) -> str:
        """Return `text`, with "(fp32)" appended if any run was not entirely in bf16."""
        return f"{text} (fp32)" if self.runs["dtype"].str.contains("float32").any() else text


def render_markdown(
    title: str,
    seeds: list[int],
    rows: list[list[str]],
    missing_labels: list[str],
    label_column_count: int = 1,
) -> str:
    """Render a PACS table as Markdown.

    Args:
        title: The caption, to which `seeds` are appended.
        seeds: The seeds of the runs; empty to omit them.
        rows: The header row, then the body rows.
        missing_labels: The labels of rows without runs, which a note lists.
        label_column_count: The number of leading columns that hold labels.
    """
    seed_suffix = f", seed{'s' * (len(seeds) > 1)} {str(seeds)[1:-1]}" if seeds else ""
    notes = [f"Not run yet: {', '.join(missing_labels)}."] if missing_labels else []
    return (
        TextTable(f"PACS, {title}{seed_suffix}", rows, label_column_count, notes)
        .to_markdown()
        .strip()
    )
