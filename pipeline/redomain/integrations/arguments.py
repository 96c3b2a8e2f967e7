"""Checks and converts the arguments of the package's public functions."""

import os
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, wraps
from inspect import signature
from numbers import Real
from typing import Any, Union, get_args, get_origin

from redomain.errors import RedomainError

_DATA_PARAMETERS = ("data", "images")
# By annotation: the accepted classes, and their description. `coerce_value` parses numbers in text.
_ACCEPTED_TYPES: dict[Any, tuple[tuple[type, ...], str]] = {
    os.PathLike: ((os.PathLike,), "a Path"),
    str: ((str, os.PathLike), "a string"),
    int: ((Real, str), "an integer"),
    Mapping: ((Mapping,), "a dictionary"),
    Sequence: ((Iterable, Real, type(None)), "a list"),
    type(None): ((type(None),), "None"),
}


@cache
def wrap_public_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` take a DataFrame as its data, and raise RedomainError for a wrong type."""
    function_signature = signature(function, annotation_format=Format.FORWARDREF)

    @wraps(function)
    def call_function(*arguments: Any, **keywords: Any) -> Any:
        try:
            bound = function_signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{function.__name__}(): {error}") from None
        for name, value in bound.arguments.items():
            annotation = function_signature.parameters[name].annotation
            bound.arguments[name] = _convert_argument(function.__name__, name, value, annotation)
        return function(*bound.args, **bound.kwargs)

    call_function.__module__ = "redomain"  # where pickle finds it
    return call_function


def _convert_argument(function_name: str, name: str, value: Any, annotation: Any) -> Any:
    members = get_args(annotation) if get_origin(annotation) is Union else [annotation]
    kinds = [get_origin(member) or member for member in members]
    if not all(kind in _ACCEPTED_TYPES for kind in kinds):
        return value
    if any(isinstance(value, _ACCEPTED_TYPES[kind][0]) for kind in kinds):
        return value
    descriptions = [_ACCEPTED_TYPES[kind][1] for kind in kinds]
    if name in _DATA_PARAMETERS:
        import pandas as pd  # deferred: planning does not need it

        from redomain.data.frame_manifest import write_frame_manifest

        if isinstance(value, pd.DataFrame):
            return write_frame_manifest(value)
        descriptions.append("a DataFrame")
    is_prediction_input = (function_name, name) == ("predict", "images")
    hint = " For a list or for images in memory, use load_model." if is_prediction_input else ""
    raise RedomainError(
        f"{function_name}(): {name} must be {' or '.join(descriptions)}, not "
        f"{type(value).__name__}.{hint}"
    )
