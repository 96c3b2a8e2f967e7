"""The official validation splits published by a benchmark's authors."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from redomain.artifacts.hashing import compute_digest
from redomain.data.benchmarks import Benchmark
from redomain.errors import RedomainError
from redomain.utils.filesystem import PathLike, write_text

_VALIDATION_DIRECTORY_NAMES = {"val", "valid", "validation", "crossval"}
_LIST_FILE_TEMPLATE = "{domain}_crossval_kfold.txt"


def mark_validation_directories(paths: Iterable[str]) -> list[bool]:
    """Return whether each path is in a validation directory, as in Dassl's domain/val/class."""
    return [
        not _VALIDATION_DIRECTORY_NAMES.isdisjoint(path.lower().split("/")[-4:-2]) for path in paths
    ]


def mark_listed_paths(paths: Iterable[str], listed_paths: Sequence[str]) -> list[bool]:
    """Return whether each path's domain/class/image suffix is in `listed_paths`."""
    listed_set = set(listed_paths)
    return ["/".join(path.split("/")[-3:]) in listed_set for path in paths]


def load_official_lists(
    benchmark: Benchmark, data_dir: PathLike, dataset_directory: Path
) -> list[str]:
    """Return the sorted paths in the benchmark's official validation lists.

    The lists come from the first source that matches `benchmark.lists_digest`: the cache in
    `data_dir`, `splits` in or beside `dataset_directory`, or the network. They are then cached.

    Raises:
        RedomainError: No source has matching lists.
    """
    cache_directory = Path(data_dir, f"{benchmark.name}-splits").expanduser()
    file_names = {
        domain: _LIST_FILE_TEMPLATE.format(domain=domain) for domain in benchmark.images_per_domain
    }
    for directory in (
        cache_directory,
        dataset_directory / "splits",
        dataset_directory.parent / "splits",
        None,
    ):
        try:
            texts = {
                name: (directory / name).read_text("utf-8-sig")
                if directory
                else _fetch_list(benchmark, domain)
                for domain, name in file_names.items()
            }
        except OSError:
            continue
        records = (line.split() for text in texts.values() for line in text.splitlines())
        listed_paths = sorted(fields[0] for fields in records if fields)
        if compute_digest(listed_paths) == benchmark.lists_digest:
            for name, text in texts.items():
                # Compute nodes have neither the dataset's path nor network access.
                if directory != cache_directory:
                    write_text(cache_directory / name, text)
            return listed_paths
    raise RedomainError(
        f"Cannot load the official validation lists of {benchmark.name}. Put "
        f"{', '.join(file_names.values())} in {cache_directory}, or set split.rule=stratified."
    )


def _fetch_list(benchmark: Benchmark, domain: str) -> str:
    import requests

    return requests.get(str(benchmark.lists).format(domain=domain), timeout=60).text
