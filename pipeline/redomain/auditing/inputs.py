"""The images, columns and features that the checks share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch.nn.functional as F
from torch import Tensor

from redomain.artifacts.job_keys import build_labeller_source
from redomain.data.dataset import Dataset
from redomain.data.image_cache import CachedImages
from redomain.engine.feature_cache import FeatureCache
from redomain.labellers.division import Sources

# The columns that `--manifest` adds.
_RESULT_COLUMNS = ["issue", "suggested_class", "duplicate_of", "found_domain", "shortcut_domain"]


@dataclass(frozen=True)
class AuditInputs:
    """A prepared `dataset`. Arrays and frames have one entry per row of its samples."""

    dataset: Dataset
    scratch_directory: Path

    @cached_property
    def paths(self) -> np.ndarray:
        """The images' paths, relative to the data's root."""
        return self.dataset.samples["path"].to_numpy(object)

    @cached_property
    def columns(self) -> pd.DataFrame:
        """Those of `class_name`, `domain`, `group` and the metadata that have several values."""
        columns = self.dataset.samples[["class_name", "domain", "group"]].fillna("")
        metadata = select_user_metadata(self.dataset).drop(columns=list(columns), errors="ignore")
        columns = columns.join(metadata)
        return columns.loc[:, columns.nunique() > 1]

    @cached_property
    def classes(self) -> np.ndarray:
        """Indices into `class_names`."""
        return pd.factorize(self.dataset.samples["class_name"], sort=True)[0]

    @cached_property
    def class_names(self) -> list[str]:
        """The distinct class names, sorted."""
        return sorted(set(self.dataset.samples["class_name"]))

    @cached_property
    def images(self) -> CachedImages:
        """The images for display."""
        size = self.dataset.settings.train.image_size
        return self.dataset.load_pixels(self.dataset.samples["path"], size, self.scratch_directory)

    @cached_property
    def pixels(self) -> CachedImages:
        """The images as a backbone takes them."""
        return self.images.fit_preprocessing(~self.dataset.mark_split("test"))

    @cached_property
    def feature_cache(self) -> FeatureCache:
        """The cache of `style`'s backbone."""
        settings = self.dataset.settings
        options = settings.get_options("stage1", "style")
        source = build_labeller_source(options["backbone"], options["weights"], settings)
        return FeatureCache(source, settings)

    @cached_property
    def embeddings(self) -> Tensor:
        """The backbone's output, centred and scaled to unit length."""
        embeddings = self.feature_cache.load_embeddings(self.pixels)
        return F.normalize(embeddings - embeddings.mean(0))

    def build_sources(self, name: str, fitted: np.ndarray, domain_count: int | None) -> Sources:
        """Return a labeller's input, with the progress label `name` and the mask `fitted`."""
        given = self.columns.get("domain")
        codes = None if given is None else pd.factorize(given, sort=True)[0]
        return Sources(
            classes=self.classes,
            given=codes,
            fitted=fitted,
            domains=domain_count,
            seed=0,
            pixels=lambda: self.pixels,
            find_first_candidate=lambda: ("classes", self.classes),
            settings=self.dataset.settings,
            name=name,
            job_key=self.dataset.fingerprint,
            scratch_directory=self.scratch_directory,
        )

    def sample_paths(self, mask: np.ndarray, max_count: int) -> list[str]:
        """Return the paths of a seeded random sample of the images in `mask`."""
        return self.paths[sample_indices(mask, max_count)].tolist()


def select_user_metadata(dataset: Dataset) -> pd.DataFrame:
    """Return the metadata without an earlier audit's results.

    A user's own column with the name of a result column gets the prefix `manifest_`.
    """
    metadata = dataset.metadata
    if "duplicate_of" in metadata and "found_domain" in metadata:  # written by `--manifest`
        return metadata.drop(columns=_RESULT_COLUMNS, errors="ignore")
    return metadata.rename(columns={name: f"manifest_{name}" for name in _RESULT_COLUMNS})


def sample_indices(mask: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` sorted indices of true entries in `mask`, drawn with seed 0."""
    return np.sort(np.random.RandomState(0).permutation(np.flatnonzero(mask))[:max_count])
