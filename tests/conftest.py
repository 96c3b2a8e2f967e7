import os
from pathlib import Path

import pandas as pd
import pytest
import torch

import redomain
from helpers import make_images
from redomain.data.image_cache import open_cached_images


@pytest.fixture(autouse=True, scope="session")
def isolate_environment(tmp_path_factory):
    """Disable downloads, use a temporary cache, and use one thread (tests run in parallel)."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    os.environ["HF_HUB_OFFLINE"] = "0" if os.environ.get("REDOMAIN_PACS") else "1"
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # otherwise each job recompiles the package
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Read-only: 3 domains × 3 classes × 10 images."""
    return make_images(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="session")
def prepared(images, tmp_path_factory):
    return redomain.prepare(images, tmp_path_factory.mktemp("prepared"), {"preset": "demo"})


@pytest.fixture(scope="session")
def split(prepared, tmp_path_factory):
    return redomain.split(prepared, tmp_path_factory.mktemp("split") / "split.parquet", "red")


@pytest.fixture
def pixels(prepared):
    return open_cached_images(prepared, pd.read_parquet(prepared / "samples.parquet")["path"][::-1])
