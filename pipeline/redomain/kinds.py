"""Bounded numeric types for settings, and coercion of CLI and YAML text to a setting's type."""

from functools import cache
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from annotated_types import Ge, Gt, Interval

from redomain.errors import RedomainError, build_unknown_name_error

if TYPE_CHECKING:
    from pydantic import TypeAdapter

# The last item describes the type in error messages.
PositiveInt = Annotated[int, Ge(1), "a whole number, 1 or more"]
IntAtLeastTwo = Annotated[int, Ge(2), "a whole number, 2 or more"]
NonNegativeInt = Annotated[int, Interval(ge=0, lt=2**31), "a whole number from 0 to 2147483647"]
ImageSize = Annotated[int, Interval(ge=16, le=1024), "a whole number from 16 to 1024"]
PositiveFloat = Annotated[float, Gt(0), "a number above 0, such as 5e-5"]
Weight = Annotated[float, Ge(0), "a number, 0 or more, such as 0.1"]
UnitInterval = Annotated[float, Interval(ge=0, le=1), "a number from 0 to 1, such as 0.2"]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def coerce_value(key: str, value: Any, kind: Any) -> Any:
    """Convert `value` to the type `kind`, so that 5e-5, "5e-5" and 0.00005 compare equal.

    Args:
        key: The setting's name, for error messages.
        value: A Python value or text. Text for a sequence is comma-separated.
        kind: The setting's type annotation. Both `tuple[T, ...]` and `list[T]` give a tuple, and
            only the former removes duplicates.

    Raises:
        RedomainError: If `value` cannot be converted or is out of bounds.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return coerce_value(
            key, value, next(member for member in arguments if member is not NoneType)
        )
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple | range) else str(value).split(",")
        coerced_items = (
            coerce_value(key, item, arguments[0]) for item in items if str(item).strip()
        )
        return tuple(dict.fromkeys(coerced_items) if origin is tuple else coerced_items)
    if isinstance(value, list | tuple):
        raise RedomainError(f"Setting {key} takes one value, not the list {list(value)}.")
    text = str(value).strip()
    if origin is Literal or kind is bool:
        choices = _BOOLEANS if kind is bool else {choice: choice for choice in arguments}
        if text.lower() not in choices:
            raise build_unknown_name_error(f"{key} value", text, choices)
        return choices[text.lower()]
    if origin is not Annotated and kind not in (int, float):
        return text
    try:
        return _build_validator(kind).validate_python(float(text))  # so that 1e3 is a whole number
    except ValueError:
        description = arguments[-1] if arguments else f"a number ({kind.__name__})"
        raise RedomainError(f"Setting {key} is {text!r}, but must be {description}.") from None


@cache
def _build_validator(kind: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter  # deferred, to keep `--help` fast

    return TypeAdapter(kind, config={"allow_inf_nan": False})
