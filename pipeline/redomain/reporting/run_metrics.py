"""Reads one metric of a run from its scores, or computes it from the stored predictions."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import cast

from redomain.artifacts import stored_predictions
from redomain.artifacts.header_types import Scores
from redomain.artifacts.stored_predictions import MAX_COLUMN_VALUES, StoredPredictions
from redomain.engine.groups import (
    MINORITY_COLUMN,
    Group,
    GroupKey,
    compute_groups,
    find_column,
    find_marked_groups,
    find_underrepresented_groups,
    resolve_group_columns,
    summarise_groups,
)
from redomain.errors import RedomainError

GROUP_METRICS = (
    "minority_accuracy",
    "majority_accuracy",
    "mean_group_accuracy",
    "worst_group_accuracy",
)
METRIC_DESCRIPTIONS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "minority_accuracy": "minority accuracy",
    "worst_group_accuracy": "worst-group accuracy",
}


class RunMetrics:
    """The metrics of the run with these `scores`, with groups as the setting `group_by` defines."""

    def __init__(self, scores: Scores, group_by: Sequence[str]) -> None:
        self._scores, self._group_by = scores, group_by

    def get_value(self, metric: str) -> float | None:
        """Return one of `GROUP_METRICS`, or a key of the scores. None if it has no group."""
        if metric in GROUP_METRICS:
            return self._group_summary[metric]
        key = "target_accuracy" if metric == "accuracy" else metric
        return cast(Mapping[str, float], self._scores)[key]

    @cached_property
    def group_columns(self) -> list[str]:
        """The names of the columns that define the groups."""
        try:
            return resolve_group_columns(self._group_by, self._predictions["columns"])
        except RedomainError as error:
            raise RedomainError(
                f"{error} Tables cannot use a column with over {MAX_COLUMN_VALUES:,} values."
            ) from None

    @cached_property
    def groups(self) -> dict[GroupKey, Group]:
        """The target's groups."""
        predictions = stored_predictions.decode_column(self._predictions["prediction"])
        keys = self._decode_keys()
        is_correct = (key[0] == name for key, name in zip(keys, predictions, strict=True))
        return compute_groups(keys, is_correct)

    @cached_property
    def marked_groups(self) -> set[GroupKey] | None:
        """The groups that the column `is_minority` marks, or None if it does not define any."""
        if not (name := find_column(MINORITY_COLUMN, self._predictions["columns"])):
            return None
        marks = stored_predictions.decode_column(self._predictions["columns"][name])
        return find_marked_groups(self._decode_keys(), marks)

    @property
    def _predictions(self) -> StoredPredictions:
        return self._scores["predictions"]

    def _decode_keys(self) -> list[GroupKey]:  # not cached, since a table holds hundreds of runs
        return list(
            stored_predictions.decode_rows(self._predictions["columns"], self.group_columns)
        )

    @cached_property
    def _group_summary(self) -> dict[str, float | None]:
        if (minority_keys := self.marked_groups) is None:
            counts = stored_predictions.count_training_images(self._predictions, self.group_columns)
            minority_keys = find_underrepresented_groups(self.groups, counts)
        return summarise_groups(self.groups, minority_keys)
