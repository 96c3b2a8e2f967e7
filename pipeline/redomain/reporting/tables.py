"""Renders a results table as text, CSV, Markdown and LaTeX from the scores that exist."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

from redomain.planning.plan import Row
from redomain.planning.table_specs import load_table_specs
from redomain.reporting import findings, notes
from redomain.reporting.aggregation import (
    RowResult,
    SeedStatistics,
    aggregate_rows,
    average_over_datasets,
    count_comparisons,
    is_sweep,
)
from redomain.reporting.cells import (
    KEY_COLUMNS,
    Cells,
    build_text_table,
    format_difference,
    format_interval,
    format_number,
    format_percentage,
    format_statistics,
)
from redomain.reporting.published import load_published_results
from redomain.reporting.published_tables import (
    build_published_table,
    find_published_results,
    format_citation,
)
from redomain.reporting.run_metrics import GROUP_METRICS, METRIC_DESCRIPTIONS
from redomain.reporting.table_csv import render_table_csv
from redomain.reporting.text_table import TextTable
from redomain.reporting.trials import describe_search

_GROUP_HEADINGS = ("minority", "majority", "group mean", "worst group")  # of GROUP_METRICS
_MAX_CLASS_COLUMNS = 12


class TableRenderer:
    """Renders the table `name` from the scores of `rows`."""

    def __init__(self, name: str, rows: list[Row]) -> None:
        self.name = name
        self.spec = load_table_specs()[name]
        self.results_by_dataset = aggregate_rows(self.spec, rows)

    def render_files(self) -> dict[Path, str]:
        """Return the contents of the CSV, Markdown and LaTeX files, by relative path."""
        tables = self.build_measured_tables() + self.build_published_tables()
        contents = {
            "csv": render_table_csv(self.spec, self.results_by_dataset),
            "md": "\n".join(table.to_markdown() for table in tables),
            "tex": tables[0].to_latex(f"tab:{self.name}", self._build_caption(tables[0])),
        }
        return {Path(f"results/{self.name}.{suffix}"): text for suffix, text in contents.items()}

    def build_measured_tables(self) -> list[TextTable]:
        """Return one table per dataset, preceded by an overview if there are several."""
        tables = [self._build_dataset_table(results) for results in self.results_by_dataset]
        return [self._build_overview_table(), *tables] if len(tables) > 1 else tables

    def build_published_tables(self) -> list[TextTable]:
        """Return a table of published results per benchmark in use; for the demo, all of them."""
        benchmark_names = {
            benchmark.name
            for results in self.results_by_dataset
            if (benchmark := results[0].row.data.benchmark)
        }
        references = load_published_results(self.spec.published)
        return [
            build_published_table(
                dataset, [reference for reference in references if reference.dataset == dataset]
            )
            for dataset in dict.fromkeys(reference.dataset for reference in references)
            if benchmark_names & {dataset, "demo"}
        ]

    def build_class_tables(self) -> list[TextTable]:
        """Return a table of accuracy by class for each dataset with a finished run."""
        return [
            _build_class_table(results)
            for results in self.results_by_dataset
            if any(result.scores_by_run for result in results)
        ]

    def _build_caption(self, table: TextTable) -> str:
        """Return the title, the definitions of the columns, and whether runs are missing."""
        results = [result for results in self.results_by_dataset for result in results]
        has_group_columns = self.spec.group_metrics and len(self.results_by_dataset) == 1
        sentences = [
            f"{table.title}.",
            *notes.describe_columns(results, has_group_columns),
            *(note for note in table.notes if note.partition(":")[0].lower() in table.rows[0]),
            *describe_search(results),
            "The best value of each column is in bold.",
            *notes.describe_missing_runs(results),
        ]
        return " ".join(dict.fromkeys(sentences))

    def _build_title(self, *qualifiers: str) -> str:
        metric = self.results_by_dataset[0][0].metric
        if metric != "accuracy":
            qualifiers += (METRIC_DESCRIPTIONS[metric],)
        return f"{self.spec.title} ({', '.join(qualifiers)})" if qualifiers else self.spec.title

    def _build_overview_table(self) -> TextTable:
        """Return a table with a column per dataset. Only rows that all have get an average."""
        all_results = [result for results in self.results_by_dataset for result in results]
        seed_count = len(all_results[0].row.settings.seeds)
        averages = average_over_datasets(self.results_by_dataset)
        comparison_count = sum(average.is_compared for average in averages.values())
        rows, scores = [], []
        for key in dict.fromkeys(result.key for result in all_results):
            columns = [
                (
                    results[0].row.data.name,
                    next((result.average for result in results if result.key == key), None),
                )
                for results in self.results_by_dataset
            ]
            average = averages.get(key)
            columns.append(("average", average.score if average else None))
            gain = average.gain if average else SeedStatistics()
            scores.append({heading: cell.mean for heading, cell in columns if cell})
            rows.append(
                [
                    *zip(KEY_COLUMNS, key, strict=True),
                    *(
                        (heading, format_statistics(cell, seed_count) if cell else "")
                        for heading, cell in columns
                    ),
                    *_build_gain_cells(all_results[0], gain, comparison_count),
                ]
            )
        table_notes = [
            "Percent, measured here. Each dataset's own table has its targets and settings.",
            *chain.from_iterable(map(findings.describe_imbalance, self.results_by_dataset)),
            *describe_search(all_results),
            *notes.describe_missing_runs(all_results),
        ]
        return _mark_best_cells(build_text_table(self._build_title(), rows, table_notes), scores)

    def _build_dataset_table(self, results: list[RowResult]) -> TextTable:
        spec, references = self.spec, find_published_results(self.spec, results)
        comparison_count, has_validation = count_comparisons(results), is_sweep(results)
        is_imbalanced = findings.find_imbalance(results) is not None
        rows, scores, cited_references = [], [], []
        for result in results:
            seed_count = len(result.row.settings.seeds)
            columns = [("validation", result.validation_accuracy)] if has_validation else []
            columns += self._list_score_columns(result)
            if is_imbalanced:
                columns.append(("balanced", result.compute_average("balanced_accuracy")))
            if spec.in_domain and not has_validation:
                columns.append(("in domain", result.validation_accuracy))
            scores.append({heading: cell.mean for heading, cell in columns})
            cells = list(zip(KEY_COLUMNS, result.key, strict=True))
            for heading, cell in columns:
                if spec.group_metrics:
                    text = format_percentage(cell) if result.average.seed_count else "missing"
                else:
                    text = format_statistics(cell, seed_count)
                cells.append((heading, text))
            cells.append(("n", str(result.average.seed_count)))
            cells += _build_gain_cells(result, result.gain, comparison_count)
            if spec.compare_with:
                gain = result.compute_labeller_gain(spec.compare_with)
                gain_text = format_statistics(gain, seed_count, "+") if gain.seed_count else ""
                percent = result.changed_domain_percent
                cells.append(("gain", gain_text))
                cells.append(("changed domain", "" if percent is None else f"{percent:.1f}%"))
            published_mean = ""
            if reference := references.get(result.key):
                published_mean = format_number(*reference.average_targets(result.row.targets))
                if published_mean:
                    cited_references.append(reference)
            rows.append([*cells, ("published", published_mean)])
        table_notes = notes.build_notes(spec, results)
        if cited_references:
            table_notes.append(f"Published: {format_citation(cited_references)}")
        title = self._build_title(results[0].row.data.name)
        return _mark_best_cells(build_text_table(title, rows, table_notes), scores)

    def _list_score_columns(self, result: RowResult) -> list[tuple[str, SeedStatistics]]:
        if not self.spec.group_metrics:
            return [*result.by_target.items(), ("mean", result.average)]
        columns = list(
            zip(_GROUP_HEADINGS, map(result.compute_average, GROUP_METRICS), strict=True)
        )
        if result.metric not in GROUP_METRICS:
            columns.insert(0, (METRIC_DESCRIPTIONS[result.metric], result.average))
        return columns


def _build_gain_cells(result: RowResult, gain: SeedStatistics, comparison_count: int) -> Cells:
    return [
        (f"vs {result.baseline_name}", format_difference(gain)),
        ("corrected", format_interval(gain, comparison_count) if comparison_count > 1 else ""),
    ]


def _mark_best_cells(table: TextTable, scores: list[dict[str, float | None]]) -> TextTable:
    """Mark the highest values, as printed. `scores` has each body row's values by heading."""
    best_cells = set()
    for column_index in range(table.name_column_count, len(table.rows[0])):
        values = {
            row_index: round(value, 1)
            for row_index, row in enumerate(scores, start=1)
            if (value := row.get(table.rows[0][column_index])) is not None
        }
        best_value = max(values.values(), default=None)
        best_cells |= {(index, column_index) for index in values if values[index] == best_value}
    return replace(table, best_cells=frozenset(best_cells))


def _build_class_table(results: list[RowResult]) -> TextTable:
    accuracies = [result.compute_class_accuracies() for result in results]
    names = sorted({name for row in accuracies for name in row})
    table_notes = ["Percent; the mean over the finished seeds, and then over the targets."]
    if len(names) > _MAX_CLASS_COLUMNS:
        table_notes.append(
            f"The {_MAX_CLASS_COLUMNS} of {len(names):,} classes with the lowest accuracy in any "
            "row. The files in results/scores have every class."
        )
        names.sort(key=lambda name: min(row[name] for row in accuracies if name in row))
    rows = [
        [
            *zip(KEY_COLUMNS, result.key, strict=True),
            *((name, format_number(row.get(name))) for name in names[:_MAX_CLASS_COLUMNS]),
        ]
        for result, row in zip(results, accuracies, strict=True)
    ]
    return build_text_table(f"Accuracy by class ({results[0].row.data.name})", rows, table_notes)
