"""python -m benchmarks.results [RESULTS_DIRECTORY]...

Adds a workflow's runs and stage 1's candidates to docs/results, and renders that page from them.
"""

import re
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from benchmarks import candidates, reruns
from benchmarks.measured import TARGETS, RowSelector, RunSummary, render_markdown
from redomain.reporting.aggregation import average_statistics
from redomain.reporting.cells import format_difference, format_statistics
from redomain.reporting.figures import canvas

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs/results"
_RUN_KEY = ["dataset", "preset", "protocol", "method", "labeller", "settings", "seed", "target"]


def _parse_selectors(*names: str) -> list[RowSelector]:
    return [RowSelector(name, *name.split("+")) for name in names]


ERM = RowSelector("erm", "erm")
# The seeds and rows of each table.
TABLES = {
    "laptop": ([0, 1, 2], _parse_selectors("erm", "htcl+style", "fvd", "recommended")),
    "probe": (
        [0, 1, 2, 3, 4],
        [
            *(
                RowSelector(name, name, preset="probe")
                for name in ("erm", "groupdro", "coral", "mmd", "mtl", "fvd", "htcl")
            ),
            RowSelector("recommended", "recommended", "shortcut", preset="probe"),
        ],
    ),
    "accurate": ([0], [RowSelector("recommended", "recommended", preset="accurate")]),
    "parts": (
        [0],
        [
            ERM,
            RowSelector("erm at 3 times the rate", "erm", settings="train.lr=0.00015"),
            RowSelector(
                "with enlarging too", "recommended", settings="stage2.recommended.head_images=0"
            ),
            RowSelector("with the head too: recommended", "recommended"),
        ],
    ),
    "labels": (
        [0],
        [
            *_parse_selectors("erm", "htcl+given", "htcl+htcl", "htcl+style", "htcl+random"),
            *_parse_selectors("groupdro+given", "groupdro+style", "coral+given", "coral+style"),
            *_parse_selectors("mmd+given", "mmd+style", "mtl+given", "mtl+style"),
        ],
    ),
}


def read_runs(*files: Path) -> pd.DataFrame:
    """Concatenate runs.csv `files`. Of duplicate runs, the last is kept."""
    runs = pd.concat(pd.read_csv(file, keep_default_na=False) for file in files)
    runs["dataset"] = runs["dataset"].str.lower()  # a directory may be called PACS
    return runs.drop_duplicates(_RUN_KEY, keep="last").sort_values(_RUN_KEY)


def render_table(runs: pd.DataFrame, name: str) -> str:
    """Render the table `name` of `TABLES` as Markdown."""
    seeds, selectors = TABLES[name]
    baseline = ERM._replace(preset=selectors[0].preset)
    erm, missing_labels = RunSummary(runs, baseline, seeds), []
    rows = [["", *TARGETS, "mean", "vs erm", "minutes"]]
    for selector in selectors:
        if (summary := RunSummary(runs, selector, seeds)).runs.empty:
            missing_labels.append(selector.label)
            continue
        formatted_cells = [
            format_statistics(statistics, len(seeds))
            for statistics in (*summary.by_target.values(), summary.average)
        ]
        gain = "" if selector == baseline else format_difference(summary.average - erm.average)
        rows.append([selector.label, *formatted_cells, gain, summary.format_minutes()])
    if baseline not in selectors:
        rows = [[*row[:-2], row[-1]] for row in rows]
    return render_markdown(f"{selectors[0].preset} preset", seeds, rows, missing_labels)


def render_tables(runs: pd.DataFrame, candidate_records: pd.DataFrame) -> dict[str, str]:
    """Render every table of the results page as Markdown, by name."""
    return {name: render_table(runs, name) for name in TABLES} | {
        "reruns": reruns.render_reproductions(runs),
        "choices": reruns.render_choices(runs),
        "candidates": candidates.table(candidate_records),
    }


def insert_tables(text: str, rendered_tables: dict[str, str]) -> str:
    """Return `text` with each table inserted between `<!-- table NAME -->` and `<!-- end -->`."""
    return re.sub(
        r"(<!-- table (\w+) -->).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{rendered_tables[match[2]]}\n\n{match[3]}",
        text,
        flags=re.S,
    )


def plot_gains(runs: pd.DataFrame) -> bytes:
    """Return a PNG of each run's accuracy gain over erm on the same target and seed."""
    seeds, selectors = TABLES["laptop"]
    erm = RunSummary(runs, ERM, seeds)
    summaries = {
        selector.label: RunSummary(runs, selector, seeds)
        for selector in selectors
        if selector != ERM
    }
    summaries = {label: summary for label, summary in summaries.items() if not summary.runs.empty}
    with canvas.use_style():
        figure, ((axes,),) = canvas.create_panels(1, 1, (8, 2.2))
        for series_index, (label, summary) in enumerate(summaries.items()):
            gains = [summary.by_target[target] - erm.by_target[target] for target in TARGETS]
            points = [
                (gain, row_index + 0.2 * (series_index - (len(summaries) - 1) / 2))
                for row_index, statistics in enumerate([*gains, average_statistics(gains)])
                for gain in statistics.by_seed.values()
            ]
            axes.plot([x for x, _ in points], [y for _, y in points], "o", alpha=0.7, label=label)
        axes.axvline(0, color="0.5", linewidth=1)
        axes.set_yticks(range(len(TARGETS) + 1), [*TARGETS, "mean"])
        axes.set(
            ylim=(len(TARGETS) + 0.5, -0.5),
            xlabel="points above erm on the same split; a dot for each seed",
        )
        figure.legend(loc="outside right upper")
        return canvas.render_figure(figure, "png")


def main(result_directories: Annotated[list[Path] | None, typer.Argument()] = None) -> None:
    """Merge the runs in `result_directories` into docs/results, and render the page."""
    runs = read_runs(
        *(directory / "runs.csv" for directory in [DOCS_DIRECTORY, *(result_directories or [])])
    )
    runs.to_csv(DOCS_DIRECTORY / "runs.csv", index=False)
    candidate_records = candidates.read(DOCS_DIRECTORY / "candidates.csv", result_directories or [])
    candidate_records.to_csv(DOCS_DIRECTORY / "candidates.csv", index=False)
    (DOCS_DIRECTORY / "gains.png").write_bytes(plot_gains(runs))
    file = DOCS_DIRECTORY / "README.md"
    file.write_text(
        insert_tables(file.read_text("utf-8"), render_tables(runs, candidate_records)), "utf-8"
    )


if __name__ == "__main__":
    typer.run(main)
