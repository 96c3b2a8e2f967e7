"""Reduces a column of any type to a few ordered categories, to group or colour images by."""

import numpy as np
import pandas as pd

_OTHER_VALUES, _EMPTY_VALUE = "(other)", "(empty)"
_MAX_OTHER_FRACTION = 0.8


def bin_columns(columns: pd.DataFrame, max_count: int) -> pd.DataFrame:
    """Apply `bin_values`, and drop the constant columns and those that are like identifiers."""
    binned = {name: bin_values(columns[name], max_count) for name in columns}
    return pd.DataFrame(
        {
            name: values
            for name, values in binned.items()
            if values.nunique() > 1 and values.eq(_OTHER_VALUES).mean() <= _MAX_OTHER_FRACTION
        },
        columns.index,
    )


def bin_values(values: pd.Series, max_count: int) -> pd.Series:
    """Return `values` as ordered categories: at most `max_count`, and one for empty cells.

    If there are more, numbers fall into quantile ranges, and the rarest texts become "(other)".
    """
    texts = values.astype("string").fillna("").replace("", _EMPTY_VALUE)
    counts = texts[texts != _EMPTY_VALUE].value_counts()
    numbers = pd.to_numeric(texts, errors="coerce").astype(float)
    is_finite = np.isfinite(numbers)
    if is_finite.sum() != counts.sum():
        if len(counts) > max_count:
            is_kept = texts.isin([*counts.index[: max_count - 1], _EMPTY_VALUE])
            texts = texts.where(is_kept, _OTHER_VALUES)
        return texts.astype(pd.CategoricalDtype(sorted(set(texts)), ordered=True))
    if len(counts) > max_count:
        bins = np.ceil(numbers.rank(pct=True) * min(max_count, 5))
        lows, highs = (texts.loc[numbers.groupby(bins).agg(f)] for f in ("idxmin", "idxmax"))
        names = [f"{low} to {high}" for low, high in zip(lows, highs, strict=True)]
        texts = bins.map(dict(zip(bins[lows.index], names, strict=True))).fillna(_EMPTY_VALUE)
    return texts.astype(pd.CategoricalDtype(texts.loc[numbers.sort_values().index].unique(), True))
