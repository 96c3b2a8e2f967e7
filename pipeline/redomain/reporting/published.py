"""Loads the results that the papers report. None was measured by this code."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

from redomain.data.benchmarks import BENCHMARKS

PUBLISHED_FILE = Path(__file__).with_suffix(".csv")


@dataclass(frozen=True)
class PublishedResult:
    """One row of a table in a paper. Accuracies are in percent."""

    dataset: str
    key: tuple[str, str, str]  # method, labeller, variant; no labeller if never measured here
    mean: float
    spread: float | None
    targets: dict[str, float]  # accuracy by target domain
    in_domain: float | None
    backbone: str
    selection: str
    source: str

    def average_targets(self, targets: list[str]) -> tuple[float | None, float | None]:
        """Return the mean accuracy over `targets`, and its spread.

        The mean is None if the paper omits one of `targets`. The spread is None unless `targets`
        are all the domains of the benchmark.
        """
        if set(targets) == set(BENCHMARKS[self.dataset].images_per_domain):
            return self.mean, self.spread
        has_all_targets = self.targets.keys() >= set(targets)
        return fmean(map(self.targets.__getitem__, targets)) if has_all_targets else None, None


@cache
def load_published_results(table: str | None) -> list[PublishedResult]:
    """Return the rows of published.csv whose column `table` equals `table`."""
    rows = csv.DictReader(PUBLISHED_FILE.read_text(encoding="utf-8").splitlines())
    return [_parse_row(row) for row in rows if row["table"] == table]


def _parse_row(row: dict[str, str]) -> PublishedResult:
    cells = zip(
        BENCHMARKS[row["dataset"]].images_per_domain, row["by_target"].split(), strict=False
    )
    spread, in_domain = (float(row[key]) if row[key] else None for key in ("spread", "in_domain"))
    return PublishedResult(
        row["dataset"],
        (row["method"], row["labeller"], row["variant"]),
        float(row["mean"]),
        spread,
        {target: float(cell) for target, cell in cells if cell != "-"},
        in_domain,
        *(row[key] for key in ("backbone", "selection", "source")),
    )
