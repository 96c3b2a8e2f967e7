"""Builds results/report.html from the runs that finished under the current settings."""

from collections import Counter
from dataclasses import dataclass, field

from redomain.planning.plan import Plan
from redomain.planning.table_specs import load_table_specs
from redomain.reporting.aggregation import RowResult
from redomain.reporting.figures import canvas, curves, trials
from redomain.reporting.findings import summarise_results
from redomain.reporting.html import render_template
from redomain.reporting.notes import describe_missing_runs
from redomain.reporting.staleness import compute_report_digest, find_current_figures
from redomain.reporting.tables import TableRenderer
from redomain.reporting.text_table import TextTable
from redomain.reporting.trials import describe_search


@dataclass(frozen=True)
class _Section:
    tables: list[TextTable] = field(default_factory=list)
    images: list[tuple[str, bytes]] = field(default_factory=list)  # description, PNG
    published_tables: list[TextTable] = field(default_factory=list)
    is_figure_missing: bool = False


def render_results_page(plan: Plan) -> str:
    """Return the report: findings, the tables and figures in use, settings and versions."""
    sections: list[tuple[str, _Section]] = []  # by heading, which a table's name may repeat
    results: list[RowResult] = []
    findings: list[tuple[str, str, list[str]]] = []  # table name, dataset name, sentences
    figure_files = find_current_figures(plan)
    for name in plan.list_tables_in_use():
        spec = load_table_specs()[name]
        if name in figure_files:
            image = (spec.title, figure_files[name].read_bytes())
            sections.append((name, _Section(images=[image])))
        elif spec.draw:
            sections.append((name, _Section(is_figure_missing=True)))
        elif rows := plan.get_known_rows(name):
            renderer = TableRenderer(name, rows)
            for dataset_results in renderer.results_by_dataset:
                results += dataset_results
                sentences = summarise_results(dataset_results)
                sentences += describe_search(dataset_results)
                sentences += describe_missing_runs(dataset_results)
                findings.append((name, dataset_results[0].row.data.name, sentences))
            sections.append((name, _build_table_section(renderer)))
    sections.append(("settings", _Section(tables=[_build_settings_table(plan, results)])))
    sections.append(("versions", _Section(tables=[_build_versions_table(results)])))
    return render_template(
        "results_page.html.jinja",
        title="redomain results",
        digest=compute_report_digest(plan),
        findings=findings,
        sections=sections,
    )


def _build_table_section(renderer: TableRenderer) -> _Section:
    images = []
    for results in renderer.results_by_dataset:
        if any(result.scores_by_run for result in results):
            with canvas.use_style():
                png = canvas.render_figure(curves.draw_training_curves(results), "png")
                images.append(("Training curves", png))
                if figure := trials.draw_trials(results):
                    description = "Each searched setting against validation accuracy"
                    images.append((description, canvas.render_figure(figure, "png")))
    tables = renderer.build_measured_tables() + renderer.build_class_tables()
    return _Section(tables, images, renderer.build_published_tables())


def _build_settings_table(plan: Plan, results: list[RowResult]) -> TextTable:
    """List the non-empty settings, except the options of unused methods and labellers."""
    used_prefixes = (
        *{f"stage2.{result.row.method}." for result in results},
        *{f"stage1.{result.row.labeller}." for result in results},
    )
    rows = [
        [
            key,
            ", ".join(map(str, value)) if isinstance(value, tuple) else str(value),
            "you" if key in plan.settings.user_values else "preset",
        ]
        for key, value in plan.settings.values.items()
        if value not in (None, ())
        and (not key.startswith("stage") or key.startswith(used_prefixes))
    ]
    note = "A table's protocol, dataset and rows may change these. Each file of scores has its own."
    return TextTable(
        f"Preset {plan.settings.preset}", [["key", "value", "set by"], *rows], 3, [note]
    )


def _build_versions_table(results: list[RowResult]) -> TextTable:
    """Count the distinct runs by device, dtype and library versions."""
    scores_by_job = {
        run.evaluate_job: scores
        for result in results
        for run, scores in result.scores_by_run.items()
    }
    run_counts = Counter(
        (
            f"{scores['device']}, {scores['dtype']}",
            ", ".join(map(" ".join, scores["versions"].items())),
        )
        for scores in scores_by_job.values()
    )
    rows = [[*environment, f"{count:,}"] for environment, count in run_counts.items()]
    return TextTable("Devices and library versions", [["device", "versions", "runs"], *rows], 2, [])
