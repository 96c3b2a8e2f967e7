"""The distributions from which a random search samples settings."""

import ast
import math
from dataclasses import dataclass
from typing import Any, Protocol

from redomain.errors import RedomainError


class RandomSource(Protocol):
    """A generator such as `random.Random` or NumPy's `Generator`."""

    def random(self) -> float:
        """Return a uniform number in [0, 1)."""


@dataclass(frozen=True)
class Uniform:
    """A float that is uniform between `low` and `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError("low and high must be finite, with low below high")

    def sample(self, rng: RandomSource) -> float:
        """Draw one value, using one number from `rng`."""
        return self.low + rng.random() * (self.high - self.low)

    def list_extremes(self) -> tuple[Any, ...]:
        """Return the values to validate: a setting that accepts these accepts every sample."""
        return self.low, self.high


@dataclass(frozen=True)
class LogUniform(Uniform):
    """A float between `low` and `high` whose logarithm is uniform."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low <= 0:
            raise ValueError("low must be above 0, since it is a value and not an exponent")

    def sample(self, rng: RandomSource) -> float:
        return min(self.high, self.low * (self.high / self.low) ** rng.random())


@dataclass(frozen=True)
class PowerOfTwo(Uniform):
    """The integer ⌊2^u⌋, where the exponent u is uniform between `low` and `high`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low < 0 or self.high > 31:
            raise ValueError("low and high are exponents, and must be from 0 to 31")

    def sample(self, rng: RandomSource) -> int:
        return int(2 ** super().sample(rng))

    def list_extremes(self) -> tuple[Any, ...]:
        return int(2**self.low), int(2**self.high)


@dataclass(frozen=True, init=False, repr=False)
class Choice:
    """One of `values`, each with the same probability."""

    values: tuple[Any, ...]

    def __init__(self, *values: Any) -> None:
        if not values:
            raise ValueError("it needs at least one value")
        object.__setattr__(self, "values", values)

    def __repr__(self) -> str:
        return f"Choice({', '.join(map(repr, self.values))})"

    def sample(self, rng: RandomSource) -> Any:
        """Draw one value, using one number from `rng`."""
        return self.values[int(rng.random() * len(self.values))]

    def list_extremes(self) -> tuple[Any, ...]:
        """Return the values to validate: a setting that accepts these accepts every sample."""
        return self.values


Distribution = Uniform | Choice
_CLASSES = {kind.__name__: kind for kind in (LogUniform, Uniform, PowerOfTwo, Choice)}


def parse_distribution(text: str) -> Distribution:
    """Parse a call with literal arguments, such as `LogUniform(1e-5, 1e-3)`, without running it.

    It is the inverse of `repr`.

    Raises:
        RedomainError: `text` is not such a call, or its arguments are invalid.
    """
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if not isinstance(call, ast.Call) or ast.unparse(call.func) not in _CLASSES:
            raise SyntaxError
        arguments = [ast.literal_eval(argument) for argument in call.args]
        keywords = {str(item.arg): ast.literal_eval(item.value) for item in call.keywords}
    except SyntaxError, ValueError:
        raise RedomainError(
            f"{text!r} is not a distribution. Call one of {', '.join(_CLASSES)} with literal "
            "arguments, as in LogUniform(1e-3, 0.1)."
        ) from None
    try:
        return _CLASSES[ast.unparse(call.func)](*arguments, **keywords)
    except TypeError:
        raise RedomainError(
            f"{text} has invalid arguments. Choice takes its values, and the other distributions "
            "take two numbers, low and high."
        ) from None
    except ValueError as error:
        raise RedomainError(f"{text} is invalid: {error}.") from None
