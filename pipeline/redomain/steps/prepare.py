"""Writes the sample list and the decoded image cache that later steps read."""

from pathlib import Path

from redomain.artifacts import parquet
from redomain.artifacts.overwrite import (
    Provenance,
    build_foreign_file_error,
    check_output_path,
    check_replaceable,
)
from redomain.config.settings import Overrides
from redomain.data.dataset import METADATA_FILE, Dataset
from redomain.data.image_cache import PIXELS_FILE, SAMPLES_FILE
from redomain.data.quality_report import FINDINGS_FILE, is_findings_file
from redomain.errors import RedomainError
from redomain.utils.filesystem import PathLike, get_lock_file, get_relative_path


def prepare(
    data: PathLike,
    out: PathLike,
    settings: Overrides | None = None,
    fingerprint: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write `out`/samples.parquet and the decoded cache. Later steps take `out` as their data.

    Args:
        fingerprint: The `Scan.full_fingerprint` that the workflow planned with.

    Returns:
        `out`.

    Raises:
        RedomainError: `data` is invalid, is already prepared or does not match `fingerprint`, an
            image is unreadable and `skip_unreadable` is false, or `out` may not be replaced.
    """
    dataset = Dataset(data, settings)
    if dataset.is_prepared:
        raise RedomainError(f"{data} is already prepared. Give the images themselves.")
    if Path(out).resolve() == dataset.path.resolve():
        raise RedomainError(f"--out {out} is the data itself. Give the cache its own directory.")
    if fingerprint not in (None, dataset.scan.full_fingerprint):
        raise RedomainError(f"The images in {data} changed during the workflow. Run it again.")
    _check_outputs(dataset, Path(out), overwrite)
    dataset.is_summary_logged = fingerprint is not None  # by the workflow
    dataset.prepare(Path(out))
    return Path(out)


def _check_outputs(dataset: Dataset, directory: Path, overwrite: bool) -> None:
    if directory.is_file():
        raise RedomainError(f"--out {directory} is a file. Give a directory for the cache.")
    samples, pixels, findings = (
        directory / name for name in (SAMPLES_FILE, PIXELS_FILE, FINDINGS_FILE)
    )
    metadata = directory / METADATA_FILE
    for file in (samples, pixels, findings, metadata):
        check_output_path(file, dataset.list_input_files())

    def read_provenance(file: Path) -> Provenance:
        # A cache may be replaced if its data has the same path or the same fingerprint.
        header = parquet.read_header(file, "samples")
        return provenance if header["data_fingerprint"] == dataset.fingerprint else header

    provenance = {"data": get_relative_path(dataset.path, directory)}
    check_replaceable(samples, provenance, overwrite, read_provenance)
    is_resumed = get_lock_file(pixels).parent.exists()
    foreign = [pixels] if pixels.exists() and not samples.exists() and not is_resumed else []
    foreign += [findings] if findings.exists() and not is_findings_file(findings) else []
    foreign += [metadata] if metadata.exists() and not parquet.has_header(metadata) else []
    if foreign and not overwrite:
        raise build_foreign_file_error(foreign)
