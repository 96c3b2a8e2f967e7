"""A dataset's leave-one-domain-out folds."""

import subprocess
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from redomain.artifacts import job_keys
from redomain.artifacts.hashing import compute_digest, hash_files_cached
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.config.settings import Settings, resolve_settings
from redomain.data import official_splits
from redomain.data.benchmarks import Benchmark, locate_data
from redomain.data.download import download
from redomain.data.listing import TEST_TARGET
from redomain.data.scan import Scan, scan_data
from redomain.errors import RedomainError, build_unknown_name_error
from redomain.planning.jobs import (
    OUTPUT_PATTERNS,
    SCRATCH_DIRECTORY,
    Job,
    build_file_name,
    get_settings_file,
)
from redomain.utils.progress import log_info

_RANDOM_FOLD_COUNT = 5


class _DiscoveredFolds(NamedTuple):
    labels_file: Path
    targets: list[str]
    note: str


class Folds:
    """One dataset of a plan, and the target domains that are held out one at a time.

    The folds are the given domains if there are at least two. Otherwise the one target is the
    given test split, and without that a labeller discovers the folds.

    Args:
        data: A benchmark name or a path, as in the setting `data`.
        settings: The plan's settings.
        fetch: If false, nothing is downloaded or discovered, and dependent jobs count as pending.
    """

    def __init__(self, data: str, settings: Settings, fetch: bool) -> None:
        self.setting, self.settings, self.fetch = data, settings, fetch
        self.path, self._named_benchmark = locate_data(data, settings.data_dir, settings.directory)
        self._data_dir = settings.resolve_path(settings.data_dir)
        path_name = self.path.stem if self.path.is_file() else self.path.resolve().name
        self.name = self._named_benchmark.name if self._named_benchmark else path_name
        self.discovery_files: list[Path] = []  # its labels files, relative like job outputs
        self._source_fingerprints: dict[tuple[str, bool], str] = {}
        self._is_summary_logged = False
        self._scans: dict[bool, Scan] = {}  # by `split.near_duplicates`

    @property
    def is_absent(self) -> bool:
        """Whether the dataset is a benchmark that has not been downloaded."""
        return bool(self._named_benchmark) and not self.path.exists()

    @cached_property
    def images(self) -> Scan | None:
        """The scanned images, or None if they are absent and `fetch` is false."""
        if self.is_absent:
            if not self.fetch:
                return None
            download(self.name, self._data_dir)
        return scan_data(self.path, self._named_benchmark, columns=self.settings.columns)

    @property
    def benchmark(self) -> Benchmark | None:
        """The benchmark that `data` names, or that the scan recognised."""
        return self._named_benchmark or (self.images.benchmark if self.images else None)

    @property
    def benchmark_name(self) -> str | None:
        """The name of `benchmark`, or None for other data."""
        return self.benchmark.name if self.benchmark else None

    @cached_property
    def given_domains(self) -> list[str]:
        """The names of the domains that the dataset defines."""
        if self._named_benchmark:  # so that an invalid target is rejected before any download
            return list(self._named_benchmark.images_per_domain)
        return list(self.images.samples_by_domain) if self.images else []

    @property
    def fingerprint(self) -> str:
        """The digest of all images, or "absent"."""
        return self.images.fingerprint if self.images else "absent"

    @property
    def metadata_fingerprint(self) -> str | None:
        """The digest of `Dataset.metadata`, or None if there is none."""
        return self.images.metadata_fingerprint if self.images else None

    @cached_property
    def has_test_split(self) -> bool:
        """Whether the data has a given test split. A benchmark has none."""
        return not self._named_benchmark and bool(self.images and "test" in self.images.splits)

    @cached_property
    def source_count(self) -> int:
        """The smallest number of given domains that a selected fold trains on."""
        if not self._has_given_folds:
            return len(self._source_domains)
        requested = [target for target in self.settings.targets if target in self.targets]
        return min(map(self.get_source_count, requested or self.targets))

    def get_source_count(self, target: str) -> int:
        """Return the number of given domains that the fold of `target` trains on."""
        return len(self._source_domains) - (target in self._source_domains)

    @property
    def targets(self) -> list[str]:
        """The target name of each fold. Beside domains, the test split is one only on request."""
        if not self._has_given_folds:
            return [TEST_TARGET] if self.has_test_split else self._discovered_folds.targets
        has_test_target = self.has_test_split and TEST_TARGET in self.settings.targets
        return list(dict.fromkeys(self.given_domains + [TEST_TARGET] * has_test_target))

    @property
    def labels_file(self) -> Path | None:
        """The relative path of the labels file that defines the folds. None if the data does."""
        is_given = self._has_given_folds or self.has_test_split
        return None if is_given else self._discovered_folds.labels_file

    @property
    def note(self) -> str | None:
        """The table note on how the folds are defined, unless they are plain given domains."""
        if self.has_test_split:
            return (
                "No model trains on the given test split, or on copies of its images. "
                f"The target {TEST_TARGET} is that split."
            )
        if len(self.given_domains) == 2:
            return (
                "With two domains, each fold has one source. Methods that compare domains use "
                "those that their labeller finds within it."
            )
        return None if self._has_given_folds else self._discovered_folds.note

    def get_source_fingerprint(self, target: str, near_duplicates: bool = True) -> str:
        """Return the digest of the fold's source images.

        It excludes a given `target`'s images, since labels and models do not depend on them.
        `near_duplicates` is the setting `split.near_duplicates` of the fold's jobs.
        """
        if (key := (target, near_duplicates)) not in self._source_fingerprints:
            relative_file = self.labels_file if self.images else None
            labels_file = relative_file and self.settings.directory / relative_file
            if not self.images or (labels_file and not labels_file.exists()):
                fingerprint = "absent"
            elif labels_file:
                labels_hashes = hash_files_cached(labels_file.parent, [labels_file.name])
                fingerprint = compute_digest(self.fingerprint, labels_hashes)
            else:
                if near_duplicates not in self._scans:
                    scan = replace(self.images, searches_near_duplicates=near_duplicates)
                    self._scans[near_duplicates] = scan
                fingerprint = self._scans[near_duplicates].compute_source_fingerprint(target)
            self._source_fingerprints[key] = fingerprint
        return self._source_fingerprints[key]

    def log_summary(self) -> None:
        """Log the classes, domains and splits, and what was not read. Only the first call logs."""
        if self.images and not self._is_summary_logged:
            self._is_summary_logged = True
            self.images.log_summary(self.path)

    def fetch_official_lists(self) -> None:
        """Download the official split lists during planning, since a job may have no network."""
        if self.fetch and self.benchmark and self.benchmark.lists:
            official_splits.load_official_lists(self.benchmark, self._data_dir, self.path)

    def build_prepare_job(self, settings: Settings) -> Job:
        """Return the job that caches the decoded images at `settings.train.image_size`."""
        image_size, modules = settings.train.image_size, job_keys.list_entry_modules("prepare")
        key = compute_digest(
            self.fingerprint,
            self.metadata_fingerprint,
            image_size,
            settings.skip_unreadable,
            settings.split.near_duplicates,
            compute_source_digest(*modules),
        )
        stem = build_file_name(self.name, f"{image_size}px", key)
        output = OUTPUT_PATTERNS["prepare"].format(name=stem)
        fingerprint = self.images.full_fingerprint if self.images else self.fingerprint
        options = (f"--out={Path(output).parent}", f"--fingerprint={fingerprint}")
        path, directory = self.path, settings.directory
        data = path.relative_to(directory) if path.is_relative_to(directory) else path
        return Job("prepare", output, (), (*options, "--", str(data)), modules, settings)

    @property
    def _has_given_folds(self) -> bool:
        return len(self._source_domains) >= 2

    @cached_property
    def _source_domains(self) -> list[str]:
        if self.has_test_split and self.images:
            return self.images.source_domains
        return self.given_domains

    @cached_property
    def _discovered_folds(self) -> _DiscoveredFolds:
        reason = "The data has only one domain" if self.given_domains else "The data has no domains"
        file, fold_count = self._get_fold_labels("style", self.settings.domains)
        if fold_count is None:
            note = f"{reason}. Folds are yet to be found; 2 are assumed."
            return _DiscoveredFolds(file, ["fold_0", "fold_1"], note)
        if fold_count > 1:
            note = (
                f"{reason}, so the labeller style discovered {fold_count}, only to define the "
                f"folds ({file}). Stage 1 is fitted afresh inside each fold."
            )
            return _DiscoveredFolds(file, [f"fold_{index}" for index in range(fold_count)], note)
        note = (
            f"{reason}, and none were discovered. fold_0 is a random fifth of the images, so its "
            "accuracy says nothing about a new domain."
        )
        file, _ = self._get_fold_labels("random", _RANDOM_FOLD_COUNT)
        return _DiscoveredFolds(file, ["fold_0"], note)

    def _get_fold_labels(self, labeller: str, domain_count: int | None) -> tuple[Path, int | None]:
        """Label the whole dataset, unless its labels file exists or `fetch` is false.

        Returns:
            The labels file, and its number of domains or None if the file does not exist.
        """
        directory = self.settings.directory
        overrides = {"preset": self.settings.preset, "domains": domain_count}
        settings = resolve_settings(self.settings.user_values, overrides, directory=directory)
        key = job_keys.compute_labels_key(self.fingerprint, 0, labeller, 0, settings, self.fetch)
        stem = build_file_name(self.name, "folds", labeller, key)
        file = Path(OUTPUT_PATTERNS["labels"].format(name=stem))
        self.discovery_files.append(file)
        if self.fetch and not (directory / file).exists():
            self._discover_folds(labeller, settings, file)
        if not (directory / file).exists():
            return file, None
        from redomain.artifacts import parquet

        return file, parquet.read_table(directory / file, "labels")[0]["domain"].nunique()

    def _discover_folds(self, labeller: str, settings: Settings, file: Path) -> None:
        """Write the labels `file` in subprocesses, because planning must not import torch."""
        self.log_summary()
        log_info(f"{self.name} has no domains to hold out. Discovering folds with {labeller}.")
        settings_file = get_settings_file(settings.values, write=True, directory=settings.directory)
        prepare_job = self.build_prepare_job(settings)
        options = (f"--labeller={labeller}", f"--scratch={SCRATCH_DIRECTORY}", f"--out={file}")
        prepared_directory = str(Path(prepare_job.output).parent)
        commands: dict[str, tuple[str, ...]] = {"labels": (*options, prepared_directory)}
        if not prepare_job.is_done:
            commands = {"prepare": prepare_job.arguments} | commands
        for step, arguments in commands.items():
            command = [sys.executable, "-m", "redomain", step, f"--config={settings_file}"]
            process = subprocess.run(
                [*command, *arguments], cwd=settings.directory, stdout=subprocess.DEVNULL
            )
            if process.returncode:
                raise RedomainError(
                    f"Cannot discover folds in {self.name}: `redomain {step}` failed (see above)."
                )


def resolve_targets(requested: Sequence[str], valid_targets: Sequence[str]) -> list[str]:
    """Match the setting `targets`, which was split at commas, to `valid_targets`.

    Consecutive items are one target if a valid name consists of them, as in `Paris, France`. The
    longest such name wins, unless each of its parts is also a valid name.

    Raises:
        RedomainError: An item belongs to no valid name.
    """
    names_by_parts = {
        tuple(dict.fromkeys(part.strip() for part in name.split(",") if part.strip())): name
        for name in valid_targets
    }
    items, targets = [unicodedata.normalize("NFC", item) for item in requested], []
    while items:
        matches = (parts for parts in names_by_parts if tuple(items[: len(parts)]) == parts)
        parts = max(matches, key=len, default=())
        if items[0] in valid_targets and set(parts) <= set(valid_targets):
            targets.append(items.pop(0))
        elif parts:
            targets.append(names_by_parts[parts])
            del items[: len(parts)]
        else:
            raise build_unknown_name_error("target", items[0], valid_targets)
    return targets
