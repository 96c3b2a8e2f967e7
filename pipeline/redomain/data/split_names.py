"""Recognises the names of training, validation and test splits, in values and in paths."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

Directory = tuple[str, ...]  # path components

_SPLITS = ("train", "val", "test")  # from the least to the most held out
_GENERIC_TOKEN = r"(?:sets?|data(?:sets?)?|images?|imgs?|labels?|list|split|files?)?\d*"
_SPLIT_TOKEN = re.compile(
    r"(?:(?P<train>train(?:ing|val)?)|(?P<val>val(?:id(?:ation|ate)?)?|crossval|dev)"
    rf"|(?P<test>test(?:ing)?|holdout|eval(?:uation)?)){_GENERIC_TOKEN}",
    re.IGNORECASE,
)
_TOKEN_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_MAX_OTHER_LEAF_COUNT = 3  # with more directories of images beside them, split names are classes


class SplitName(NamedTuple):
    """A parsed name. `photo_train_set` has the split "train" and the qualifier "photo"."""

    split: str
    qualifier: str


class SplitDirectory(NamedTuple):
    """A directory's split, and its components without the split names."""

    split: str | None
    names: Directory


@lru_cache(maxsize=100_000)
def parse_split_name(name: str) -> SplitName | None:
    """Parse names such as `Training`, `seg_test` or `val2017`. Return None for any other."""
    splits, qualifiers = set(), []
    for token in _TOKEN_BOUNDARY.split(name):
        if match := _SPLIT_TOKEN.fullmatch(token):
            splits.add(str(match.lastgroup))
        elif not re.fullmatch(_GENERIC_TOKEN, token, re.IGNORECASE):
            qualifiers.append(token)
    if splits == {"train", "val"}:  # train_val
        splits = {"train"}
    return SplitName(splits.pop(), "_".join(qualifiers)) if len(splits) == 1 else None


def combine_splits(splits: Iterable[str | None]) -> str | None:
    """Return the most held-out of `splits`, so that `train/val/` is validation data."""
    return max(filter(None, splits), key=_SPLITS.index, default=None)


def find_split_directories(directories: Collection[Directory]) -> dict[Directory, SplitDirectory]:
    """Separate the split names, at any level, from the other components of `directories`.

    A name counts only in context, because `train` is also a class in DomainNet and VisDA.
    The result omits directories beside the splits that belong to none, such as `extra`.
    """
    children: dict[Directory, set[str]] = defaultdict(set)
    level_names: dict[int, set[str]] = defaultdict(set)
    for directory in directories:
        for level, name in enumerate(directory):
            children[directory[:level]].add(name)
            level_names[level].add(name)
    split_levels = {level for level, names in level_names.items() if _are_splits(names)}
    components = {
        parent: _classify_children(
            names, {name for name in names if (*parent, name) in children}, level in split_levels
        )
        for parent, names in children.items()
        for level in [len(parent)]
    }
    result = {}
    for directory in directories:
        parts = [components[directory[:level]].get(name) for level, name in enumerate(directory)]
        if len(known_parts := [part for part in parts if part]) == len(parts):
            result[directory] = SplitDirectory(
                combine_splits(part.split for part in known_parts),
                tuple(name for part in known_parts for name in part.names),
            )
    return result


def _are_splits(names: set[str]) -> bool:
    """Whether all `names` are split names. `test_site_a` and `test_site_b` alone are not."""
    parsed = [parse_split_name(name) for name in names]
    splits = {name.split for name in parsed if name}
    return all(parsed) and (len(names) == 1 or len(splits) > 1)


def _classify_children(
    names: set[str], parent_names: set[str], is_split_level: bool
) -> dict[str, SplitDirectory]:
    """Interpret sibling directories. Those in `parent_names` have subdirectories with images."""
    parsed = {name: result for name in names if (result := parse_split_name(name))}
    other_names, values = names - parsed.keys(), set(parsed.values())
    if not other_names:
        has_splits = is_split_level or (
            _are_splits(names) and (len(names) > 1 or bool(parent_names))
        )
    else:
        has_pair = any(
            split != "train" and ("train", qualifier) in values for split, qualifier in values
        )
        # In Dassl's copies, `full` duplicates the other splits.
        has_splits = (has_pair or (other_names == {"full"} and ("train", "") in values)) and (
            parsed.keys() <= parent_names or len(other_names) <= _MAX_OTHER_LEAF_COUNT
        )
    if not has_splits:
        return {name: _classify_unpaired_directory(name, name in parent_names) for name in names}
    qualifiers = {qualifier for _, qualifier in values}
    # As in photo_train and sketch_train.
    qualifiers_are_domains = len(qualifiers) > 1 and all(qualifiers)
    return {
        name: SplitDirectory(split, (qualifier,) if qualifiers_are_domains else ())
        for name, (split, qualifier) in parsed.items()
    }


def _classify_unpaired_directory(name: str, has_subdirectories: bool) -> SplitDirectory:
    """Interpret a directory whose siblings are not splits. A plain `test` is still held out."""
    if has_subdirectories and parse_split_name(name) == ("test", ""):
        return SplitDirectory("test", ())
    return SplitDirectory(None, () if has_subdirectories and name == "full" else (name,))
