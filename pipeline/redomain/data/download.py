"""Downloads a benchmark, trying its mirrors in order."""

import errno
import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from redomain.artifacts.hashing import compute_digest, hash_file
from redomain.data import benchmarks
from redomain.data.benchmarks import Benchmark, Mirror
from redomain.data.scan import scan_data
from redomain.errors import RedomainError, build_unknown_name_error
from redomain.utils.filesystem import PathLike, open_scratch_directory
from redomain.utils.progress import log_info

_RETRY_COUNT = 3


def download(
    name: str, folder: PathLike = "data", source: PathLike | Sequence[PathLike] = ()
) -> Path:
    """Download and verify a benchmark, unless a copy already exists.

    Args:
        name: The benchmark's name.
        folder: The parent directory. The benchmark is stored in `folder`/`name`.
        source: A replacement for the known mirrors: a directory, which is symlinked, or the
            archives or URLs that together form one copy.

    Returns:
        The benchmark's directory.

    Raises:
        RedomainError: `name` is unknown, every source failed, or the copy is incomplete.
    """
    if not (benchmark := benchmarks.find_benchmark(name)):
        raise build_unknown_name_error("dataset", name, benchmarks.BENCHMARKS)
    sources = [
        str(location)
        for location in ([source] if isinstance(source, str | os.PathLike) else source)
    ]
    destination = benchmarks.get_benchmark_directory(benchmark, folder)
    if not destination.exists():
        with open_scratch_directory(destination.with_suffix(".download")) as scratch_directory:
            if destination.exists():  # created by the process that held the lock
                pass
            elif len(sources) == 1 and Path(sources[0]).is_dir():
                destination.symlink_to(scan_data(Path(sources[0]).resolve(), benchmark).root)
            else:
                copy = _fetch_benchmark(benchmark, sources, scratch_directory, destination)
                copy.rename(destination)
    scan_data(destination, benchmark)
    return destination


def _fetch_benchmark(
    benchmark: Benchmark, sources: list[str], scratch_directory: Path, destination: Path
) -> Path:
    """Return a complete copy in `scratch_directory`, from `sources` or the first working mirror."""
    extraction_directory = scratch_directory / "unpacked"
    if benchmark.name == "demo":
        from redomain.data.demo import generate_demo_data

        generate_demo_data(extraction_directory)
        return extraction_directory

    failures = []
    for mirror in [None] if sources else benchmark.mirrors:
        shutil.rmtree(extraction_directory, ignore_errors=True)
        try:
            checksums_by_url = _list_mirror_files(mirror) if mirror else dict.fromkeys(sources)
            exclusions = _fetch_exclusions(mirror.exclusions if mirror else None)
            return _fetch_and_extract(
                benchmark, checksums_by_url, exclusions, scratch_directory, extraction_directory
            )
        except (RedomainError, OSError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise  # another mirror cannot fix a full disk
            failures.append(
                f"{mirror.url if mirror else ', '.join(sources)}: {_describe_error(error)}"
            )
    shutil.rmtree(extraction_directory, ignore_errors=True)
    raise RedomainError(
        f"Cannot download {benchmark.name} ({'; '.join(failures)}). Retry, or fetch it manually: "
        f"unpack it as {destination}, or run `redomain download {benchmark.name} --from FILE`."
    )


def _list_mirror_files(mirror: Mirror) -> dict[str, str | None]:
    """Return the URLs that form one copy, each mapped to its SHA-256 if known."""
    import requests

    if "/api/datasets/" not in mirror.url:
        other_urls = filter(None, [*mirror.parts, mirror.annotations])
        return {mirror.url: mirror.sha256} | dict.fromkeys(other_urls)
    response = requests.get(mirror.url, timeout=60)
    response.raise_for_status()
    base_url = mirror.url.replace("/api/", "/").replace("/tree/", "/resolve/").rpartition("/")[0]
    return {
        f"{base_url}/{entry['path']}": entry.get("lfs", {}).get("oid") for entry in response.json()
    }


def _fetch_exclusions(url: str | None) -> set[str]:
    """Return the image paths that the text file at `url` lists."""
    import requests

    if not url:
        return set()
    response = requests.get(url, timeout=60)
    response.raise_for_status()
    return {line.strip() for line in response.text.splitlines()}


def _fetch_and_extract(
    benchmark: Benchmark,
    checksums_by_url: dict[str, str | None],
    exclusions: set[str],
    scratch_directory: Path,
    extraction_directory: Path,
) -> Path:
    import gdown

    from redomain.data import archives, colored_mnist

    archive, mnist_arrays = scratch_directory / "none", []
    try:
        for url, checksum in checksums_by_url.items():
            archive = scratch_directory / compute_digest(url) if "://" in url else Path(url)
            if "://" in url and not archive.exists():
                log_info(f"Downloading {url}")
                _fetch_file(url, archive)
            if checksum and (actual_checksum := hash_file(archive)) != checksum:
                raise RedomainError(
                    "a corrupt archive: its checksum is wrong "
                    f"(expected SHA-256 {checksum}, got {actual_checksum})"
                )
            if benchmark.name == "colored_mnist":
                mnist_arrays.append(colored_mnist.read_idx_file(archive))
            else:
                archives.unpack_archive(archive, benchmark, extraction_directory)
        if mnist_arrays:
            colored_mnist.generate_colored_mnist(mnist_arrays, extraction_directory)
        if exclusions:
            archives.delete_listed_files(extraction_directory, exclusions)
        if any(mirror.annotations for mirror in benchmark.mirrors):
            archives.sort_camera_traps(extraction_directory, benchmark)
        return archives.find_complete_copy(extraction_directory, benchmark)
    except gdown.exceptions.FileURLRetrievalError as error:
        raise RedomainError(archives.classify_refusal(str(error)) or "a dead link") from None
    except gdown.exceptions.DownloadError:
        raise RedomainError("the transfer failed, and will resume") from None
    except RedomainError:
        # Earlier archives are kept, because the next mirror may reuse them.
        if archive.parent == scratch_directory:
            archive.unlink(missing_ok=True)
        raise


def _fetch_file(url: str, file: Path) -> None:
    """Resume a partial transfer, or restart it if the server ignores `Range`."""
    import gdown

    download_file = partial(
        gdown.download,
        url,
        str(file),
        resume=True,
        use_cookies=False,
        timeout=60,
        retries=_RETRY_COUNT,
    )
    try:
        download_file()
    except gdown.exceptions.DownloadError as error:
        if "byte range" not in str(error):
            raise
        for partial_file in file.parent.glob(f"{file.name}*.part"):
            partial_file.unlink()
        download_file()


def _describe_error(error: Exception) -> str:
    import requests

    from redomain.data.archives import classify_refusal

    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = f"{error.response.status_code} {error.response.reason}"
        category = "a server error" if error.response.status_code >= 500 else "a dead link"
        return classify_refusal(status) or f"{category} ({status})"
    if isinstance(error, requests.RequestException):
        return f"the transfer failed ({type(error).__name__}), and will resume"
    return str(error)
