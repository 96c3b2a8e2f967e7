"""The distributions of a method's random search, and the seeded settings of each trial."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from redomain.config import registry
from redomain.config.distributions import (
    Choice,
    Distribution,
    LogUniform,
    PowerOfTwo,
    parse_distribution,
)
from redomain.config.settings import SEARCH_SPACE_PREFIX, Settings, Train

# With `search.drop_early`, each trial first runs for 1/6 of the steps, and 1/6 of them in full.
REDUCTION_FACTOR = 6
_MIN_SCREENING_VALIDATE_EVERY = 0.2


@dataclass(frozen=True)
class Trial:
    """One draw of a random search.

    Attributes:
        index: The number of the trial. Trial 0 has the run's own settings.
        values: The value of each searched setting, by dotted key.
        is_screening: Whether this is the trial's shortened run, for `search.drop_early`.
    """

    index: int
    values: dict[str, Any]
    is_screening: bool = False

    def build_overrides(self, train: Train) -> dict[str, Any]:
        """Return the settings in which the trial's training differs from the run's `train`."""
        if not self.is_screening:
            return self.values
        key = "train.epochs" if train.epochs else "train.steps"
        length = self.values.get(key, train.epochs or train.steps)
        return self.values | {
            key: math.ceil(length / REDUCTION_FACTOR),
            "train.validate_every": max(train.validate_every, _MIN_SCREENING_VALIDATE_EVERY),
        }


def build_search_space(settings: Settings, method: str) -> dict[str, Distribution]:
    """Return the distribution of each setting that a search of `method` varies, by dotted key.

    `search.space` overrides the shared distributions and the method's `SEARCH_SPACE`. A setting
    that the user, table or row sets keeps that value, unless they also put it in `search.space`.
    """
    option_prefix = f"stage2.{method}."
    space = _build_shared_space(settings.train) | {
        option_prefix + option: distribution
        for option, distribution in registry.find_plugin("method", method).search_space.items()
    }
    for key, text in settings.values.items():
        if key.startswith((f"{SEARCH_SPACE_PREFIX}train.", SEARCH_SPACE_PREFIX + option_prefix)):
            space[key.removeprefix(SEARCH_SPACE_PREFIX)] = parse_distribution(text)
    given = settings.user_values
    return {
        key: distribution
        for key, distribution in space.items()
        if key not in given or SEARCH_SPACE_PREFIX + key in given
    }


def _build_shared_space(train: Train) -> dict[str, Distribution]:
    """Return DomainBed's distributions, scaled from its defaults (5e-5 and 32) to `train`'s."""
    exponent = round(math.log2(train.batch_size), 3)
    return {
        "train.lr": LogUniform(_round_value(train.lr / 5), _round_value(train.lr * 2 * 10**0.5)),
        "train.weight_decay": LogUniform(1e-6, 1e-2),
        "train.batch_size": PowerOfTwo(max(1, round(exponent - 2, 3)), round(exponent + 0.5, 3)),
        "train.dropout": Choice(0.0, 0.1, 0.5),
    }


def list_trials(settings: Settings, space: Mapping[str, Distribution], seed: int) -> list[Trial]:
    """Return the `search.trial_count` trials of a run with `seed`.

    Each value has its own generator. It therefore depends neither on the trial count nor on the
    other keys of `space`, and all methods and targets get the same `train.*` values.
    """
    trials = [Trial(0, {key: settings.values[key] for key in space})]
    for index in range(1, settings.search.trial_count if space else 1):
        values = {key: _sample_value(space[key], Random(f"{seed} {index} {key}")) for key in space}
        trials.append(Trial(index, values))
    return trials


def count_finalists(trial_count: int) -> int:
    """Return the number of trials that `search.drop_early` trains in full."""
    return max(1, trial_count // REDUCTION_FACTOR)


def _sample_value(distribution: Distribution, rng: Random) -> Any:
    value = distribution.sample(rng)
    if isinstance(distribution, Choice | PowerOfTwo):
        return value
    return min(max(_round_value(value), distribution.low), distribution.high)


def _round_value(value: float) -> float:
    """Keep three significant digits, so that a job key does not depend on the platform's `pow`."""
    return float(f"{value:.3g}")
