"""Opt-in: REDOMAIN_PACS is a directory of all or some PACS images. Needs pretrained weights."""

import os

import pytest

import redomain
from redomain.config import registry

PACS = os.environ.get("REDOMAIN_PACS")
pytestmark = pytest.mark.skipif(not PACS, reason="REDOMAIN_PACS is not set")
SETTINGS = {"train.steps": 40, "train.validate_every": 0.25, "stage1.htcl.rounds": 2}
SLOW_CONVERGING_METHODS = (
    "arm",
    "cad",
    "coral",
    "dann",
    "disetg",
    "irm",
    "rsc",
)  # these use the preset's step count


@pytest.fixture(scope="module")
def fold(tmp_path_factory):
    data = redomain.prepare(PACS, tmp_path_factory.mktemp("prepared"))
    return data, redomain.split(data, data / "split", "photo")


@pytest.mark.parametrize("method", registry.list_plugins("method"))
def test_method_learns_from_real_images(fold, tmp_path, method):
    (data, split), labeller = fold, "htcl" if method == "htcl" else "given"
    labels = redomain.labels(data, tmp_path / "labels", labeller, split=split, settings=SETTINGS)
    settings = None if method in SLOW_CONVERGING_METHODS else SETTINGS
    model = redomain.train(data, tmp_path / "model", split, labels, method, settings)
    assert redomain.evaluate(model, data, split=split)["target_accuracy"] > 40  # chance is 14
