"""Accuracy by group. Tables use this module too, so it imports neither torch nor pandas.

A group is a class and one value of each grouping column (Sagawa et al., 2020).
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from redomain.data.benchmarks import normalise_name
from redomain.errors import RedomainError, build_unknown_name_error

type GroupKey = tuple[str, ...]  # one value per grouping column, starting with the class

MINORITY_COLUMN = "is_minority"
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0", ""), False
)


class Group(NamedTuple):
    """The size of a group, and its accuracy in percent."""

    image_count: int
    accuracy: float


def resolve_group_columns(requested: Iterable[str], available: Collection[str]) -> list[str]:
    """Return `class_name`, followed by the `requested` columns.

    With none requested, `attribute` is used if it is `available`, or else `domain`.

    Raises:
        RedomainError: A requested column is not available.
    """
    names = []
    for name in requested:
        if not (column := find_column(name, available)):
            raise build_unknown_name_error("group_by column", name, available)
        names.append(column)
    default_names = [find_column("attribute", available) or find_column("domain", available)]
    return list(dict.fromkeys(["class_name", *filter(None, names or default_names)]))


def find_column(name: str, available: Collection[str]) -> str | None:
    """Return the column `name`, or else one that differs from it only in case and separators."""
    matches = (column for column in available if normalise_name(column) == normalise_name(name))
    return name if name in available else next(matches, None)


def compute_groups(keys: Sequence[GroupKey], is_correct: Iterable[bool]) -> dict[GroupKey, Group]:
    """Return each non-empty group, sorted by key. The arguments have one item per image."""
    correct_counts = Counter(
        key for key, is_match in zip(keys, is_correct, strict=True) if is_match
    )
    return {
        key: Group(image_count, 100 * correct_counts[key] / image_count)
        for key, image_count in sorted(Counter(keys).items())
    }


def find_marked_groups(keys: Sequence[GroupKey], marks: Sequence[str]) -> set[GroupKey] | None:
    """Return the groups whose `marks` are true, or None if they vary within a group.

    Raises:
        RedomainError: A mark is not a boolean.
    """
    marked: set[GroupKey] = set()
    unmarked: set[GroupKey] = set()
    for key, mark in dict.fromkeys(zip(keys, marks, strict=True)):
        if mark.lower() not in _BOOLEANS:
            raise RedomainError(
                f"The column {MINORITY_COLUMN} has the value {mark!r}. Use true or false."
            )
        (marked if _BOOLEANS[mark.lower()] else unmarked).add(key)
    return marked if marked.isdisjoint(unmarked) else None


def find_underrepresented_groups(
    keys: Collection[GroupKey], training_counts: Mapping[GroupKey, int]
) -> set[GroupKey]:
    """Return the `keys` with less of their class's training images than an even split gives.

    The even split is over the column values that occur in `keys` or in `training_counts`.
    """
    value_count = len({key[1:] for key in (*keys, *training_counts)})
    class_counts: Counter[str] = Counter()
    for key, count in training_counts.items():
        class_counts[key[0]] += count
    return {
        key
        for key in keys
        if training_counts.get(key, 0) * value_count < max(class_counts[key[0]], 1)
    }


def summarise_groups(
    groups: Mapping[GroupKey, Group], minority_keys: Collection[GroupKey]
) -> dict[str, float | None]:
    """Return unweighted means over the groups, and their minimum. A mean of no group is None."""
    minority = [group.accuracy for key, group in groups.items() if key in minority_keys]
    majority = [group.accuracy for key, group in groups.items() if key not in minority_keys]
    return {
        "minority_accuracy": fmean(minority) if minority else None,
        "majority_accuracy": fmean(majority) if majority else None,
        "mean_group_accuracy": fmean(minority + majority),
        "worst_group_accuracy": min(minority + majority),
    }
