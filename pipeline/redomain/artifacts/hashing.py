"""Machine-independent digests of values and files."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from redomain.utils.filesystem import get_cache_directory, write_text
from redomain.utils.progress import Progress


def compute_digest(*values: Any) -> str:
    """Return the first 12 hex digits of the SHA-256 of JSON-serialisable values or dataclasses."""
    text = json.dumps(values, sort_keys=True, default=asdict)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def hash_file(path: str | Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_file_if_readable(path: str) -> str:
    try:
        return hash_file(path)
    except OSError:
        return ""


def hash_files_cached(root: Path, paths: Sequence[str]) -> list[str]:
    """Return the SHA-256 of each of `paths`, relative to `root`, or "" for an unreadable file.

    Hashes are cached on disk. A file with unchanged size, mtime and ctime is not read again.
    """
    directory = str(root.resolve())
    cache_file = get_cache_directory() / "sha256" / f"{compute_digest(directory, paths[0])}.json"
    cache_entries: dict[str, list[str]] = {}  # path -> [stat signature, SHA-256]
    with suppress(OSError, ValueError):
        cache_entries = json.loads(cache_file.read_bytes())

    # A file changed after this cutoff could change again within the same timestamp tick.
    cutoff_ns = time.time_ns() - 10**9
    signatures = {}
    for path in paths:
        try:
            stat = os.stat(f"{directory}/{path}")  # noqa: PTH116 (pathlib would triple the time)
        except OSError:
            signatures[path] = ""
            continue
        signature = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        signatures[path] = signature if stat.st_ctime_ns < cutoff_ns else ""
    stale_paths = [
        path
        for path, signature in signatures.items()
        if not signature or cache_entries.get(path, [""])[0] != signature
    ]
    if stale_paths:
        progress = Progress(f"Reading {root}", len(stale_paths), "files")
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(stale_paths), 1024):
                progress.update(start)
                block = stale_paths[start : start + 1024]
                hashes = pool.map(_hash_file_if_readable, [f"{directory}/{path}" for path in block])
                cache_entries |= {
                    path: [sha256 and signatures[path], sha256]
                    for path, sha256 in zip(block, hashes, strict=True)
                }
        with suppress(OSError):  # with a read-only cache, files are only hashed again
            write_text(cache_file, json.dumps({path: cache_entries[path] for path in paths}))
    return [cache_entries[path][1] for path in paths]
