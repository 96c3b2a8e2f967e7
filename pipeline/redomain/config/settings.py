"""Validated settings. In increasing precedence: defaults, preset, protocol and user overrides."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, Literal

from redomain import custom
from redomain.config import registry, yaml_io
from redomain.config.distributions import parse_distribution
from redomain.errors import RedomainError, build_unknown_name_error
from redomain.kinds import (
    ImageSize,
    IntAtLeastTwo,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    UnitInterval,
    Weight,
    coerce_value,
)
from redomain.locations import WORKFLOW

Overrides = Mapping[str, Any]
SEARCH_SPACE_PREFIX = "search.space."  # followed by the key of the setting to vary
_MAX_SUGGESTIONS = 5


@dataclass(frozen=True)
class Augment:
    """Data augmentation during training."""

    crop_scale: UnitInterval = 0.7  # minimum area fraction of a crop; 1 disables cropping
    flip: bool = True
    jitter: UnitInterval = 0.3  # brightness, contrast, saturation and hue
    grayscale: UnitInterval = 0.1


@dataclass(frozen=True)
class Train:
    """Training hyperparameters shared by all rows of a table. The defaults are HTCL's."""

    backbone: str = "resnet50"
    weights: str = "pretrained"  # or "random", or a file
    image_size: ImageSize = 224
    freeze_backbone: bool = False  # whether to train only an adapter, on cached features
    freeze_batchnorm: bool = True
    batchnorm_per_domain: bool = False  # whether each domain of a batch has its own statistics
    dropout: UnitInterval = 0.0  # on the backbone's features
    steps: PositiveInt = 5000
    epochs: PositiveInt | None = None  # if set, overrides steps
    batch_size: IntAtLeastTwo = 96
    batch_per_domain: bool = False  # whether batch_size is per domain
    class_subsets: bool = True
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    lr: PositiveFloat = 5e-5
    head_lr_factor: PositiveFloat = 1.0  # multiplies lr for the parameters outside the backbone
    lr_schedule: Literal["constant", "cosine"] = "constant"
    lr_warm_up: UnitInterval = 0.0  # the fraction of the run in which lr rises linearly from 0
    lr_decay_at: tuple[UnitInterval, ...] = ()  # fractions of the run at which lr is divided by 10
    momentum: UnitInterval = 0.9  # of SGD
    weight_decay: Weight = 1e-6
    selection: Literal["swad", "best", "last"] = "swad"
    validation_metric: Literal["domain_mean", "group_mean", "worst_group"] = "domain_mean"
    validate_every: UnitInterval = 0.02
    validation_images: PositiveInt = 5000  # upper limit; every benchmark has fewer
    keep_snapshots: bool = False  # whether the model file also has each validation's weights
    swad_threshold: PositiveFloat = 1.3
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    augment: Augment = Augment()


@dataclass(frozen=True)
class Split:
    """How source images are split into training and validation sets."""

    rule: Literal["stratified", "domainbed", "official"] = "stratified"
    val_share: UnitInterval = 0.2
    near_duplicates: bool = True  # whether near-duplicates are treated as duplicates


@dataclass(frozen=True)
class Columns:
    """The manifest column that has each role. None: the column with the role's usual name."""

    path: str | None = None
    class_name: str | None = None
    domain: str | None = None
    group: str | None = None
    split: str | None = None


@dataclass(frozen=True)
class ShortcutList:
    """How a table with `draws_shortcut` selects its images from data with domains."""

    seed: NonNegativeInt = 0
    minority_share: UnitInterval = 0.05  # of each class's training images


@dataclass(frozen=True)
class Search:
    """The workflow's random search. `search.space.KEY` sets the distribution of the setting KEY."""

    trial_count: PositiveInt = 1  # per run; 1 disables the search
    selection: Literal["source_validation", "leave_one_domain_out", "oracle"] = "source_validation"
    drop_early: bool = False  # whether only the best trials of a short screening train in full


@dataclass(frozen=True)
class Compute:
    """Resource settings. They are excluded from cache keys."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: PositiveInt | None = None  # per training job in the workflow; None: device-dependent
    jobs_per_gpu: NonNegativeInt = 1  # 0: as many as fit in its memory
    cuda_graphs: bool = False
    checkpoint_seconds: Weight = 60.0
    memory_gb: PositiveInt = 16  # requested per training job on a cluster
    minutes: PositiveInt = 240


@dataclass(frozen=True)
class Settings:
    """The resolved settings, as returned by `resolve_settings`."""

    preset: str = "demo"
    protocol: str | None = None
    data: str | None = None  # None: the benchmarks that each table specifies
    data_dir: str = "data"  # the parent directory of the benchmarks
    skip_unreadable: bool = False
    tables: tuple[str, ...] = ("table1",)
    figures: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("all",)  # Table 1's rows
    labeller: str | None = None
    domains: IntAtLeastTwo | None = None  # a labeller's domain count; None: the given count
    targets: tuple[str, ...] = ()  # empty: each domain in turn
    seeds: tuple[NonNegativeInt, ...] = (0, 1, 2)
    metric: Literal["accuracy", "balanced_accuracy", "macro_f1", "worst_group_accuracy"] = (
        "accuracy"
    )
    group_by: tuple[str, ...] = ()  # the columns that, with the class, define a table's groups
    baseline: str = "erm"  # the row that the other rows of a table are compared with
    columns: Columns = Columns()
    shortcut_list: ShortcutList = ShortcutList()
    split: Split = Split()
    train: Train = Train()
    search: Search = Search()
    compute: Compute = Compute()
    # Every setting by its dotted key, including method and labeller options.
    values: dict[str, Any] = field(default_factory=dict, repr=False)
    user_values: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    # Not a setting: the directory to which the settings' paths and the jobs' outputs are relative.
    directory: Path = field(default=Path(), compare=False)

    def get_options(self, stage: Literal["stage1", "stage2"], name: str) -> dict[str, Any]:
        """Return the options of the labeller (stage 1) or method (stage 2) called `name`."""
        return _select_prefix(self.values, f"{stage}.{name}.")

    def resolve_path(self, path: str | Path) -> Path:
        """Return the file system path of `path`, which may be relative to `directory` or `~`."""
        return self.directory / Path(path).expanduser()

    def parse_method(
        self, name: str, default: str | None = None, sources: int = 2
    ) -> tuple[str, str]:
        """Parse `coral+htcl` or `coral` into a (method, labeller) pair.

        Args:
            name: A method name, optionally followed by `+` and a labeller.
            default: The labeller to use if neither `name` nor the `labeller` setting has one.
            sources: The number of given source domains. With fewer than 2, a method that compares
                domains defaults to its `DISCOVERS_WITH`, or else to `style`.
        """
        method, _, labeller = (part.strip() for part in name.partition("+"))
        method = method.lower()
        plugin = registry.find_plugin("method", method)
        compares_domains = plugin.constants.get("COMPARES_DOMAINS", True)
        fallback_labeller = "given"
        if compares_domains and sources < 2:
            fallback_labeller = plugin.constants.get("DISCOVERS_WITH", "style")
        if plugin.constants.get("CORRECTS_SHORTCUTS"):
            fallback_labeller = "shortcut"
        default = default or ("htcl" if method == "htcl" else fallback_labeller)
        return method, parse_labeller(labeller or self.labeller or default)

    def list_input_files(self) -> list[str]:
        """Return the paths of the weights files and labels files in these settings."""
        weights = [value for key, value in self.values.items() if key.endswith(".weights")]
        labellers = [self.labeller or "", *(name.partition("+")[2] for name in self.methods)]
        files = [*filter(is_labels_file, labellers), *set(weights) - {"pretrained", "random"}]
        return [str(self.resolve_path(str(file).strip())) for file in files]

    def get_overrides(self, benchmark: str | None = None) -> dict[str, Any]:
        """Return the score-affecting settings that differ from the preset and protocol."""
        preset_values = _resolve_preset_values(self.preset, self.protocol, benchmark)
        sections = ("domains", "split.", "train.", "stage1.", "stage2.")
        return {
            key: value
            for key, value in self.values.items()
            if key.startswith(sections) and value not in (None, preset_values[key])
        }


def resolve_settings(
    *layers: Overrides | None, benchmark: str | None = None, directory: Path = Path()
) -> Settings:
    """Merge overrides with the preset, protocol and defaults, and validate the result.

    Args:
        layers: Overrides with nested or dotted keys. Later layers take precedence.
        benchmark: Selects the benchmark-specific values of the preset and protocol.
        directory: The workflow directory, against which relative paths are resolved.

    Raises:
        RedomainError: If a key is unknown or a value is invalid.
    """
    custom.refresh()
    given: dict[str, Any] = {}
    kinds, defaults = _build_schema()
    for layer in layers:
        flattened = {
            key: value
            for key, value in yaml_io.flatten_settings(layer or {}).items()
            if value is not None
        }
        if "train.steps" in flattened:
            given.pop("train.epochs", None)
        given |= flattened
    preset = given.get("preset") or ("demo" if given.get("data", "demo") == "demo" else "laptop")
    preset = coerce_value("preset", preset, str).lower()
    base = _load_bundled_settings("preset", preset, benchmark)
    if protocol := given.get("protocol", base.get("protocol")):
        protocol = coerce_value("protocol", protocol, str).lower()
        base = (
            base | _load_bundled_settings("protocol", protocol, benchmark) | {"protocol": protocol}
        )

    values = dict(defaults)
    for key, value in (base | given | {"preset": preset}).items():
        if key.startswith(SEARCH_SPACE_PREFIX):
            values[key] = _normalise_distribution(key, value, kinds)
        elif key in kinds:
            values[key] = coerce_value(key, value, kinds[key])
        else:
            raise _build_unknown_setting_error(key, list(kinds))
    if "train.steps" in given and "train.epochs" not in given:
        values["train.epochs"] = None
    values["protocol"] = protocol
    values["labeller"] = values["labeller"] and parse_labeller(values["labeller"])
    user_values = {key: values[key] for key in given}
    other_fields = {"values": values, "user_values": user_values, "directory": directory}
    settings: Settings = _build_section(Settings, values | other_fields)
    _validate_settings(settings)
    return settings


@custom.cache
def _resolve_preset_values(
    preset: str, protocol: str | None, benchmark: str | None
) -> dict[str, Any]:
    return resolve_settings({"preset": preset, "protocol": protocol}, benchmark=benchmark).values


def is_labels_file(labeller: str) -> bool:
    """Return whether `labeller` is the path of a labels file, which can replace any labeller."""
    return labeller.lower().endswith((".parquet", ".csv", ".tsv"))


def parse_labeller(name: str) -> str:
    """Return a registered labeller's name in lower case, or a labels file's path."""
    if is_labels_file(name):
        return os.path.expanduser(name)  # noqa: PTH111 (pathlib would also normalise the path)
    registry.find_plugin("labeller", name.lower())
    return name.lower()


def _normalise_distribution(key: str, value: Any, kinds: dict[str, Any]) -> str:
    """Validate the setting `search.space.KEY`, and return its distribution's canonical text."""
    setting = key.removeprefix(SEARCH_SPACE_PREFIX)
    if setting not in kinds:
        raise _build_unknown_setting_error(setting, list(kinds))
    # The other `train` settings select a run's prepared images, weights and features.
    fixed_names = ("backbone", "weights", "image_size", "freeze_backbone", "precision")
    if not setting.startswith(("train.", "stage2.")) or setting[len("train.") :] in fixed_names:
        raise RedomainError(
            f"Setting {key} is invalid: a search varies only stage2.* and train.*, except "
            f"{', '.join(fixed_names)}. Compare values of {setting} with a table's `sweep`."
        )
    try:
        distribution = parse_distribution(str(value))
        registry.check_distribution(setting, distribution, kinds[setting])
    except RedomainError as error:
        raise RedomainError(f"In {key}: {error} In YAML, quote a distribution.") from None
    return repr(distribution)


def _validate_settings(settings: Settings) -> None:
    for key in ("methods", "seeds"):
        if not settings.values[key]:
            raise RedomainError(f"Setting {key} is empty. List at least one, or omit the setting.")
    for name in settings.methods:
        if name != "all":
            settings.parse_method(name)
    if "baseline" in settings.user_values:
        try:
            settings.parse_method(settings.baseline.partition(",")[0])
        except RedomainError as error:
            raise RedomainError(f"Setting baseline must name a row. {error}") from None
    if settings.train.batchnorm_per_domain and settings.train.freeze_batchnorm:
        raise RedomainError(
            "Setting train.batchnorm_per_domain has no effect on frozen BatchNorm layers. "
            "Also set train.freeze_batchnorm=false."
        )
    if settings.train.dropout == 1:
        raise RedomainError("Setting train.dropout is 1, but must be below 1, such as 0.1.")
    if not 0 < settings.split.val_share < 1:
        raise RedomainError(
            f"Setting split.val_share is {settings.split.val_share:g}, but must lie strictly "
            "between 0 and 1, such as 0.2."
        )


def _build_unknown_setting_error(key: str, keys: list[str]) -> RedomainError:
    """Return an error that suggests at most `_MAX_SUGGESTIONS` of `keys`."""
    if (parts := key.split("."))[0] in ("stage1", "stage2") and len(parts) > 1:
        registry.raise_if_invalid("labeller" if parts[0] == "stage1" else "method", parts[1])
    if key == SEARCH_SPACE_PREFIX.rstrip("."):
        return RedomainError(
            f"Setting {key} needs the key to vary, as in {key}.train.lr='LogUniform(1e-4, 0.01)'."
        )
    message, name = f"Unknown setting {key!r}.", key.lower()
    section, _, leaf = name.rpartition(".")
    # The key may lack its section, be a section, or be in the wrong section.
    partial_matches = [
        other for other in keys if other.endswith(f".{name}") or other.startswith(f"{name}.")
    ]
    siblings = [other for other in keys if section and other.startswith(f"{section}.")]
    leaf_matches = [other for other in keys if other.rpartition(".")[2] == leaf]
    best_matches = get_close_matches(name, partial_matches or siblings or keys, n=1, cutoff=0.6)
    related = get_close_matches(name, partial_matches or siblings, _MAX_SUGGESTIONS, cutoff=0)
    if not partial_matches and len(leaf_matches) == 1:
        best_matches = leaf_matches
    similar = related or get_close_matches(name, keys, _MAX_SUGGESTIONS)
    if not (suggestions := list(dict.fromkeys(best_matches + similar))[:_MAX_SUGGESTIONS]):
        return RedomainError(f"{message} See docs/settings.md for all settings.")
    hint = f" Did you mean {best_matches[0]!r}?" if best_matches else ""
    return RedomainError(
        f"{message}{hint} Choose from: {', '.join(suggestions)}, or see docs/settings.md for all "
        "settings."
    )


def _select_prefix(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the items whose keys start with `prefix`, with the prefix removed."""
    return {
        key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)
    }


@cache
def _load_bundled_settings(
    kind: Literal["preset", "protocol"], name: str, benchmark: str | None
) -> dict[str, Any]:
    files = {file.stem: file for file in sorted((WORKFLOW / f"{kind}s").glob("*.yaml"))}
    if name not in files:
        raise build_unknown_name_error(kind, name, files)
    values = yaml_io.read_settings(files[name])
    common_values = {key: value for key, value in values.items() if not key.startswith("for.")}
    return common_values | _select_prefix(values, f"for.{benchmark}.")


@custom.cache
def _build_schema() -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the types and the defaults of all settings, by dotted key."""
    kinds, defaults = {}, {}

    def add_section(section: Any, prefix: str) -> None:
        for attribute in fields(section):
            if is_dataclass(attribute.type):
                add_section(attribute.type, f"{prefix}{attribute.name}.")
            elif attribute.name not in ("values", "user_values", "directory"):
                key = prefix + attribute.name
                kinds[key], defaults[key] = attribute.type, attribute.default

    add_section(Settings, "")
    stages = {
        "stage1": registry.list_plugins("labeller"),
        "stage2": registry.list_plugins("method"),
    }
    for stage, plugins in stages.items():
        for name, plugin in plugins.items():
            for option, kind in plugin.option_types.items():
                key = f"{stage}.{name}.{option}"
                kinds[key], defaults[key] = kind, plugin.defaults[option]
    return kinds, defaults


def _build_section(section: Any, values: dict[str, Any], prefix: str = "") -> Any:
    arguments = {
        attribute.name: _build_section(attribute.type, values, f"{prefix}{attribute.name}.")
        if is_dataclass(attribute.type)
        else values[prefix + attribute.name]
        for attribute in fields(section)
    }
    return section(**arguments)
