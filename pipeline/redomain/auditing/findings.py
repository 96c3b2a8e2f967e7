"""Turns an audit's facts into a few plain findings, in order of importance."""

import shlex
from collections.abc import Iterator
from typing import TypedDict

from redomain.artifacts.header_types import JsonObject
from redomain.errors import format_truncated_list
from redomain.steps.labels import format_shortcut

_MIN_IMBALANCE_RATIO = 5
_MAX_CALIBRATION_ERROR = 5  # points
_MIN_CALIBRATION_IMAGES = 200  # with fewer, sampling noise alone can exceed that error
_MAX_OOD_PERCENT = 15  # three times the rate at which the threshold is set


class Finding(TypedDict):
    """One finding. `section` is the page's anchor of its evidence, and `command` acts on it."""

    section: str
    title: str
    detail: str
    command: str


def list_findings(facts: JsonObject, data: list[str], audit_options: list[str]) -> list[Finding]:
    """Return the findings in `facts`.

    Args:
        data: The DATA argument of the suggested commands, and the settings to read it with.
        audit_options: The options that repeat the audit and write a manifest.
    """
    commands = {
        "fit": ["fit", *data, "--out", "model.safetensors"],
        "review": ["audit", *data, *audit_options],
        "run": ["run", *data, "--methods", "erm,recommended"],
        "labels": ["labels", *data, "--out", "labels.parquet"]
        + (["--ignore-classes"] if not facts["classes"] else []),
    }
    commands["retrain"] = ["fit", "TRAINING_DATA", "--out", "retrained.safetensors"]
    commands["balance"] = [*commands["fit"], "--method", "logit_adjustment+given"]
    commands["skip"] = [*commands["fit"], "--skip-unreadable"]
    if facts["model"]:
        commands["predict"] = ["predict", facts["model"]["file"], *data, "--out", "predictions.csv"]
    return [
        Finding(
            section=section,
            title=title,
            detail=detail,
            command=shlex.join(["redomain", *commands[command]]),
        )
        for section, title, detail, command in _generate_findings(facts)
    ]


def _generate_findings(facts: JsonObject) -> Iterator[tuple[str, str, str, str]]:
    """Yield each finding's section, title, detail and command name."""
    if facts["shortcut_found"]:
        detail = format_shortcut(facts["shortcut"]) + _format_match(facts["shortcut"])
        detail += " The default method of fit corrects for it."
        yield "shortcut", "A classifier can use a shortcut", detail, "fit"
    leaks = facts["leaks"]
    if leaked_paths := {*leaks["by_copy"], *leaks["by_group"]}:
        yield (
            "duplicates",
            f"Leaks across splits: {len(leaked_paths):,} of {leaks['held_out_images']:,} held-out "
            "images",
            f"{len(leaks['by_copy']):,} have a copy in the training split, and "
            f"{len(leaks['by_group']):,} share a group with it, which inflates their accuracy. "
            "Training on the manifest keeps each set on one side.",
            "review",
        )
    if facts["model"]:
        yield from _generate_model_findings(facts["model"])
    if wrong_count := sum(suspect["is_likely"] for suspect in facts["label_suspects"]):
        yield (
            "labels",
            f"Likely wrong labels: {_format_count(wrong_count, facts)}",
            "The other images' labels point to another class. The manifest lists these images "
            "first, with a suggested class: correct them there, and train on it.",
            "review",
        )
    if unreadable := facts["unreadable"]:
        detail = f"They are left out of this audit: {format_truncated_list(unreadable)}."
        yield "unreadable", f"Unreadable files: {len(unreadable):,}", detail, "skip"
    if copy_count := facts["near_duplicate_count"]:
        conflict_count = sum(len(item["classes"]) > 1 for item in facts["near_duplicates"])
        yield (
            "duplicates",
            f"Copies and near-duplicates: {_format_count(copy_count, facts)}",
            (f"Sets with conflicting labels: {conflict_count:,}. " if conflict_count else "")
            + "The manifest gives each set one group, so that no split separates it.",
            "review",
        )
    sizes = sorted(facts["classes"].items(), key=lambda item: item[1])
    if sizes and sizes[-1][1] >= _MIN_IMBALANCE_RATIO * sizes[0][1]:
        yield (
            "classes",
            f"Class imbalance: {sizes[-1][1] / sizes[0][1]:,.0f} to 1",
            f"{sizes[-1][0]} has {sizes[-1][1]:,} images, and {sizes[0][0]} has {sizes[0][1]:,}. "
            "Adjust for the class frequencies, and judge by balanced accuracy.",
            "balance",
        )
    if outliers := facts["outliers"]:
        detail = "They are unlike the other images. Delete the rows of those that do not belong."
        yield "outliers", f"Outliers: {_format_count(len(outliers), facts)}", detail, "review"
    style = facts["style"]
    if len(style["domains"]) > 1 and not style["note"]:
        can_train = len(facts["classes"]) > 1
        advice = "Measure accuracy on a held-out domain." if can_train else "Write them to a file."
        yield (
            "domains",
            f"The images fall into {len(style['domains'])} visual domains",
            f"{_format_match(style)} {advice}".lstrip(),
            "run" if can_train else "labels",
        )


def _generate_model_findings(model: JsonObject) -> Iterator[tuple[str, str, str, str]]:
    if groups := model["failing_groups"]:
        yield (
            "model",
            f"The model fails on {format_group(groups[0]['group'])}",
            f"It scores {groups[0]['accuracy']:.0f}% on these {groups[0]['images']:,} images, and "
            f"{model['accuracy']:.0f}% overall. Add such images to its training data, and retrain.",
            "retrain",
        )
    if (model["ood_percent"] or 0) > _MAX_OOD_PERCENT:
        title = f"{model['ood_percent']:.0f}% of the images are unlike the model's training data"
        yield "model", title, "The column is_ood of the predictions marks them.", "predict"
    if (
        model["calibration_error"] > _MAX_CALIBRATION_ERROR
        and model["images"] >= _MIN_CALIBRATION_IMAGES
    ):
        yield (
            "reliability",
            f"The model's confidence is off by {model['calibration_error']:.0f} points",
            f"Its mean confidence is {model['mean_confidence']:.0f}%, and its accuracy "
            f"{model['accuracy']:.0f}%. Training on such images calibrates it for them.",
            "retrain",
        )


def format_group(group: dict[str, str]) -> str:
    """Format a group's column values, as in "class_name = dog, site = a"."""
    return ", ".join(f"{name} = {value}" for name, value in group.items())


def _format_count(count: int, facts: JsonObject) -> str:
    return f"{count:,} of {facts['images']:,} images"


def _format_match(division: JsonObject) -> str:
    column = next(iter(division["matching_columns"]), None)
    return f" The domains follow the column {column!r}." if column else ""
