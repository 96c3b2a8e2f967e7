"""Finds domains and shortcuts with the labellers, and describes what sets their domains apart."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from sklearn.metrics import adjusted_mutual_info_score

from redomain.artifacts.header_types import JsonObject, ShortcutFinding
from redomain.auditing.inputs import AuditInputs, sample_indices
from redomain.data.binning import bin_columns
from redomain.data.image_cache import CachedImages
from redomain.data.labels_file import align_with_given
from redomain.labellers import shortcut, style
from redomain.labellers.components.shortcut_evidence import mark_minority_groups
from redomain.nn.logistic_regression import count_groups
from redomain.steps.labels import name_shortcut_classes

_MAX_FITTED_IMAGES = 5000  # bounds the time of `style`, which assigns the others
_MEASURED_IMAGE_COUNT = 200  # per domain
_EXAMPLE_COUNT = 12
_MIN_REPAIRED_FRACTION = 0.2  # of the errors in a shortcut's minority groups
_MAX_VALUE_COUNT = 50  # distinct values per column
_MIN_EFFECT_SIZE = 0.6  # Cohen's d
_MIN_MATCH_SCORE = 0.3  # adjusted mutual information
_TRAIT_NAMES = {
    "brightness": ("darker", "brighter"),
    "contrast": ("lower contrast", "higher contrast"),
    "saturation": ("less colourful", "more colourful"),
    "warmth": ("bluer", "redder"),
    "sharpness": ("blurrier", "sharper"),
    "side": ("lower resolution", "higher resolution"),
}


def find_domains(inputs: AuditInputs) -> tuple[JsonObject, np.ndarray]:
    """Return the facts about the domains that `style` finds, and each image's domain."""
    settings, fitted = inputs.dataset.settings, np.ones(len(inputs.paths), bool)
    options = settings.get_options("stage1", "style")
    given_count = inputs.dataset.samples["domain"].nunique()
    domain_count = settings.domains or (
        given_count if 1 < given_count <= options["most_domains"] else None
    )
    sources = inputs.build_sources("Finding domains", fitted, domain_count)
    sources = replace(sources, fitted=sources.sample_fitted(_MAX_FITTED_IMAGES))
    division = style.divide(sources, **options)
    domains = align_with_given(division.domains, sources.given)[0]
    return {"note": division.note, **describe_domains(inputs, domains)}, domains


def find_shortcut(
    inputs: AuditInputs, has_suspect_label: np.ndarray
) -> tuple[JsonObject, np.ndarray | None, np.ndarray]:
    """Look for a shortcut outside the test split.

    Wrong labels break a pattern too, but no correction repairs them. So a finding whose correction
    repairs few errors must also be found without the images in `has_suspect_label`.

    Returns:
        The facts, each image's domain if there is a shortcut, and a mask of the minority groups.
    """
    no_minority = np.zeros(len(inputs.paths), bool)
    fitted = ~inputs.dataset.mark_split("test")
    if len(np.unique(inputs.classes[fitted])) < 2:
        return {"found": False, "note": "A shortcut needs two or more classes."}, None, no_minority
    sources = inputs.build_sources("Looking for a shortcut", fitted, None)
    options = sources.settings.get_options("stage1", "shortcut")
    division = shortcut.divide(sources, **options)
    if not (division.shortcut and division.shortcut["found"]):
        return {"found": False, "note": division.note}, None, no_minority
    if _is_weak_finding(division.shortcut):
        clean_sources = replace(sources, fitted=fitted & ~has_suspect_label)
        repeated = shortcut.divide(clean_sources, **options).shortcut
        if not (repeated and repeated["found"]):
            note = "A weak sign of a shortcut disappears without the likely wrong labels."
            return {"found": False, "note": note}, None, no_minority
    domains, classes = align_with_given(division.domains, sources.given)[0], inputs.classes
    counts = count_groups(
        torch.tensor(classes[fitted]),
        torch.tensor(domains[fitted]),
        classes.max() + 1,
        domains.max() + 1,
    )
    is_minority = mark_minority_groups(counts).numpy()[domains, classes]
    finding = name_shortcut_classes(division.shortcut, inputs.class_names)
    fitted_domains = np.where(fitted, domains, -1)
    groups = [
        _describe_class_groups(inputs, name, fitted_domains, is_minority)
        for name in finding["classes"]
    ]
    facts = {**finding, "groups": groups, **describe_domains(inputs, fitted_domains)}
    return facts, domains, is_minority


def _is_weak_finding(finding: ShortcutFinding) -> bool:
    """Return whether the correction repairs few of the errors in the minority groups."""
    accuracy = finding["minority_accuracy"]
    error_percent = 100 - accuracy["plain"]
    return accuracy["corrected"] - accuracy["plain"] < _MIN_REPAIRED_FRACTION * error_percent


def _describe_class_groups(
    inputs: AuditInputs, class_name: str, domains: np.ndarray, is_minority: np.ndarray
) -> JsonObject:
    """Return a class's most frequent domain, and its majority's and minority's size and examples.

    Args:
        domains: Each image's domain, or -1 to leave the image out.
    """
    is_in_class = (domains >= 0) & (inputs.classes == inputs.class_names.index(class_name))
    masks = {"majority": is_in_class & ~is_minority, "minority": is_in_class & is_minority}
    return {
        "class_name": class_name,
        "domain": int(np.bincount(domains[is_in_class]).argmax()),
        **{
            name: {"images": int(mask.sum()), "examples": inputs.sample_paths(mask, _EXAMPLE_COUNT)}
            for name, mask in masks.items()
        },
    }


def describe_domains(inputs: AuditInputs, domains: np.ndarray) -> JsonObject:
    """Return each domain's size, appearance and examples, and the columns that match the domains.

    Args:
        domains: Each image's domain, or -1 to leave the image out.
    """
    is_included = domains >= 0
    columns = inputs.columns[is_included].drop(columns="class_name", errors="ignore")
    binned = bin_columns(columns, _MAX_VALUE_COUNT)
    scores = {
        name: adjusted_mutual_info_score(values.cat.codes, domains[is_included])
        for name, values in binned.items()
    }
    matches = {
        name: round(scores[name], 2)
        for name in sorted(scores, key=lambda name: -scores[name])
        if scores[name] >= _MIN_MATCH_SCORE
    }
    measurements = {
        domain: measure_appearance(
            inputs.images.select(sample_indices(domains == domain, _MEASURED_IMAGE_COUNT))
        )
        for domain in np.unique(domains[is_included]).tolist()
    }
    descriptions = []
    for domain, values in measurements.items():
        others = [frame for other, frame in measurements.items() if other != domain]
        typical_values = {}
        for name in matches:
            fractions = binned[name][domains[is_included] == domain].value_counts(normalize=True)
            typical_values[name] = {"value": fractions.idxmax(), "percent": 100 * fractions.max()}
        descriptions.append(
            {
                "domain": domain,
                "images": int((domains == domain).sum()),
                "appearance": values.median().round(3).to_dict(),
                "traits": _list_traits(values, pd.concat(others)) if others else [],
                "typical_values": typical_values,
                "examples": inputs.sample_paths(domains == domain, _EXAMPLE_COUNT),
            }
        )
    return {"matching_columns": matches, "domains": descriptions}


def measure_appearance(images: CachedImages) -> pd.DataFrame:
    """Return the columns of `_TRAIT_NAMES` for each image. Pixel values are scaled to [0, 1]."""
    pixels = images.read(np.arange(len(images))).astype(np.float32) / 255
    luma = pixels.mean(3)
    contrast = luma.std((1, 2))
    return pd.DataFrame(
        {
            "brightness": luma.mean((1, 2)),
            "contrast": contrast,
            "saturation": np.ptp(pixels, axis=3).mean((1, 2)),
            "warmth": (pixels[..., 0] - pixels[..., 2]).mean((1, 2)),
            "sharpness": ndimage.laplace(luma, axes=(1, 2)).std((1, 2)) / (contrast + 1e-3),
            "side": np.sqrt(images.sizes.astype(float).prod(1)),
        },
        dtype=float,
    )


def _list_traits(values: pd.DataFrame, others: pd.DataFrame) -> list[str]:
    """Name the measurements in which `values` differ clearly from `others`, clearest first."""
    deviations = ((values.var(ddof=0) + others.var(ddof=0)) / 2) ** 0.5
    effects = (values.mean() - others.mean()) / deviations.clip(lower=0.005)
    names = effects.abs().loc[lambda sizes: sizes >= _MIN_EFFECT_SIZE].nlargest(3).index
    return [_TRAIT_NAMES[name][int(effects[name] > 0)] for name in names]
