"""Logs a summary of a dataset's classes, domains and splits."""

from collections import Counter
from collections.abc import Iterable, Sequence

from redomain.errors import format_truncated_list
from redomain.utils.progress import log_info, log_warning

_MAX_NAME_COUNT = 30


def log_summary(
    data: object,
    classes: Sequence[str],
    domains: Iterable[str],
    splits: Iterable[str],
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> None:
    """Log the sizes of the classes, domains and splits, each given as one name per image."""
    lines = [f"{data}: {len(classes):,} images"]
    for title, names in {"classes": classes, "domains": domains, "splits": splits}.items():
        counts = sorted(Counter(names).items())
        sizes = format_truncated_list((f"{name} ({n:,})" for name, n in counts), _MAX_NAME_COUNT)
        lines.append(f"{title} ({len(counts):,}): {sizes}" if counts else f"{title}: none given")
    log_info("\n  ".join([*lines, *notes]))
    for warning in warnings:
        log_warning(warning)
