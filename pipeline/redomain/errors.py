"""Errors that the user can correct. The CLI prints each as one line."""

from collections.abc import Iterable
from difflib import get_close_matches


class RedomainError(Exception):
    """Invalid input or a failed job. The message states the cause and the remedy."""


def build_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> RedomainError:
    """Return an error that lists `choices` and suggests the closest match to `name`."""
    choices = list(choices)
    matches = get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    return RedomainError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def format_truncated_list(names: Iterable[str], max_count: int = 3) -> str:
    """Join the first `max_count` names with commas, and append the number omitted."""
    names = list(names)
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
