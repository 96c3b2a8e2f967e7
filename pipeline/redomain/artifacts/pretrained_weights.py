"""Locates a backbone's initial weights.

Planning calls this module, so it imports neither torch nor timm.
"""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from redomain.artifacts.hashing import hash_file, hash_files_cached
from redomain.errors import RedomainError, build_unknown_name_error
from redomain.utils.filesystem import load_or_compute, write_atomically
from redomain.utils.progress import log_info

UNPRETRAINED_BACKBONES = ("small_cnn", "digits_cnn")  # they have no pretrained weights
NON_TIMM_BACKBONES = (*UNPRETRAINED_BACKBONES, "alexnet")
# timm's defaults for these names are newer than the weights that the papers used.
_PAPER_TIMM_NAMES = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k"}
# Default backbones, whose hub repositories are known without timm's registry.
_KNOWN_TIMM_NAMES = {
    *_PAPER_TIMM_NAMES.values(),
    *(f"vit_{size}_patch14_dinov2.lvd142m" for size in ("small", "base")),
}
_HUB_FILE_NAME = "model.safetensors"
_ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"  # torchvision's
_CHECKSUM_PATTERN = re.compile(r"-([a-f0-9]*)\.")  # torch.hub's: a prefix of the file's SHA-256
_DOWNLOAD_TIMEOUT_SECONDS = 60
_OFFLINE_HINT = (
    "Run once with network access, or set train.weights and the labeller's weights to a local file."
)
# By backbone. A miss is looked up again, since a later command may have downloaded the file.
_timm_weights_files: dict[str, Path | None] = {}


def get_timm_name(backbone: str) -> str:
    """Return the timm model name of `backbone`, pinned to the papers' weights for ResNet-18/50."""
    return _PAPER_TIMM_NAMES.get(backbone, backbone)


def locate_weights(
    backbone: str, weights: str, fetch: bool = True, directory: Path = Path()
) -> Path | None:
    """Return the file of initial weights for `backbone`.

    Args:
        backbone: A backbone name.
        weights: "pretrained", "random" or a file path.
        fetch: Whether to download pretrained weights that are not cached.
        directory: The directory to which a file path is relative.

    Returns:
        The file, or None for random initialisation or weights that are not downloaded yet.

    Raises:
        RedomainError: `backbone` is unknown, the file does not exist, or the download failed.
    """
    if weights == "pretrained" and backbone == "alexnet":
        return _locate_url_weights(_ALEXNET_URL, fetch)
    if weights == "pretrained":
        if backbone not in UNPRETRAINED_BACKBONES and not _timm_weights_files.get(backbone):
            _timm_weights_files[backbone] = _locate_timm_weights(backbone, fetch)
        return _timm_weights_files.get(backbone)
    check_backbone_name(backbone)
    if weights == "random":
        return None
    if not (file := directory / Path(weights).expanduser()).is_file():
        raise RedomainError(
            f"There is no weights file {file}. Set weights to a file, pretrained or random."
        )
    return file


def needs_download(backbone: str, weights: str) -> bool:
    """Return whether `backbone` needs pretrained weights that are not downloaded yet."""
    is_pretrained = weights == "pretrained" and backbone not in UNPRETRAINED_BACKBONES
    return is_pretrained and not locate_weights(backbone, weights, fetch=False)


def compute_fingerprint(backbone: str, weights: str, fetch: bool, directory: Path = Path()) -> str:
    """Return the SHA-256 of the weights file, or `weights` itself if there is no file."""
    if not (file := locate_weights(backbone, weights, fetch, directory)):
        return weights
    return _hash_pretrained_file(file) if weights == "pretrained" else _hash_weights_file(file)


def _hash_weights_file(file: Path) -> str:
    return hash_files_cached(file.parent, [file.name])[0]


_hash_pretrained_file = cache(_hash_weights_file)  # a download's path names its revision


@cache
def check_backbone_name(backbone: str) -> None:
    """Raise a `RedomainError` unless `backbone` is built in or known to timm."""
    if backbone in NON_TIMM_BACKBONES or get_timm_name(backbone) in _KNOWN_TIMM_NAMES:
        return
    if backbone not in _load_timm_registry():
        error = build_unknown_name_error(
            "backbone", backbone, [*NON_TIMM_BACKBONES, *_PAPER_TIMM_NAMES]
        )
        raise RedomainError(f"{error} Any name in timm.list_pretrained() also works.")


@cache
def _load_timm_registry() -> dict[str, list[str | None]]:
    """Return the output of `timm_registry`, which is cached for each version of timm."""
    from importlib.metadata import version

    def read_registry() -> dict[str, list[str | None]]:
        command = [sys.executable, "-P", str(Path(__file__).with_name("timm_registry.py"))]
        return json.loads(subprocess.check_output(command))

    return load_or_compute(f"timm/{version('timm')}.json", read_registry)


def _locate_timm_weights(backbone: str, fetch: bool) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = f"timm/{get_timm_name(backbone)}"
    if get_timm_name(backbone) not in _KNOWN_TIMM_NAMES and not _is_cached(repository):
        check_backbone_name(backbone)
        hub_repository, url = _load_timm_registry()[get_timm_name(backbone)]
        if url and not hub_repository:
            return _locate_url_weights(url, fetch)
        if not hub_repository:
            raise RedomainError(f"{backbone} has no pretrained weights. Set weights to a file.")
        repository = hub_repository
    if isinstance(cached_path := try_to_load_from_cache(repository, _HUB_FILE_NAME), str):
        return Path(cached_path)
    if not fetch:
        return None
    log_info(f"Fetching the weights {repository}")
    try:
        return Path(hf_hub_download(repository, _HUB_FILE_NAME))
    except Exception as error:  # the hub's client raises many unrelated types
        raise RedomainError(
            f"Cannot fetch {repository} from huggingface.co ({type(error).__name__}). "
            f"{_OFFLINE_HINT}"
        ) from None


def _locate_url_weights(url: str, fetch: bool) -> Path | None:
    """Return the file for `url` in torch's hub cache, which torchvision and timm also use."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    torch_home = Path(os.environ.get("TORCH_HOME") or cache_home / "torch").expanduser()
    file = torch_home / "hub/checkpoints" / url.rpartition("/")[2]
    if fetch and not file.exists():
        log_info(f"Fetching the weights {url}")
        try:
            _download_weights(url, file)
        except OSError as error:
            raise RedomainError(
                f"Cannot fetch {url} ({type(error).__name__}). Put that file in {file.parent}."
            ) from None
    return file if file.exists() else None


def _download_weights(url: str, file: Path) -> None:
    import requests

    with (
        write_atomically(file) as temporary_path,
        requests.get(url, stream=True, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response,
    ):
        response.raise_for_status()
        with temporary_path.open("wb") as stream:
            stream.writelines(response.iter_content(2**20))
        checksum_match = _CHECKSUM_PATTERN.search(file.name)
        if checksum_match and not hash_file(temporary_path).startswith(checksum_match[1]):
            raise RedomainError(
                f"The SHA-256 of {url} does not start with {checksum_match[1]}. "
                f"Run the command again, or put that file in {file.parent}."
            )


def _is_cached(repository: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        return isinstance(try_to_load_from_cache(repository, _HUB_FILE_NAME), str)
    except ValueError:  # not a valid repository name
        return False
