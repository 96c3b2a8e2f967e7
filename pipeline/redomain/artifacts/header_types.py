"""The type of each stored header. Fields that a file of its version may lack are `NotRequired`."""

from collections.abc import Sequence
from typing import Any, NotRequired, Required, TypedDict

from redomain.artifacts.stored_predictions import StoredPredictions

type JsonObject = dict[str, Any]  # an object without a fixed set of fields
type Options = dict[str, Any]  # settings by name, whose types depend on the plugin


class FormatFields(TypedDict):
    """The fields that writing adds to every header."""

    format: NotRequired[str]
    format_version: NotRequired[int]


class SamplesHeader(FormatFields):
    """The header of samples.parquet, and of the metadata file beside it."""

    preset: str
    image_size: int
    benchmark: str | None
    data_fingerprint: str
    source: str  # the digest of the code that decoded the images
    skipped: NotRequired[dict[str, str]]  # the reason for each unreadable path
    flat: NotRequired[list[str]]
    data: NotRequired[str]
    metadata_fingerprint: NotRequired[str | None]
    near_duplicates: NotRequired[bool]


class SplitProvenance(TypedDict):
    """The inputs of a split."""

    target: str | None
    seed: int
    settings: NotRequired[Options]
    data_fingerprint: NotRequired[str]
    folds_sha256: NotRequired[str | None]


class SplitHeader(FormatFields, SplitProvenance):
    """The header of a split."""

    rule: str
    val_share: float
    skipped: dict[str, str]
    near_duplicates: NotRequired[bool]
    duplicate_counts: NotRequired[dict[str, int]]
    dropped_domains: NotRequired[list[str]]


class AccuracyChange(TypedDict):
    """Cross-validated accuracy in percent, without and with the correction for a shortcut."""

    plain: float
    corrected: float


class ShortcutFinding(TypedDict, total=False):
    """The `shortcut` field of labels and models. Without a shortcut, it has only `found`."""

    found: Required[bool]
    strength: float  # of the class that follows the domains most closely, from 0 to 1
    classes: dict[str, float]  # the strength of each class that follows them
    minority_images: int
    minority_accuracy: AccuracyChange
    majority_accuracy: AccuracyChange


class CandidateRecord(TypedDict):
    """A division that a labeller evaluated."""

    origin: str
    H: float | None
    score: float | None
    sizes: list[int]
    chosen: bool


class LabelsHeader(FormatFields, total=False):
    """The header of a labels file. A user's own file has only `labeller`, which is its name."""

    labeller: Required[str]
    identity: str  # the job key
    seed: int
    preset: str
    settings: Options
    data: str  # relative to the file
    data_fingerprint: str
    candidates: list[CandidateRecord]
    changed_domain_percent: float | None
    note: str | None
    skipped: dict[str, str]
    shortcut: ShortcutFinding
    has_classes: bool  # written only if it is False


class DomainClassifierHeader(TypedDict):
    """How the input features of a labels file's domain classifier are computed."""

    domains: list[int] | list[str]
    source: Options  # the fields of a `FeatureSource`
    weights_fingerprint: str
    image_size: int  # of decoding
    preprocessing: Options


class CalibrationHeader(TypedDict):
    """The `calibration` field of a model's header."""

    temperature: float
    ood_threshold: float
    validation_images: int


class FrozenBackboneHeader(TypedDict):
    """The `frozen_backbone` field of a model's header."""

    width: int
    weights: str  # "pretrained", "random", or a path relative to the model's directory
    sha256: str | None  # None for random weights


class SplitRule(TypedDict):
    """How a model's validation images were chosen."""

    rule: str
    val_share: float


class TrialRecord(FormatFields):
    """The result of one trial. Accuracies are in percent, and None if it diverged."""

    trial: int
    settings: Options
    is_diverged: bool
    val_accuracy: float | None  # on the sources; under leave_one_domain_out, on the left-out ones
    val_loss: float | None
    oracle_accuracy: float | None  # on the target, only under `search.selection=oracle`
    steps: int  # of all its trainings
    train_seconds: float


class SearchSummary(TypedDict):
    """The `search` field of a model that a random search selected."""

    selection: str
    selected_trial: int
    trials: list[TrialRecord]  # those that trained in full
    screening: list[TrialRecord]  # empty without `search.drop_early`


class TrainingRecord(TypedDict, total=False):
    """The fields that the trainer contributes to a model's header."""

    steps: int
    selected_steps: Sequence[int]  # the first and the last
    train_seconds: float
    idle_steps: dict[str, int]
    history: list[dict[str, float]]


class RunFields(FormatFields, TrainingRecord, total=False):
    """The description of a training, which a model and its scores on a split both hold."""

    identity: str  # the job key
    method: str
    options: Options
    train: Options
    split: SplitRule
    split_settings: Options | None
    target: str | None
    seed: int
    domains: int
    labeller: str
    labeller_settings: Options | None
    changed_domain_percent: float | None
    shortcut: ShortcutFinding | None
    data_fingerprint: str
    image_fingerprint: str
    class_fingerprint: str
    domain_fingerprint: str
    skipped: dict[str, str]
    preprocessing: Options
    frozen_backbone: FrozenBackboneHeader
    device: str
    dtype: str
    versions: dict[str, str]
    training_key: str  # as `identity`, but equal for labellers that assign the same domains
    final_validation: dict[str, float]  # the saved weights' `loss` and `accuracy`
    search: SearchSummary


class ModelHeader(RunFields):
    """The header of a model."""

    classes: list[str]
    calibration: NotRequired[CalibrationHeader]  # only in a model without a target


class Metrics(TypedDict):
    """The classification metrics of a set of images, in percent."""

    images: int
    accuracy: float
    accuracy_interval: NotRequired[list[float]]
    balanced_accuracy: float
    macro_f1: NotRequired[float]
    calibration_error: NotRequired[float]
    accuracy_by_class: dict[str, float]
    accuracy_by_domain: dict[str, float]
    worst_domain: str | None  # None if the images have no domains
    worst_domain_accuracy: float | None
    confusion: dict[str, dict[str, int]]  # image counts by true class, then by predicted class


class GroupRecord(TypedDict):
    """The size and accuracy of one group."""

    group: dict[str, str]  # the value of each grouping column
    images: int
    accuracy: float


class GroupMetrics(TypedDict, total=False):
    """The fields that `group_by` adds to the scores."""

    groups: list[GroupRecord]
    mean_group_accuracy: float
    worst_group_accuracy: float
    accuracy_by_column: dict[str, dict[str, float]]


class CurvePoint(TypedDict):
    """The accuracies of one snapshot. A diagnostic: the model was selected without it."""

    step: int
    val_accuracy: float
    target_accuracy: float


class ScoresProvenance(TypedDict, total=False):
    """The inputs of an evaluation."""

    model_identity: str
    scored_data_fingerprint: str
    is_split: bool
    group_by: list[str]


class Scores(RunFields, Metrics, GroupMetrics, ScoresProvenance, total=False):
    """A scores file. Accuracies are in percent."""

    unknown_classes: list[str]
    # Only with a split, as are all `RunFields` but `skipped`:
    target_accuracy: float
    val_accuracy: float
    val_accuracy_by_domain: dict[str, float]
    duplicate_counts: dict[str, int]
    dropped_domains: list[str]
    predictions: StoredPredictions
    diagnostic_target_curve: list[CurvePoint]  # only with `train.keep_snapshots`
    # Only without a split:
    scored_split: str | None
    seen_in_training: int
    ood_images: int | None  # None if the model has no calibration


class ExportConfig(FormatFields):
    """redomain's fields in an export's config.json."""

    label_names: list[str]
    num_classes: int
    preprocessing: Options
    method: str
    backbone: str
    calibration: NotRequired[JsonObject]


HEADER_TYPES: dict[str, type] = {
    "samples": SamplesHeader,
    "metadata": SamplesHeader,
    "split": SplitHeader,
    "labels": LabelsHeader,
    "model": ModelHeader,
    "trial": TrialRecord,
    "scores": Scores,
    "export": ExportConfig,
}
