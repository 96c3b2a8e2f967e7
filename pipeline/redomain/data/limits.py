"""Dataset size limits. A dataset that exceeds one is rejected before its images are read."""

from redomain.errors import RedomainError

MAX_COUNTS = {"images": 2_000_000, "classes": 10_000, "domains": 1_000}
MAX_PIXEL_COUNT = 250_000_000  # per image


def check_limit(data: object, kind: str, count: int) -> None:
    """Raise a `RedomainError` that names `data` if `count` exceeds `MAX_COUNTS[kind]`."""
    if count > MAX_COUNTS[kind]:
        raise RedomainError(
            f"{data} has more than {MAX_COUNTS[kind]:,} {kind}, which is the limit. "
            "Check that it is the intended directory or manifest, or use a subset."
        )
