"""Matches published results to measured rows, and formats them."""

from redomain.planning.plan import RowKey
from redomain.planning.table_specs import TableSpec
from redomain.reporting.aggregation import RowResult
from redomain.reporting.cells import KEY_COLUMNS, build_text_table, format_number
from redomain.reporting.published import PublishedResult, load_published_results
from redomain.reporting.text_table import TextTable


def find_published_results(
    spec: TableSpec, results: list[RowResult]
) -> dict[RowKey, PublishedResult]:
    """Return the published accuracies for the dataset of `results`; none for another metric."""
    benchmark = results[0].row.data.benchmark
    if not benchmark or results[0].metric != "accuracy":
        return {}
    return {
        reference.key: reference
        for reference in load_published_results(spec.published)
        if reference.dataset == benchmark.name
    }


def build_published_table(dataset: str, references: list[PublishedResult]) -> TextTable:
    """Return a table of `references`, which are all of `dataset`."""
    # The result with the most targets determines the column order.
    by_target_count = sorted(references, key=lambda reference: -len(reference.targets))
    targets = dict.fromkeys(target for reference in by_target_count for target in reference.targets)
    rows = [
        [
            *zip(KEY_COLUMNS, reference.key, strict=True),
            *((target, format_number(reference.targets.get(target))) for target in targets),
            ("mean", format_number(reference.mean, reference.spread)),
            ("in domain", format_number(reference.in_domain)),
            ("selection", reference.selection),
        ]
        for reference in references
    ]
    title = f"Published figures for {dataset}, not measured here"
    return build_text_table(title, rows, [format_citation(references)])


def format_citation(references: list[PublishedResult]) -> str:
    """Return a sentence with the sources, backbones and selection rules of `references`."""
    sources, backbones, selection_rules = (
        "; ".join(dict.fromkeys(getattr(reference, attribute) for reference in references))
        for attribute in ("source", "backbone", "selection")
    )
    return f"From {sources}, with {backbones} at full size. Selection: {selection_rules}."
