"""Draws a manifest in which each class follows one domain, from any data that has domains."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from redomain.artifacts.hashing import compute_digest
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.config.settings import ShortcutList
from redomain.data.scan import Sample, Scan
from redomain.errors import RedomainError
from redomain.utils.csv_writer import format_records
from redomain.utils.filesystem import get_relative_path, open_scratch_directory, write_text

DIRECTORY = Path("data/shortcuts")
_MAX_TEST_IMAGES = 100  # per (class, domain) group
_TEST_FRACTION = 1 / 4  # of a group
_MAX_MAJORITY_IMAGES = 1000  # per class


class ListRow(NamedTuple):
    """One image of a list. `attribute` is its hidden domain."""

    path: str
    class_name: str
    split: str
    attribute: str
    is_minority: bool
    group: str = ""


def draw_rows(samples: Iterable[Sample], settings: ShortcutList) -> Iterator[ListRow]:
    """Give each class a dominant domain, and yield training images that mostly come from it.

    The test split has images of every (class, domain) group. The draw depends only on
    `settings.seed` and the samples' contents, so it is the same in every Python version.
    """
    groups: dict[str, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in sorted(samples, key=lambda sample: _compute_rank(sample, settings.seed)):
        groups[sample.class_name][sample.domain or ""].append(sample)
    class_counts: Counter[str] = Counter()  # that each domain dominates
    odds = settings.minority_share / (1 - settings.minority_share)
    for class_name in sorted(groups, key=lambda name: compute_digest(settings.seed, name)):
        by_domain = groups[class_name]
        dominant = min(
            sorted(by_domain), key=lambda name: (class_counts[name], -len(by_domain[name]))
        )
        class_counts[dominant] += 1
        pools = {domain: _split_off_test(members) for domain, members in by_domain.items()}
        majority_count = min(_MAX_MAJORITY_IMAGES, len(pools[dominant][1]))
        minority_count = max(1, round(majority_count * odds / max(1, len(by_domain) - 1)))
        for domain, (test, others) in sorted(pools.items()):
            train = others[: majority_count if domain == dominant else minority_count]
            for split, members in {"test": test, "train": train}.items():
                for sample in members:
                    yield ListRow(
                        sample.path,
                        class_name,
                        split,
                        domain,
                        domain != dominant,
                        sample.group or "",
                    )


def _compute_rank(sample: Sample, seed: int) -> tuple[str, str]:
    """Return a random sort key, which keeps the images of one `group` together."""
    return compute_digest(seed, sample.group or sample.sha256), compute_digest(seed, sample.sha256)


def _split_off_test(members: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the first images as the test split, and the rest that share no `group` with them."""
    count = min(_MAX_TEST_IMAGES, int(len(members) * _TEST_FRACTION))
    test_groups = {sample.group for sample in members[:count] if sample.group}
    return members[:count], [item for item in members[count:] if item.group not in test_groups]


def get_list_file(name: str, scan: Scan, settings: ShortcutList, directory: Path = Path()) -> Path:
    """Return the manifest drawn from `scan`, relative to `directory`. Write it if it is missing.

    The demo's digits are rendered again instead, since its groups are too small to draw from.

    Raises:
        RedomainError: The data has fewer than two domains.
    """
    if len(scan.samples_by_domain) < 2:
        raise RedomainError(
            f"A shortcut is drawn from data with two or more domains, but {name} has "
            f"{len(scan.samples_by_domain)}. Or give a manifest with a test split and the column "
            "`attribute`."
        )
    if not 0 < settings.minority_share < 0.5:
        raise RedomainError(
            f"Setting shortcut_list.minority_share is {settings.minority_share:g}, but must lie "
            "strictly between 0 and 0.5."
        )
    key = compute_digest(scan.fingerprint, settings, compute_source_digest(__name__))
    relative_file = DIRECTORY / key / f"{name}_shortcut.csv"
    file = directory / relative_file
    image_directory = file.parent / "images"
    # A manifest's images may lie outside its directory.
    depth = max(sample.path.split("/").count("..") for sample in scan.samples)
    root = scan.root.resolve()
    common_root = [root, *root.parents][depth]
    is_demo = scan.benchmark is not None and scan.benchmark.name == "demo"
    if file.exists() and (is_demo or image_directory.resolve() == common_root):
        return relative_file
    with open_scratch_directory(file):
        if is_demo:
            from redomain.data.demo import generate_shortcut_data

            images = generate_shortcut_data(image_directory, settings.seed, settings.minority_share)
            rows = [ListRow(*fields) for fields in images]
        else:
            # Through a link, the paths and so the job keys do not depend on where the data is.
            image_directory.unlink(missing_ok=True)
            image_directory.symlink_to(get_relative_path(common_root, file.parent))
            rows = [
                row._replace(path=os.path.relpath(root / row.path, common_root))
                for row in draw_rows(scan.samples, settings)
            ]
        rows = [row._replace(path=f"images/{row.path}") for row in rows]
        write_text(file, format_records(ListRow._fields, map(ListRow._asdict, rows)))
    return relative_file
