"""Formats the scores of one model for `redomain evaluate`."""

from redomain.artifacts.header_types import CurvePoint, Scores
from redomain.errors import format_truncated_list
from redomain.reporting.text_table import TextTable

_MAX_MATRIX_CLASSES = 12
_MAX_LISTED_CLASSES = 20
_MAX_LISTED_GROUPS = 30
_EMPTY_VALUE = "(empty)"


def format_scores(scores: Scores) -> str:
    """Return one line for a split's target, or else accuracy overall, by domain and by class.

    Accuracy by group follows if `scores` has it.
    """
    parts = [_format_target(scores)] if "target_accuracy" in scores else _format_dataset(scores)
    if "diagnostic_target_curve" in scores:
        parts.append(_build_curve_table(scores["diagnostic_target_curve"]).to_text())
    if "groups" in scores:
        parts += [table.to_text() for table in _build_group_tables(scores)]
    return "\n".join(parts)


def format_novelty(ood_count: int, image_count: int) -> str:
    """Return a sentence on how many images exceed the model's novelty threshold."""
    return (
        f"{ood_count:,} of {image_count:,} images ({ood_count / image_count:.0%}) are unlike the "
        "training data (is_ood). About 5% is normal for images like it."
    )


def _format_target(scores: Scores) -> str:
    return "{target}: {target_accuracy:.1f}% (validation: {val_accuracy:.1f}%)\n".format(**scores)


def _build_curve_table(points: list[CurvePoint]) -> TextTable:
    rows = [
        [f"{point['step']:,}", f"{point['val_accuracy']:.1f}", f"{point['target_accuracy']:.1f}"]
        for point in points
    ]
    note = "The highest target accuracy here is not a result: picking it selects on the target."
    return TextTable(
        "Diagnostic: each snapshot", [["step", "validation", "target"], *rows], 1, [note]
    )


def _format_dataset(scores: Scores) -> list[str]:
    lines = [
        "Accuracy {accuracy:.1f}% on {images:,} images; balanced over the classes, "
        "{balanced_accuracy:.1f}%.".format(**scores),
        "The 95% interval of the accuracy is {accuracy_interval[0]:.1f} to "
        "{accuracy_interval[1]:.1f}. The calibration error is {calibration_error:.1f} "
        "points.".format(**scores),
    ]
    if (ood_count := scores.get("ood_images")) is not None:
        lines.append(format_novelty(ood_count, scores["images"]))
    if scores["scored_split"]:
        lines.append(f"Only the data's {scores['scored_split']} split was scored.")
    if scores["seen_in_training"]:
        lines.append(
            f"The model has seen {scores['seen_in_training']:,} of them in training or validation, "
            "so expect less on new images."
        )
    if scores["unknown_classes"]:
        unknown_classes = format_truncated_list(scores["unknown_classes"])
        lines.append(f"Always missed, as the model lacks them: {unknown_classes}.")
    parts = ["\n".join(lines) + "\n"]
    if by_domain := scores["accuracy_by_domain"]:
        note = "The worst domain is {worst_domain}: {worst_domain_accuracy:.1f}%.".format(**scores)
        rows = [[name, f"{accuracy:.1f}"] for name, accuracy in by_domain.items()]
        parts.append(TextTable("By domain", [["domain", "accuracy"], *rows], 1, [note]).to_text())
    parts.append(_build_class_table(scores["accuracy_by_class"], scores["confusion"]).to_text())
    return parts


def _build_group_tables(scores: Scores) -> list[TextTable]:
    """Return a table per metadata column, and one of the groups. Each starts with the worst."""
    tables = []
    for name, accuracies in scores["accuracy_by_column"].items():
        rows = [
            [value or _EMPTY_VALUE, f"{accuracies[value]:.1f}"]
            for value in sorted(accuracies, key=accuracies.__getitem__)
        ]
        if name != "domain" or "target_accuracy" in scores:  # otherwise it is already printed
            tables.append(_build_truncated_table(f"By {name}", [name, "accuracy"], rows, 1, []))
    rows = [
        [
            *(value or _EMPTY_VALUE for value in group["group"].values()),
            f"{group['images']:,}",
            f"{group['accuracy']:.1f}",
        ]
        for group in sorted(scores["groups"], key=lambda group: group["accuracy"])
    ]
    note = (
        "Worst-group accuracy is {worst_group_accuracy:.1f}%, and the mean over the groups "
        "{mean_group_accuracy:.1f}%.".format(**scores)
    )
    names = scores["group_by"]
    header = [*names, "images", "accuracy"]
    return [*tables, _build_truncated_table("By group", header, rows, len(names), [note])]


def _build_truncated_table(
    title: str, header: list[str], rows: list[list[str]], name_column_count: int, notes: list[str]
) -> TextTable:
    if len(rows) > _MAX_LISTED_GROUPS:
        notes = [f"The worst {_MAX_LISTED_GROUPS} of {len(rows):,}. --out writes all.", *notes]
    return TextTable(title, [header, *rows[:_MAX_LISTED_GROUPS]], name_column_count, notes)


def _build_class_table(
    accuracies: dict[str, float], confusion: dict[str, dict[str, int]]
) -> TextTable:
    """Return the confusion matrix or, if it is too large, the classes of lowest accuracy."""
    class_names = sorted({*confusion, *(name for row in confusion.values() for name in row)})
    if len(class_names) <= _MAX_MATRIX_CLASSES:
        rows = [
            [
                name,
                f"{accuracies[name]:.1f}",
                *(f"{row.get(column, 0):,}" for column in class_names),
            ]
            for name, row in confusion.items()
        ]
        note = "Confusion matrix: a row is the true class, and a column the predicted one."
        return TextTable("By class", [["class", "accuracy", *class_names], *rows], 1, [note])
    rows = []
    for name in sorted(accuracies, key=accuracies.__getitem__)[:_MAX_LISTED_CLASSES]:
        error_counts = {other: count for other, count in confusion[name].items() if other != name}
        rows.append(
            [
                name,
                max(error_counts, key=error_counts.__getitem__, default=""),
                f"{accuracies[name]:.1f}",
            ]
        )
    note = "--out writes every class, and the whole confusion matrix."
    return TextTable(
        "The worst classes", [["class", "most taken for", "accuracy"], *rows], 2, [note]
    )
