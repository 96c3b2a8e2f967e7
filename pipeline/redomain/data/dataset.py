"""Opens a DATA argument: a benchmark, a directory, a manifest, or the output of `prepare`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from redomain.artifacts import parquet
from redomain.artifacts.hashing import compute_digest
from redomain.artifacts.header_types import SamplesHeader, SplitHeader
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.config.settings import Overrides, Settings, resolve_settings
from redomain.data import benchmarks, image_cache
from redomain.data.benchmarks import Benchmark
from redomain.data.download import download
from redomain.data.listing import NO_COLUMN
from redomain.data.quality_report import report_findings
from redomain.data.scan import Sample, Scan, scan_data
from redomain.data.summary import log_summary
from redomain.errors import RedomainError, format_truncated_list
from redomain.utils.filesystem import PathLike, get_relative_path, open_scratch_directory

METADATA_FILE = "sample_metadata.parquet"


class Dataset:
    """A set of labelled images, scanned and decoded on demand.

    Args:
        data: A benchmark name, an image directory, a manifest, or a prepared directory.
        overrides: Setting overrides, in increasing order of precedence.
        min_class_count: The minimum number of classes that the scan accepts.
    """

    def __init__(
        self, data: PathLike, *overrides: Overrides | None, min_class_count: int = 2
    ) -> None:
        self._min_class_count = min_class_count
        self._overrides, self._data_setting = overrides, benchmarks.to_data_setting(data)
        # Resolving here also rejects an invalid setting before any work starts.
        self._scan_settings = resolve_settings(*overrides)
        self._data_dir = self._scan_settings.data_dir
        self.path, self._named_benchmark = benchmarks.locate_data(
            self._data_setting, self._data_dir
        )
        self.is_prepared = all(
            (self.path / name).exists()
            for name in (image_cache.SAMPLES_FILE, image_cache.PIXELS_FILE)
        )
        self.is_summary_logged = self.is_prepared  # `prepare` has logged it

    def log_summary(self) -> None:
        """Log the classes, domains and splits, and what was not read. Only the first call logs."""
        if self.is_summary_logged:
            return
        self.is_summary_logged = True
        if self.is_prepared:
            classes, domains = self.samples["class_name"].tolist(), self.samples["domain"].dropna()
            log_summary(self.path, classes, domains, self.metadata.get("split", ()))
        else:
            self.scan.log_summary(self.path)

    @cached_property
    def scan(self) -> Scan:
        """The image listing. A benchmark that is absent is downloaded first."""
        if self._named_benchmark and not self.path.exists():
            download(self._named_benchmark.name, self._data_dir)
        settings = self._scan_settings
        scan = scan_data(self.path, self._named_benchmark, self._min_class_count, settings.columns)
        return replace(scan, searches_near_duplicates=settings.split.near_duplicates)

    @cached_property
    def samples(self) -> pd.DataFrame:
        """`path`, `class_name`, `domain`, `group` and `sha256`, sorted by domain, class, name."""
        if self.is_prepared:
            return self._samples_and_header[0][list(Sample._fields)]
        return pd.DataFrame(self.scan.samples).astype("string")

    @cached_property
    def metadata(self) -> pd.DataFrame:
        """A manifest's other columns as strings, with the index of `samples`. Empty cells are "".

        Data with a given validation or test split also has `split`: train, val or test.
        """
        if not self.is_prepared:
            splits = {"split": self.scan.splits} if self.scan.splits else {}
            return pd.DataFrame(self.scan.metadata | splits, self.samples.index, dtype="string")
        if not self.metadata_fingerprint:
            return pd.DataFrame(index=self.samples.index)
        rows, header = parquet.read_table(self.path / METADATA_FILE, "metadata")
        if header["metadata_fingerprint"] != self.metadata_fingerprint:
            raise RedomainError(f"{self.path} is incomplete. Run `redomain prepare` again.")
        return rows.set_index("path").loc[self.samples["path"]].set_axis(self.samples.index)

    @property
    def metadata_fingerprint(self) -> str | None:
        """A digest of `metadata`, or None if it has no columns."""
        if self.is_prepared:
            return self._header.get("metadata_fingerprint")
        return self.scan.metadata_fingerprint

    def mark_split(self, name: str) -> np.ndarray:
        """Return whether each row of `samples` is in the given split `name`: val or test."""
        if "split" not in self.metadata:
            return np.zeros(len(self.samples), bool)
        return self.metadata["split"].eq(name).to_numpy(bool)

    @cached_property
    def samples_with_originals(self) -> pd.DataFrame:
        """`samples` plus `original_sha256`, which exact copies and near-duplicates share."""
        hashes = self.samples["sha256"]
        if not self.settings.split.near_duplicates:
            originals = hashes
        elif not self.is_prepared:
            originals = image_cache.get_original_hashes(hashes, self.scan.original_hashes)
        elif (
            originals := self._samples_and_header[0].get("original_sha256")  # optional
        ) is None or not self._header.get("near_duplicates", True):
            originals = image_cache.compute_original_hashes(self.path)
        return self.samples.assign(original_sha256=originals)

    @cached_property
    def _samples_and_header(self) -> tuple[pd.DataFrame, SamplesHeader]:
        return parquet.read_table(self.path / image_cache.SAMPLES_FILE, "samples")

    def _check_column_settings(self) -> None:
        """Reject a setting `columns.*` that contradicts what the data was prepared with."""
        for role, name in vars(self._scan_settings.columns).items():
            if not name or role == "path":
                continue
            values = (self.metadata if role == "split" else self.samples).get(role)
            actual = [""] * len(self.samples) if values is None else values.fillna("").tolist()
            if name == NO_COLUMN:
                is_consistent = not any(actual)
            else:  # a column that has been consumed by its role is not in the metadata
                column = self.metadata.get(name)
                is_consistent = column is None or column.str.normalize("NFC").tolist() == actual
            if not is_consistent:
                raise RedomainError(
                    f"{self.path} was prepared without columns.{role}={name}. "
                    "Run `redomain prepare` with that setting."
                )

    @property
    def decoder_digest(self) -> str:
        """The digest of the code that decodes, or has decoded, the images."""
        if self.is_prepared:
            return self._header["source"]
        return compute_source_digest(image_cache.__name__)

    @property
    def _header(self) -> SamplesHeader:
        return self._samples_and_header[1]

    @property
    def benchmark(self) -> Benchmark | None:
        """The benchmark of which this dataset is a complete copy, if any."""
        if self.is_prepared:
            return benchmarks.BENCHMARKS.get(self._header["benchmark"] or "")
        return self._named_benchmark or self.scan.benchmark

    @property
    def skipped(self) -> dict[str, str]:
        """The reason for each unreadable image that `prepare` skipped, by path."""
        return self._header["skipped"] if self.is_prepared else {}

    @cached_property
    def settings(self) -> Settings:
        """The resolved settings. Prepared data supplies its preset and image size as defaults."""
        inherited: Overrides = {"data": self._data_setting}
        if self.is_prepared:
            self._check_column_settings()
            header = self._header
            inherited = {"preset": header["preset"], "train.image_size": header["image_size"]}
        name = self.benchmark.name if self.benchmark else None
        return resolve_settings(inherited, *self._overrides, benchmark=name)

    @property
    def fingerprint(self) -> str:
        """A digest of every sample's path, labels and content hash."""
        return self._header["data_fingerprint"] if self.is_prepared else self.scan.fingerprint

    def list_input_files(self, *extra_files: PathLike | None) -> Iterator[PathLike | None]:
        """Yield `extra_files`, and every file that a command on this data and settings may read."""
        yield from (*extra_files, self.path)
        yield from self.settings.list_input_files()
        if self.is_prepared:
            yield from (self.path / image_cache.SAMPLES_FILE, self.path / image_cache.PIXELS_FILE)
            yield self.path / METADATA_FILE
        else:
            yield from self.scan.table_files
            yield from (self.scan.root / sample.path for sample in self.scan.samples)

    def read_split(self, file: PathLike) -> tuple[pd.DataFrame, SplitHeader]:
        """Return the rows and header of the split `file`.

        Raises:
            RedomainError: The split lists an image that is missing or differs in this dataset.
        """
        rows, header = parquet.read_table(Path(file), "split")
        columns = ["path", "class_name", "domain", "sha256"]
        joined = rows[columns].merge(self.samples, how="left", on=columns, indicator=True)
        if len(mismatched_paths := joined["path"][joined["_merge"] == "left_only"]):
            raise RedomainError(
                f"{file} was made for other data: {self.path} lacks or has changed "
                f"{format_truncated_list(mismatched_paths)}. Recreate the split from this data."
            )
        return rows, header

    def prepare(self, output_directory: Path, image_size: int | None = None) -> Dataset:
        """Decode the images into `output_directory`, unless its cache is up to date.

        Args:
            output_directory: The directory of the decoded cache.
            image_size: The training size in pixels. Defaults to `train.image_size`.

        Returns:
            The prepared dataset.
        """
        self.log_summary()
        skip_unreadable = self.settings.skip_unreadable
        header: SamplesHeader = {
            "preset": self.settings.preset,
            "image_size": image_size or self.settings.train.image_size,
            "benchmark": self.benchmark.name if self.benchmark else None,
            "data_fingerprint": self.scan.fingerprint,
            "metadata_fingerprint": self.metadata_fingerprint,
            "near_duplicates": self.scan.searches_near_duplicates,
            "source": compute_source_digest(image_cache.__name__),
        }
        with open_scratch_directory(
            output_directory / image_cache.PIXELS_FILE
        ) as scratch_directory:
            existing = Dataset(output_directory)
            is_current = existing.is_prepared and header.items() <= existing._header.items()
            if not is_current or (existing.skipped and not skip_unreadable):
                if self.metadata_fingerprint:  # first, as samples.parquet marks a complete cache
                    rows = self.metadata.assign(path=self.samples["path"])
                    parquet.write_table(output_directory / METADATA_FILE, "metadata", rows, header)
                header["data"] = get_relative_path(self.path, output_directory)
                image_cache.write_cache(
                    self.scan, output_directory, header, skip_unreadable, scratch_directory
                )
            prepared = Dataset(output_directory, *self._overrides)
            if not is_current and not self.benchmark:
                samples = prepared.samples_with_originals
                report_findings(
                    samples,
                    prepared.skipped,
                    prepared._header.get("flat", []),
                    self.scan.ignored_files,
                    output_directory,
                )
        return prepared

    def drop_unreadable(self, scratch_directory: Path) -> Dataset:
        """Return the dataset without unreadable images, if `skip_unreadable` is set.

        Only decoding detects them, so unprepared data is decoded into `scratch_directory`.
        """
        needs_decoding = self.settings.skip_unreadable and not self.is_prepared
        return self.prepare(scratch_directory) if needs_decoding else self

    def load_pixels(
        self, paths: pd.Series, image_size: int, scratch_directory: Path
    ) -> image_cache.CachedImages:
        """Return the decoded images at `paths`.

        Unprepared data is decoded into `scratch_directory` first.

        Raises:
            RedomainError: The data was prepared for another `image_size`.
        """
        if not self.is_prepared:
            return self.prepare(scratch_directory, image_size).load_pixels(
                paths, image_size, scratch_directory
            )
        if (prepared_size := self._header["image_size"]) != image_size:
            raise RedomainError(
                f"{self.path} was prepared for {prepared_size} px, not {image_size}. "
                f"Run `redomain prepare` with --set train.image_size={image_size}."
            )
        return image_cache.open_cached_images(self.path, paths)


def select_sources(split: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `split` that training and model selection may use."""
    return split[split["role"].isin(["train", "val"])]


def compute_fingerprint(rows: pd.DataFrame) -> str:
    """Return a digest of the values in `rows`, with missing values as None."""
    return compute_digest(rows.astype(object).where(rows.notna(), None).to_numpy().tolist())
