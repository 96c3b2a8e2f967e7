"""Prevents `dvc exp run` from deleting results that Snakemake wrote.

It begins with a forced checkout, which removes files that dvc.lock does not list yet. Each such
result therefore has a backup hard link, which uses no disk space, and the experiment's first stage
restores it. Tracked results have none: DVC copies every linked `persist` output before a stage.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

import yaml

from redomain.planning.jobs import CACHE_STEPS, OUTPUT_PATTERNS, STATE_DIRECTORY

_BACKUP_DIRECTORY = STATE_DIRECTORY / "spares"


def sync_backup_links(directory: Path) -> None:
    """Update the links if `directory` is a DVC project. In an experiment, restore results."""
    if not (directory / "dvc.yaml").exists():
        return
    tracked_files = _list_tracked_files(directory)
    for step, pattern in OUTPUT_PATTERNS.items():
        if step not in CACHE_STEPS:
            with suppress(OSError):  # a file system without hard links
                backup_directory = directory / _BACKUP_DIRECTORY / step
                _sync_directory((directory / pattern).parent, backup_directory, tracked_files)


def _list_tracked_files(directory: Path) -> set[Path]:
    """Return the files of the directories in dvc.lock, as listed in DVC's default cache."""
    files, cache_directory = set(), directory / ".dvc/cache/files/md5"
    with suppress(OSError, KeyError, TypeError, yaml.YAMLError):
        for stage in yaml.safe_load((directory / "dvc.lock").read_bytes())["stages"].values():
            for output in stage.get("outs", []):
                listing_file = cache_directory / output["md5"][:2] / output["md5"][2:]
                if listing_file.suffix == ".dir" and listing_file.exists():
                    entries = json.loads(listing_file.read_bytes())
                    files |= {directory / output["path"] / entry["relpath"] for entry in entries}
    return files


def _sync_directory(
    result_directory: Path, backup_directory: Path, tracked_files: set[Path]
) -> None:
    backup_directory.mkdir(parents=True, exist_ok=True)
    for backup in list(backup_directory.iterdir()):
        result = result_directory / backup.name
        if not result.exists() and "DVC_EXP_NAME" in os.environ:
            result_directory.mkdir(exist_ok=True)
            result.hardlink_to(backup)
        if result in tracked_files or not result.exists() or not result.samefile(backup):
            backup.unlink()
    for result in result_directory.glob("[!.]*"):
        needs_backup = result not in tracked_files and result.is_file() and not result.is_symlink()
        if needs_backup and not (backup_directory / result.name).exists():
            (backup_directory / result.name).hardlink_to(result)
