"""A run's predictions, as stored under the key `predictions` of its scores file.

Each column is dictionary-encoded, with its indices in one string. A JSON parser reads that about
as fast as it copies it, so tables pay only for the columns that they use.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

MAX_COLUMN_VALUES = 1000  # a metadata column with more distinct values is not stored


class EncodedColumn(TypedDict):
    """A column of strings: its distinct `values`, and each row's index, separated by spaces."""

    values: list[str]
    indices: str


class StoredPredictions(TypedDict):
    """What a table needs in order to compute any grouping of one run."""

    prediction: EncodedColumn  # of each target image, in the order of the split file
    columns: dict[str, EncodedColumn]  # the class, domain and metadata of those images
    training_columns: dict[str, EncodedColumn]  # their distinct rows among the training images
    training_counts: str  # the number of training images per distinct row


def encode_predictions(
    predictions: Sequence[str],
    columns: Mapping[str, Sequence[str]],
    training_columns: Mapping[str, Sequence[str]],
) -> StoredPredictions:
    """Encode the target's `predictions` and `columns`, and count the rows of `training_columns`."""
    names = [
        name
        for name, values in columns.items()
        if name in ("class_name", "domain") or len(set(values)) <= MAX_COLUMN_VALUES
    ]
    counts = Counter(zip(*(training_columns[name] for name in names), strict=True))
    return {
        "prediction": _encode_column(predictions),
        "columns": {name: _encode_column(columns[name]) for name in names},
        "training_columns": {
            name: _encode_column([row[index] for row in counts]) for index, name in enumerate(names)
        },
        "training_counts": " ".join(map(str, counts.values())),
    }


def decode_column(column: EncodedColumn) -> list[str]:
    """Return the value of each row."""
    values = column["values"]
    return [values[index] for index in map(int, column["indices"].split())]


def decode_rows(
    columns: Mapping[str, EncodedColumn], names: Sequence[str]
) -> Iterator[tuple[str, ...]]:
    """Yield each row's values of the columns `names`."""
    return zip(*(decode_column(columns[name]) for name in names), strict=True)


def count_training_images(
    stored: StoredPredictions, names: Sequence[str]
) -> Counter[tuple[str, ...]]:
    """Count the training images by their values of the columns `names`."""
    counts: Counter[tuple[str, ...]] = Counter()
    rows = decode_rows(stored["training_columns"], names)
    for row, count in zip(rows, stored["training_counts"].split(), strict=True):
        counts[row] += int(count)
    return counts


def _encode_column(values: Sequence[str]) -> EncodedColumn:
    indices = {value: str(index) for index, value in enumerate(sorted(set(values)))}
    return {"values": list(indices), "indices": " ".join(map(indices.__getitem__, values))}
