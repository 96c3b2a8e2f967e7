"""The files of a search's trials: a small record of each, and the models that may be selected."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from redomain.artifacts import headers
from redomain.artifacts.hashing import compute_digest
from redomain.artifacts.header_types import TrialRecord
from redomain.config.search_space import Trial

RECORD_PATTERN = "results/trials/{name}.json"
# As deep as results/models, because a model's header may hold a relative path.
MODEL_PATTERN = "results/trial_models/{name}.safetensors"


@dataclass(frozen=True)
class TrialFiles:
    """Names the files of one run's trials, relative to the workflow directory.

    Attributes:
        prefix: A readable name that ends in the key of everything but the trial's settings.
        default_model: The model of the run without a search, which trial 0 shares.
    """

    prefix: str
    default_model: Path

    def get_record_file(self, trial: Trial) -> Path:
        """Return the JSON file of `trial`, which exists exactly when the trial is done."""
        return Path(RECORD_PATTERN.format(name=self._build_name(trial)))

    def get_model_file(self, trial: Trial) -> Path:
        """Return the file of the model that `trial` trains on all source domains."""
        if trial.index == 0 and not trial.is_screening:
            return self.default_model
        return Path(MODEL_PATTERN.format(name=self._build_name(trial)))

    def read_record(self, trial: Trial) -> TrialRecord | None:
        """Return the record of `trial`, or None if it is not done."""
        if not (file := self.get_record_file(trial)).exists():
            return None
        return headers.parse_header(file, "trial", file.read_bytes())

    def _build_name(self, trial: Trial) -> str:
        label = f"{'screening' if trial.is_screening else 'trial'}_{trial.index}"
        return f"{self.prefix}-{label}-{compute_digest(trial.values)}"


def rank_trials(records: Iterable[TrialRecord]) -> list[int]:
    """Return the indices of the trials that did not diverge, best first.

    Equal accuracies are ordered by validation loss, and then by index.
    """

    def get_sort_key(record: TrialRecord) -> tuple[float, ...]:
        loss = record["val_loss"]
        return (
            -(record["oracle_accuracy"] or 0),
            -(record["val_accuracy"] or 0),
            math.inf if loss is None else loss,
            record["trial"],
        )

    finished = (record for record in records if not record["is_diverged"])
    return [record["trial"] for record in sorted(finished, key=get_sort_key)]
