"""Lists the images of a directory or manifest, with the content hash of each."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise, repeat
from pathlib import Path
from typing import NamedTuple

from redomain.artifacts.hashing import compute_digest, hash_files_cached
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.config.settings import Columns
from redomain.data.benchmarks import Benchmark
from redomain.data.layouts import detect_benchmark, list_images
from redomain.data.limits import check_limit
from redomain.data.listing import TEST_TARGET, ListedImage
from redomain.data.summary import log_summary
from redomain.errors import RedomainError, build_unknown_name_error, format_truncated_list
from redomain.utils.filesystem import load_or_compute

_TEST_PARTITION = ("split", TEST_TARGET)  # unlike any domain name


class Sample(NamedTuple):
    """An image's relative path, labels and content hash."""

    path: str
    class_name: str
    domain: str | None
    group: str | None
    sha256: str  # empty if the file cannot be opened


@dataclass(frozen=True)
class Scan:
    """The samples of a dataset, with paths relative to `root`."""

    root: Path
    samples: list[Sample]
    benchmark: Benchmark | None  # set if the samples are a complete copy of it
    ignored_files: list[str]
    splits: list[str] = field(default_factory=list)  # per sample, or empty if none is given
    metadata: dict[str, list[str]] = field(default_factory=dict)  # a value per sample, by column
    table_files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    searches_near_duplicates: bool = True

    @cached_property
    def samples_by_domain(self) -> dict[str, list[Sample]]:
        """The samples of each domain. Samples without a domain are omitted."""
        samples_by_domain = defaultdict(list)
        for sample in self.samples:
            if sample.domain is not None:
                samples_by_domain[sample.domain].append(sample)
        return dict(samples_by_domain)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all samples and their given splits."""
        return compute_digest(self.samples, *filter(None, [self.splits]))

    @cached_property
    def metadata_fingerprint(self) -> str | None:
        """A digest of the given splits and the metadata columns, or None if there are neither."""
        return compute_digest(self.splits, self.metadata) if self.splits or self.metadata else None

    @property
    def full_fingerprint(self) -> str:
        """Identifies all that `prepare` stores: `fingerprint` and `metadata_fingerprint`."""
        return self.fingerprint + (self.metadata_fingerprint or "")

    @cached_property
    def source_domains(self) -> list[str]:
        """The domains that have images outside the given test split."""
        pairs = zip(self.samples, self.splits or repeat("train"), strict=False)
        return sorted({row.domain for row, split in pairs if row.domain and split != "test"})

    @cached_property
    def original_hashes(self) -> dict[str, str]:
        """Maps a near-duplicate's SHA-256 to that of its cluster's first image. Cached on disk."""
        if not self.searches_near_duplicates:
            return {}
        key = compute_digest(self.samples, compute_source_digest("redomain.data.near_duplicates"))
        return load_or_compute(f"near_duplicates/{key}.json", self._find_originals)

    def _find_originals(self) -> dict[str, str]:
        from redomain.data.decode import decode_image  # planning imports NumPy only on a cache miss
        from redomain.data.near_duplicates import find_near_duplicates

        root = self.root.absolute()
        samples = list({sample.sha256: sample for sample in self.samples}.values())
        readers = [partial(decode_image, root / sample.path) for sample in samples]
        clusters = find_near_duplicates(readers, [sample.class_name for sample in samples])
        return {
            samples[index].sha256: samples[cluster[0]].sha256
            for cluster in clusters
            for index in cluster[1:]
        }

    def log_summary(self, data: object) -> None:
        """Log what was read from `data`, and what was not."""
        classes = [sample.class_name for sample in self.samples]
        domains = (sample.domain for sample in self.samples if sample.domain)
        log_summary(data, classes, domains, self.splits, self.notes, self.warnings)

    def compute_source_fingerprint(self, target: str) -> str:
        """Return a digest of exactly the data that a model trained without `target` depends on."""
        digests = self._partition_digests
        held_out = [key for key in (target, _TEST_PARTITION) if key in digests]
        return compute_digest(
            [digest for key, (digest, _) in digests.items() if key not in held_out],
            # The held-out images' shared links determine which source images the split excludes.
            [digests[key][1] for key in held_out],
            [domain for domain in self.samples_by_domain if domain in digests or domain == target],
            self.benchmark is None,
        )

    @cached_property
    def _partition_digests(self) -> dict[object, tuple[str, str]]:
        """For each domain and the test split: digests of its samples, and of its shared links."""
        rows: dict[object, list[tuple[Sample, str]]] = defaultdict(list)
        for sample, split in zip(self.samples, self.splits or repeat("train"), strict=False):
            rows[_TEST_PARTITION if split == "test" else sample.domain].append((sample, split))
        links = {
            key: [link for sample, _ in partition for link in self._get_links(sample)]
            for key, partition in rows.items()
        }
        partition_counts = Counter(link for key in links for link in set(links[key]))
        return {
            key: (
                compute_digest(rows[key], links[key]),
                compute_digest(sorted({link for link in links[key] if partition_counts[link] > 1})),
            )
            for key in rows
        }

    def _get_links(self, sample: Sample) -> list[str]:
        """Return the keys that link `sample` to others: its original's hash and its group."""
        original = self.original_hashes.get(sample.sha256, sample.sha256)
        return [original, *([f"group {sample.group}"] if sample.group else [])]


def scan_data(
    data: Path,
    benchmark: Benchmark | None = None,
    min_class_count: int = 2,
    columns: Columns | None = None,
) -> Scan:
    """List, validate and hash the images of the directory or manifest `data`.

    Args:
        data: An image directory or a manifest.
        benchmark: If given, `data` must be a complete copy of it. Otherwise a benchmark is
            detected from the domain names and counts.
        min_class_count: The minimum number of classes.
        columns: The settings `columns.*`.

    Raises:
        RedomainError: The copy is incomplete, there are too few classes, a size limit is exceeded,
            or a class or domain has two spellings.
    """
    listing = list_images(data, Columns() if benchmark else columns or Columns())
    images = list(map(_normalise_names, listing.images))
    classes = {row.class_name for row in images}
    image_counts = Counter(row.domain for row in images)
    if benchmark and (
        validation_error := benchmark.get_validation_error(image_counts, len(classes))
    ):
        raise RedomainError(
            f"{data} is not a complete copy of {benchmark.name}: {validation_error}. "
            "Move it to trigger a new download, or pass its path to use it unchanged."
        )
    if len(classes) < min_class_count:
        raise RedomainError(
            f"{data} has only the class {format_truncated_list(classes)}. "
            "A classifier needs at least two."
        )
    domains = {domain for domain in image_counts if domain}
    check_limit(data, "classes", len(classes))
    check_limit(data, "domains", len(domains))
    check_spelling(data, "domains", domains)
    classes_by_partition = defaultdict(set)
    for row in images:
        classes_by_partition[row.domain, row.split].add(row.class_name)
    if pairs := check_spelling(data, "classes", *classes_by_partition.values()):
        examples = format_truncated_list(f"{first} and {second}" for first, second in pairs)
        listing.warnings.append(f"These classes differ only in case, and stay separate: {examples}")

    has_given_test_split = data.is_file() and any(row.split == "test" for row in images)
    if benchmark := None if has_given_test_split else detect_benchmark(images):
        canonical_names = {name: benchmark.normalise_domain_name(name) for name in image_counts}
        # A benchmark's protocol defines its splits.
        images = [row._replace(domain=canonical_names[row.domain], split=None) for row in images]
    # Within a domain this is the order of torchvision's ImageFolder, on which DomainBed splits.
    images.sort(key=lambda row: (row.domain or "", row.class_name, row.path.rpartition("/")[::-1]))
    hashes = hash_files_cached(listing.root, [row.path for row in images])
    has_splits = any(row.split in ("val", "test") for row in images)
    return Scan(
        listing.root,
        [Sample(*row[:4], sha256) for row, sha256 in zip(images, hashes, strict=True)],
        benchmark,
        listing.ignored_files,
        [row.split or "train" for row in images] if has_splits else [],
        {
            name: [row.metadata[index] for row in images]
            for index, name in enumerate(listing.metadata_columns)
        },
        listing.table_files,
        listing.notes,
        listing.warnings,
    )


def _normalise_names(row: ListedImage) -> ListedImage:
    """Compose accented letters, which macOS stores decomposed."""
    path, *names = row[:4]
    if all(name is None or name.isascii() for name in names):
        return row
    class_name, domain, group = (name and unicodedata.normalize("NFC", name) for name in names)
    return ListedImage(path, str(class_name), domain, group, *row[4:])


def check_spelling(data: object, kind: str, *name_sets: set[str]) -> list[tuple[str, str]]:
    """Reject names that differ only in case, Unicode form, surrounding spaces or trailing dots.

    Two spellings would split a class, or leak part of the target domain into the sources. Classes
    such as `A` and `a` are accepted if one of `name_sets`, such as one domain's, has both.

    Returns:
        The accepted pairs of names that differ only in case.
    """
    spellings: dict[str, list[str]] = defaultdict(list)
    for name in sorted(set().union(*name_sets)):
        spellings[unicodedata.normalize("NFKC", name).strip().rstrip(" .").casefold()].append(name)
    pairs = [pair for names in spellings.values() for pair in pairwise(names)]
    for first, second in pairs:
        is_deliberate = first.casefold() == second.casefold() and any(
            {first, second} <= names for names in name_sets
        )
        if kind != "classes" or not is_deliberate:
            raise RedomainError(
                f"{data} has the {kind} {first!r} and {second!r}. Use one spelling."
            )
    return pairs


def check_targets(
    data: object, targets: Iterable[str], domains: Collection[str], has_test_split: bool = False
) -> None:
    """Raise a `RedomainError` unless there are two or more `domains`, including all `targets`."""
    if len(domains) < 2:
        if has_test_split:
            raise RedomainError(f"{data} has no domain to leave out. Use the target {TEST_TARGET}.")
        raise RedomainError(
            f"Leaving a domain out needs two or more, but {data} has {len(domains)}. "
            "Arrange the images as domain/class/image, or give the manifest a domain column."
        )
    for target in targets:
        if target not in list(domains):
            raise build_unknown_name_error("target", target, domains)
