"""Reports the duplicates, unreadable images and ignored files found while preparing a dataset."""

from pathlib import Path

import pandas as pd

from redomain.errors import format_truncated_list
from redomain.utils.csv_writer import format_records
from redomain.utils.filesystem import write_text
from redomain.utils.progress import log_info, log_warning

FINDINGS_FILE = "findings.csv"


def report_findings(
    samples: pd.DataFrame,
    skipped: dict[str, str],
    flat_paths: list[str],
    ignored_files: list[str],
    output_directory: Path,
) -> None:
    """Log a summary of the findings, and list them all in `output_directory`/findings.csv.

    Args:
        samples: The samples, with the column `original_sha256`.
        skipped: The reason for each unreadable image, by path.
        flat_paths: The images that decode to almost one colour.
        ignored_files: The paths of files that are not images.
        output_directory: The directory of the decoded cache.
    """

    def describe_copies(hash_column: str, is_conflict: bool, relation: str) -> dict[str, str]:
        # An exact copy is reported once, and not again as a near-duplicate.
        rows = samples if hash_column == "sha256" else samples.drop_duplicates("sha256")
        originals = rows.groupby(hash_column)[["path", "class_name"]].transform("first")
        is_reported = rows[hash_column].duplicated() & (
            (rows["class_name"] != originals["class_name"]) == is_conflict
        )
        pairs = zip(rows["path"][is_reported], originals["path"][is_reported], strict=True)
        return {path: f"{relation} {original}" for path, original in pairs}

    findings = {
        "unreadable, and skipped": skipped,
        "flat after decoding": dict.fromkeys(flat_paths, "almost one colour"),
        "not images, and passed over": dict.fromkeys(ignored_files, "by content"),
    }
    for kind, hash_column, relation in [
        ("byte-identical copies", "sha256", "same as"),
        ("near-duplicates", "original_sha256", "like"),
    ]:
        findings[f"{kind}, each kept with its original"] = describe_copies(
            hash_column, False, relation
        )
        findings[f"{kind} of images in another class"] = describe_copies(
            hash_column, True, relation
        )
    records = [
        {"path": path, "finding": finding, "detail": detail}
        for finding, files in findings.items()
        for path, detail in files.items()
    ]
    (output_directory / FINDINGS_FILE).unlink(missing_ok=True)
    for finding, files in findings.items():
        if files:
            examples = format_truncated_list(f"{path} ({detail})" for path, detail in files.items())
            log_warning(f"{len(files):,} of the files are {finding}: {examples}")
    if records and not output_directory.name.endswith(".partial"):  # skip scratch directories
        write_text(output_directory / FINDINGS_FILE, format_records(list(records[0]), records))
        log_info(f"{output_directory / FINDINGS_FILE} lists all findings")


def is_findings_file(file: Path) -> bool:
    """Return whether `file` starts with the CSV header that `report_findings` writes."""
    return file.read_bytes().startswith(b"path,finding,detail\n")


def log_ignored_files(paths: list[str]) -> None:
    """Log the `paths` that were ignored because they are not images, if there are any."""
    if paths:
        log_warning(
            f"Ignored files that are not images in a known format: {format_truncated_list(paths)}"
        )
