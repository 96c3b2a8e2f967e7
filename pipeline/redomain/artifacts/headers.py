"""The versioned JSON header of every stored artifact."""

import json
from functools import cache
from pathlib import Path
from typing import Any, Literal, cast, overload

from pydantic import TypeAdapter, ValidationError

from redomain.artifacts.header_types import (
    HEADER_TYPES,
    FormatFields,
    LabelsHeader,
    ModelHeader,
    SamplesHeader,
    Scores,
    SplitHeader,
    TrialRecord,
)
from redomain.errors import RedomainError

METADATA_KEY = "redomain"
FORMAT_VERSIONS = {
    "samples": 1,
    "metadata": 1,
    "split": 1,
    "labels": 1,
    "model": 1,
    "trial": 1,
    "scores": 1,
    "export": 1,
}

type JsonText = str | bytes | None


def add_format_fields[T: FormatFields](kind: str, header: T) -> T:
    """Return `header` with the `format` and `format_version` fields of `kind`."""
    return cast(T, {"format": kind, "format_version": FORMAT_VERSIONS[kind], **header})


@overload
def parse_header(
    path: Path, kind: Literal["samples", "metadata"], text: JsonText
) -> SamplesHeader: ...
@overload
def parse_header(path: Path, kind: Literal["split"], text: JsonText) -> SplitHeader: ...
@overload
def parse_header(path: Path, kind: Literal["labels"], text: JsonText) -> LabelsHeader: ...
@overload
def parse_header(path: Path, kind: Literal["model"], text: JsonText) -> ModelHeader: ...
@overload
def parse_header(path: Path, kind: Literal["trial"], text: JsonText) -> TrialRecord: ...
@overload
def parse_header(path: Path, kind: Literal["scores"], text: JsonText) -> Scores: ...
def parse_header(path: Path, kind: str, text: JsonText) -> FormatFields:
    """Parse the JSON `text` as the header of a `kind` file. `path` is used in error messages.

    Raises:
        RedomainError: `text` is not a `kind` header, has an invalid field, or is too new.
    """
    try:
        header = json.loads(text or "{}")
    except ValueError:
        header = None
    is_header = isinstance(header, dict) and isinstance(header.get("format_version"), int)
    if not is_header or header.get("format") != kind:
        raise build_wrong_format_error(path, kind)
    if header["format_version"] > FORMAT_VERSIONS[kind]:
        raise RedomainError(
            f"{path} was written by a newer redomain (format_version {header['format_version']}, "
            f"supported up to {FORMAT_VERSIONS[kind]}). Upgrade to read it."
        )
    try:
        _build_validator(kind).validate_python(header)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise RedomainError(
            f"{path} has an invalid header field {field} ({problem['msg']}). Restore the file, or "
            "make it again."
        ) from None
    return cast(FormatFields, header)  # not the validator's copy, which drops undeclared fields


@cache
def _build_validator(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(HEADER_TYPES[kind])


def build_wrong_format_error(path: Path, kind: str) -> RedomainError:
    """Return the error for a `path` that does not exist or is not a `kind` file."""
    step = {
        "samples": "prepare",
        "metadata": "prepare",
        "model": "fit` or `train",
        "scores": "evaluate",
    }.get(kind, kind)
    problem = f"is not a {kind} file" if path.exists() else "does not exist"
    return RedomainError(f"{path} {problem}. Pass a file written by `redomain {step}`.")
