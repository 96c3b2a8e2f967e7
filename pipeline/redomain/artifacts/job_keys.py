"""Job keys: digests of everything that a job's result depends on.

The workflow names output files by key, and steps compare keys to resume.
"""

from typing import Any, NamedTuple

from redomain.artifacts import pretrained_weights
from redomain.artifacts.hashing import compute_digest, hash_files_cached
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.config import registry
from redomain.config.settings import Settings, is_labels_file
from redomain.errors import RedomainError

INSTANT_LABELLERS = ("given", "random", "oracle")
MAX_LABELLER_IMAGE_SIZE = 112  # sufficient for style features, at a quarter of the cost of 224 px


class FeatureSource(NamedTuple):
    """A frozen backbone and the image size at which it computes features."""

    backbone: str
    weights: str
    image_size: int


def build_labeller_source(backbone: str, weights: str, settings: Settings) -> FeatureSource:
    """Return the source of a labeller's frozen features."""
    return FeatureSource(backbone, weights, min(settings.train.image_size, MAX_LABELLER_IMAGE_SIZE))


def list_feature_sources(step: str, plugin: str, settings: Settings) -> list[FeatureSource]:
    """Return the cached features that a `labels` or `train` job with `plugin` reads."""
    if step == "train":
        train = settings.train
        source = FeatureSource(train.backbone, train.weights, train.image_size)
        return [source] if train.freeze_backbone else []
    if not _uses_feature_cache(plugin, settings):
        return []
    options = get_labeller_options(plugin, settings)
    return [build_labeller_source(options["backbone"], options["weights"], settings)]


def trains_backbone(labeller: str) -> bool:
    """Return whether `labeller` trains a network: an adapter, if `train.freeze_backbone` is set."""
    return bool(_get_labeller_constant(labeller, "TRAINS_BACKBONE"))


def _uses_feature_cache(labeller: str, settings: Settings) -> bool:
    trains_adapter = trains_backbone(labeller) and settings.train.freeze_backbone
    return bool(trains_adapter or _get_labeller_constant(labeller, "USES_FEATURE_CACHE"))


def _get_labeller_constant(labeller: str, name: str) -> Any:
    """Return a constant of the labeller's module. None if it is unset, or for a labels file."""
    if is_labels_file(labeller):
        return None
    return registry.find_plugin("labeller", labeller).constants.get(name)


def compute_features_key(source: FeatureSource, settings: Settings, fetch: bool) -> str:
    """Return the key of the feature cache for `source`, which does not depend on any image."""
    return compute_digest(
        source.backbone,
        pretrained_weights.compute_fingerprint(
            source.backbone, source.weights, fetch, settings.directory
        ),
        source.image_size,
        settings.train.precision,
        compute_source_digest("redomain.engine.feature_cache"),
    )


def lacks_images(method: str, settings: Settings) -> bool:
    """Return whether `method` needs images, but would be given cached features."""
    needs_images = registry.find_plugin("method", method).constants.get("NEEDS_IMAGES")
    return bool(needs_images and settings.train.freeze_backbone)


def check_method_inputs(method: str, settings: Settings) -> None:
    """Raise a `RedomainError` if `method` cannot train on the inputs that `settings` give it."""
    if lacks_images(method, settings):
        raise RedomainError(
            f"The method {method} needs pixels or the backbone's inner layers, but "
            "train.freeze_backbone is true, as in the preset probe. Remove the method, or use "
            "the preset laptop."
        )


def list_entry_modules(step: str, plugin: str | None = None) -> tuple[str, ...]:
    """Return the modules from which the source of `step` and its `plugin` is traced."""
    if plugin is None or is_labels_file(plugin):
        return (f"redomain.steps.{step}",)
    plugin_spec = registry.find_plugin("labeller" if step == "labels" else "method", plugin)
    return (f"redomain.steps.{step}", plugin_spec.module)


def get_initial_labeller(labeller: str, given_domain_count: int, settings: Settings) -> str | None:
    """Return the labeller that produces the first candidate for `labeller`.

    None means that the given domains are usable, or that `labeller` declares no `STARTS_FROM`.
    """
    can_use_given = given_domain_count >= 2 and settings.domains in (None, given_domain_count)
    return None if can_use_given else _get_labeller_constant(labeller, "STARTS_FROM")


def get_labeller_options(labeller: str, settings: Settings) -> dict[str, Any]:
    """Return the options of `labeller`, or of the labeller named in its `SHARES_SETTINGS_WITH`."""
    if is_labels_file(labeller):
        return {}
    settings_owner = _get_labeller_constant(labeller, "SHARES_SETTINGS_WITH")
    return settings.get_options("stage1", settings_owner or labeller)


def compute_labels_key(
    data_fingerprint: Any,
    given_domain_count: int,
    labeller: str,
    seed: int,
    settings: Settings,
    fetch: bool,
    metadata_fingerprint: str | None = None,
) -> str:
    """Return the key of a labelling job.

    Args:
        data_fingerprint: A JSON-serialisable value that identifies the source images.
        given_domain_count: The number of given source domains.
        labeller: A labeller name, or the path of a labels file.
        seed: The job's random seed.
        settings: The resolved settings.
        fetch: Whether to download missing pretrained weights in order to hash them.
        metadata_fingerprint: Identifies the metadata, for a labeller with `READS_METADATA`.

    Raises:
        RedomainError: `labeller` is the path of a labels file that does not exist.
    """
    source_digest = compute_source_digest(*list_entry_modules("labels", labeller))
    if is_labels_file(labeller):
        if not (file := settings.resolve_path(labeller)).is_file():
            raise RedomainError(f"There is no labels file {file}. Check the path.")
        return compute_digest(
            data_fingerprint, file.name, hash_files_cached(file.parent, [file.name]), source_digest
        )

    options = get_labeller_options(labeller, settings)
    if _get_labeller_constant(labeller, "READS_METADATA"):
        options["metadata"] = (metadata_fingerprint, settings.group_by)
    if "backbone" in options:
        options["weights"] = pretrained_weights.compute_fingerprint(
            options["backbone"], options["weights"], fetch, settings.directory
        )
    if labeller not in INSTANT_LABELLERS:  # instant labellers never read pixels
        options["images"] = (settings.train.image_size, settings.train.precision)
        options["is_frozen"] = _uses_feature_cache(labeller, settings)
    if initial_labeller := get_initial_labeller(labeller, given_domain_count, settings):
        options["first"] = compute_labels_key(
            data_fingerprint, given_domain_count, initial_labeller, seed, settings, fetch
        )
    domain_count = None if labeller == "given" else settings.domains
    return compute_digest(data_fingerprint, labeller, seed, domain_count, options, source_digest)


def compute_model_key(
    labels_identity: Any, method: str, seed: int, settings: Settings, fetch: bool
) -> str:
    """Return the key of a training job.

    `labels_identity` is a JSON-serialisable value that identifies the labelled training data.
    The other arguments are as in `compute_labels_key`, with `method` for `labeller`.
    """
    check_method_inputs(method, settings)
    train_settings = {
        key: value for key, value in settings.values.items() if key.startswith("train.")
    }
    if settings.train.freeze_backbone:  # cached features are not augmented
        train_settings = {
            key: value for key, value in train_settings.items() if ".augment." not in key
        }
    if settings.train.epochs:
        del train_settings["train.steps"]
    # Identify weights by content, because their path differs between machines.
    weights_fingerprint = pretrained_weights.compute_fingerprint(
        settings.train.backbone, train_settings.pop("train.weights"), fetch, settings.directory
    )
    source_digest = compute_source_digest(*list_entry_modules("train", method))
    return compute_digest(
        labels_identity,
        method,
        seed,
        train_settings,
        settings.get_options("stage2", method),
        weights_fingerprint,
        source_digest,
    )
