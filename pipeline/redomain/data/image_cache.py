"""The decoded image cache: one uint8 array on disk, indexed by `samples.parquet`.

Folds share a cache but not an intensity range. So the `pixels` and `values` of each high-bit-depth
`DecodedImage` follow the array in the same file, and the range is applied when reading. That
image's row in the array has the range of the whole dataset, and is only for viewing.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from io import FileIO
from itertools import chain
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from PIL import Image, ImageFile

from redomain.artifacts import parquet
from redomain.artifacts.header_types import SamplesHeader
from redomain.data.decode import UnreadableError, decode_file, raise_if_unreadable
from redomain.data.intensity import IntensityStatistics, choose_ranges, is_flat
from redomain.data.preprocessing import DecodedImage, Preprocessing, Size
from redomain.data.scan import Scan
from redomain.errors import RedomainError, format_truncated_list
from redomain.utils.filesystem import write_atomically
from redomain.utils.progress import Progress

SAMPLES_FILE, PIXELS_FILE = "samples.parquet", "pixels.npy"
_IMAGES_PER_TASK = 64
_STATISTICS_COLUMNS = [f"intensity_{name}" for name in IntensityStatistics._fields]


@dataclass(frozen=True)
class CachedImages:
    """A subset of a cache's images. It gives no access to the other images."""

    file: Path
    offsets: np.ndarray  # [image], byte offsets in `file`
    sizes: np.ndarray  # [image, (width, height)] of the originals
    side: int
    hashes: np.ndarray  # [image], the SHA-256 of the files
    is_native: np.ndarray  # [image], as in `DecodedImage`
    statistics: np.ndarray  # [image], `IntensityStatistics` or None
    native_size: int | None  # None if the cache has only the array, with every image resampled
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.offsets)

    @cached_property
    def is_padded(self) -> np.ndarray:
        """[image]: whether `read` pads the image, as in `Preprocessing.render_pixels`."""
        return self.is_native & bool(self.preprocessing.native_size)

    @cached_property
    def content_keys(self) -> np.ndarray:
        """[image]: strings that identify exactly the pixels that `read` returns at this `side`."""
        images = zip(self.hashes, self.is_native, self.statistics, strict=True)
        return np.array([self.preprocessing.get_content_key(*image) for image in images], object)

    def select(self, indices: np.ndarray) -> CachedImages:
        """Return the subset at `indices`, an integer array or a boolean mask."""
        per_image_fields = ("offsets", "sizes", "hashes", "is_native", "statistics")
        return replace(self, **{name: getattr(self, name)[indices] for name in per_image_fields})

    def fit_preprocessing(self, is_train: np.ndarray) -> CachedImages:
        """Return all images, with a preprocessing chosen from those in the mask `is_train`."""
        if self.native_size is None:
            return self
        ranges = choose_ranges(list(filter(None, self.statistics[is_train])))
        return self.with_preprocessing(Preprocessing(ranges, self.native_size))

    def with_preprocessing(self, preprocessing: Preprocessing) -> CachedImages:
        """Return these images with a model's `preprocessing`.

        Raises:
            RedomainError: The cache lacks the data that `preprocessing` needs.
        """
        if self.native_size is None and (
            preprocessing.intensity_ranges or (self.sizes == preprocessing.native_size).all(1).any()
        ):
            raise RedomainError(
                f"{self.file.parent} was prepared by an earlier redomain, and lacks the original "
                "pixel values that this model needs. Run `redomain prepare` again."
            )
        return replace(self, preprocessing=preprocessing)

    def read(self, indices: np.ndarray) -> np.ndarray:
        """Return the images at `indices` as uint8 [image, y, x, channel].

        A memory map is not used, because its pages would count against the job's memory limit.
        """
        images = np.empty((len(indices), self.side, self.side, 3), np.uint8)
        with self.file.open("rb", buffering=0) as file:
            for pixels, index in zip(images, np.asarray(indices).tolist(), strict=True):
                file.seek(self.offsets[index])
                self._fill_array(pixels, file)
                statistics, is_native, values = self.statistics[index], self.is_native[index], None
                if statistics:
                    values = np.empty((self.side, self.side, statistics.channel_count), np.float32)
                    self._fill_array(values, file)
                if statistics or is_native:
                    image = DecodedImage(pixels, self.sizes[index], is_native, statistics, values)
                    pixels[:] = self.preprocessing.render_pixels(image)
        return images

    def count_flat_images(self) -> int:
        """Count the high-bit-depth images that are flat at the current intensity range."""
        indices = np.flatnonzero(pd.notna(self.statistics))
        return sum(is_flat(self.read(index)[0]) for index in indices[:, None])

    def _fill_array(self, array: np.ndarray, file: FileIO) -> None:
        if (byte_count := file.readinto(array.data)) != array.nbytes:
            raise RedomainError(
                f"Truncated cache {self.file}: expected {array.nbytes} bytes at offset "
                f"{file.tell() - byte_count}, read {byte_count}. Delete {self.file.parent}."
            )


def get_cached_side(image_size: int) -> int:
    """Return the cached side length: 8/7 of `image_size`, so small crops are barely upscaled."""
    return -(-image_size * 8 // 7)


def write_cache(
    scan: Scan,
    output_directory: Path,
    header: SamplesHeader,
    skip_unreadable: bool,
    scratch_directory: Path,
) -> None:
    """Decode the images of `scan`, and write the pixels and samples files to `output_directory`.

    Raises:
        RedomainError: An image is unreadable and `skip_unreadable` is false, or all are unreadable.
    """
    samples = pd.DataFrame(scan.samples).astype("string")
    with write_atomically(scratch_directory / PIXELS_FILE) as file:
        entries, unreadable = _decode_images(scan, file, header["image_size"])
        if not skip_unreadable or len(unreadable) == len(samples):
            raise_if_unreadable(scan.root, unreadable)
        samples = samples.join(entries, how="inner")
        samples["row"] = samples.index
        _render_high_bit_depth_rows(file, samples, header["image_size"])
    # samples.parquet marks a complete cache, so remove a stale one before replacing the pixels.
    (output_directory / SAMPLES_FILE).unlink(missing_ok=True)
    (scratch_directory / PIXELS_FILE).replace(output_directory / PIXELS_FILE)
    samples["original_sha256"] = get_original_hashes(samples["sha256"], scan.original_hashes)
    flat_paths = samples["path"][samples.pop("is_flat")].tolist()
    header = {**header, "skipped": unreadable, "flat": flat_paths}
    parquet.write_table(output_directory / SAMPLES_FILE, "samples", samples, header)


def _decode_images(scan: Scan, file: Path, image_size: int) -> tuple[pd.DataFrame, dict[str, str]]:
    """Write `file`. Return the readable images' columns by row, and the others' reasons by path."""
    paths, side = [sample.path for sample in scan.samples], get_cached_side(image_size)
    pixel_array = np.lib.format.open_memmap(file, "w+", np.uint8, (len(paths), side, side, 3))
    tasks = (
        joblib.delayed(_decode_block)(
            file.absolute(),
            pixel_array.offset + start * side * side * 3,
            scan.root.absolute(),
            paths[start : start + _IMAGES_PER_TASK],
            image_size,
            allow_truncated=scan.benchmark is not None,  # as DomainBed reads VLCS
        )
        for start in range(0, len(paths), _IMAGES_PER_TASK)
    )
    # Processes, as opening an image is largely Python code. Few images do not amortise start-up.
    worker_count = min(joblib.cpu_count(), 1 + len(paths) // 1000)
    progress = Progress("Decoding", len(paths), "images")
    records, unreadable = {}, {}
    with file.open("ab") as stream:
        blocks = joblib.Parallel(worker_count, return_as="generator")(tasks)
        for row, result in enumerate(chain.from_iterable(blocks)):
            progress.update(row + 1)
            if isinstance(result, str):
                unreadable[paths[row]] = result
                continue
            records[row], intensity_bytes = result
            if intensity_bytes:
                records[row]["intensity_offset"] = stream.tell()
                stream.write(intensity_bytes)
    return pd.DataFrame(list(records.values()), list(records)), unreadable


def _decode_block(
    cache_file: Path,
    offset: int,
    root: Path,
    paths: list[str],
    image_size: int,
    allow_truncated: bool,
) -> list[tuple[dict[str, Any], bytes] | str]:
    """Decode `paths`, relative to `root`, into consecutive rows of `cache_file` from byte `offset`.

    Returns:
        For each image, its columns and the bytes that follow the array, or why it is unreadable.
    """
    results: list[tuple[dict[str, Any], bytes] | str] = []
    previous_setting = ImageFile.LOAD_TRUNCATED_IMAGES
    ImageFile.LOAD_TRUNCATED_IMAGES = allow_truncated
    try:
        # Avoid a memory map: on a full disk it crashes the process instead of raising OSError.
        with cache_file.open("rb+") as file:
            for index, path in enumerate(paths):
                try:
                    image = decode_file(root / path, get_cached_side(image_size), image_size)
                except UnreadableError as error:
                    results.append(str(error))
                else:
                    file.seek(offset + index * image.pixels.nbytes)
                    file.write(image.pixels.tobytes())
                    results.append(_describe_image(image))
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = previous_setting
    return results


def _describe_image(image: DecodedImage) -> tuple[dict[str, Any], bytes]:
    width, height = np.array(image.size, np.int32)
    columns = {"width": width, "height": height, "is_native": image.is_native}
    columns["is_flat"] = is_flat(image.pixels)
    if image.statistics is None or image.values is None:
        return columns, b""
    columns |= zip(_STATISTICS_COLUMNS, image.statistics, strict=True)
    return columns, image.pixels.tobytes() + image.values.tobytes()


def _render_high_bit_depth_rows(file: Path, samples: pd.DataFrame, image_size: int) -> None:
    """Rewrite those images' rows of the array, and their `is_flat`, at the range of all images."""
    images, pixel_array = _open_images(file, samples, image_size), np.load(file, mmap_mode="r")
    with file.open("rb+") as stream:
        for index in np.flatnonzero(pd.notna(images.statistics)):
            pixels, row = images.read(np.array([index]))[0], samples.index[index]
            samples.at[row, "is_flat"] = is_flat(pixels)
            stream.seek(pixel_array.offset + row * pixels.nbytes)
            stream.write(pixels.tobytes())


def get_original_hashes(hashes: pd.Series, originals: dict[str, str]) -> pd.Series:
    """Map each hash to its original's, which exact copies and near-duplicates share."""
    return hashes.map(lambda sha256: originals.get(sha256, sha256)).astype("string")


def compute_original_hashes(directory: Path) -> pd.Series:
    """Compute `original_sha256` from the cached pixels, for a samples.parquet that lacks it."""
    from redomain.data.near_duplicates import find_near_duplicates  # SciPy is slow to import

    samples, _ = parquet.read_table(directory / SAMPLES_FILE, "samples")
    pixels, hashes = open_cached_images(directory.absolute(), samples["path"]), samples["sha256"]
    readers = [
        partial(_read_resized_image, pixels.select(np.array([index])))
        for index in range(len(pixels))
    ]
    clusters = find_near_duplicates(readers, samples["class_name"].tolist())
    originals = {hashes[index]: hashes[cluster[0]] for cluster in clusters for index in cluster}
    return get_original_hashes(hashes, originals)


def _read_resized_image(pixels: CachedImages, side: int) -> tuple[np.ndarray, Size]:
    image = Image.fromarray(pixels.read(np.array([0]))[0])
    return np.asarray(image.resize((side, side))), (pixels.side, pixels.side)


def open_cached_images(directory: Path, paths: pd.Series) -> CachedImages:
    """Return the images at `paths`, in that order, from the cache in `directory`.

    They are not padded, and their intensity range is that of all of them. For a model's input, call
    `fit_preprocessing` or `with_preprocessing` on the result.

    Raises:
        RedomainError: A path is not in the cache.
    """
    samples, header = parquet.read_table(directory / SAMPLES_FILE, "samples")
    row_indices = pd.Index(samples["path"]).get_indexer(paths)
    if (row_indices < 0).any():
        raise RedomainError(
            f"{format_truncated_list(paths[row_indices < 0])} cannot be read. "
            "Recreate the split with --skip-unreadable."
        )
    return _open_images(directory / PIXELS_FILE, samples.iloc[row_indices], header["image_size"])


def _open_images(file: Path, samples: pd.DataFrame, image_size: int) -> CachedImages:
    pixel_array = np.load(file, mmap_mode="r")
    offsets = pixel_array.offset + samples["row"].to_numpy() * pixel_array.strides[0]
    statistics = np.full(len(samples), None)
    if "intensity_offset" in samples:
        indices = np.flatnonzero(samples["intensity_offset"].notna())
        rows = samples.iloc[indices].astype({"intensity_channel_count": int})
        offsets[indices] = rows["intensity_offset"]
        for index, *fields in rows[_STATISTICS_COLUMNS].set_axis(indices).itertuples():
            statistics[index] = IntensityStatistics(*fields)
    has_originals = "is_native" in samples  # the column is optional
    ranges = choose_ranges(list(filter(None, statistics)))
    return CachedImages(
        file,
        offsets,
        samples[["width", "height"]].to_numpy(),
        pixel_array.shape[1],
        samples["sha256"].to_numpy(object),
        samples["is_native"].to_numpy(bool) if has_originals else np.zeros(len(samples), bool),
        statistics,
        image_size if has_originals else None,
        Preprocessing(ranges if has_originals else None),
    )
