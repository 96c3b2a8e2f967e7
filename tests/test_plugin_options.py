"""List-valued options and search spaces, as the registry parses them."""

import random

import numpy as np
import pytest

from redomain import RedomainError
from redomain.config import registry
from redomain.config.distributions import Choice, parse_distribution
from redomain.config.settings import resolve_settings


@pytest.fixture
def write_method(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom").mkdir()

    def write(options, search_space="{}"):
        (tmp_path / "custom/mine.py").write_text(
            f"SEARCH_SPACE = {search_space}\n"
            f"class Mine:\n    def __init__(self, task, *, {options}): ...\n"
        )
        resolve_settings()  # refreshes the registry
        return registry.find_plugin("method", "mine")

    return write


@pytest.mark.parametrize("annotation", ["tuple[PositiveInt, ...]", "list[PositiveInt]"])
def test_list_option_keeps_order_and_duplicates(write_method, annotation):
    assert write_method(f"widths: {annotation} = [8, 8]").defaults == {"widths": (8, 8)}
    for value in ("4, 2,4", [4, 2.0, "4"]):
        settings = resolve_settings({"stage2.mine.widths": value})
        assert settings.get_options("stage2", "mine") == {"widths": (4, 2, 4)}
    with pytest.raises(RedomainError, match=r"stage2\.mine\.widths is '0'"):
        resolve_settings({"stage2.mine.widths": "4,0"})


def test_custom_search_space_is_parsed(write_method):
    plugin = write_method("sizes: list[int] = (1,)", '{"sizes": Choice((1,), (2, 3))}')
    assert plugin.search_space == {"sizes": Choice((1,), (2, 3))}


@pytest.mark.parametrize(
    ("search_space", "message"),
    [
        ("dict(share=Choice(1))", "must be a dict literal"),
        ('{"shar": Choice(1)}', "Did you mean 'share'"),
        ('{"share": [0.1, 0.2]}', "is not a distribution"),
        ('{"share": Uniform(0, HIGH)}', "is not a distribution"),
        ('{"share": Uniform(0)}', "take two numbers"),
        ('{"share": Uniform(1, 0)}', "low below high"),
        ('{"share": LogUniform(-3, -1)}', "not an exponent"),
        ('{"share": Uniform(0, 2)}', "from 0 to 1"),
        ('{"share": Choice()}', "at least one value"),
        ('{"count": Uniform(1, 9)}', "PowerOfTwo for an integer"),
    ],
)
def test_invalid_search_space_names_file_and_remedy(write_method, search_space, message):
    with pytest.raises(RedomainError, match=rf"mine\.py, line 1: .*{message}"):
        write_method("share: UnitInterval = 0.5, count: PositiveInt = 2", search_space)


@pytest.mark.parametrize(
    ("text", "transform"),
    [
        ("LogUniform(1e-6, 1e-2)", lambda u: 10 ** (-6 + 4 * u)),
        ("Uniform(-1, high=3)", lambda u: 4 * u - 1),
        ("PowerOfTwo(3, 5.5)", lambda u: np.floor(2 ** (3 + 2.5 * u))),
        ("Choice(0, 0.1, 0.5)", lambda u: np.select([u < 1 / 3, u < 2 / 3], [0, 0.1], 0.5)),
    ],
)
def test_samples_match_inverse_transform(text, transform):
    distribution, rng, reference_rng = parse_distribution(text), random.Random(0), random.Random(0)
    expected = transform(np.array([reference_rng.random() for _ in range(200)]))
    assert [distribution.sample(rng) for _ in range(200)] == pytest.approx(expected)
    assert parse_distribution(repr(distribution)) == distribution
