"""The feature cache, and training on it with a frozen backbone."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import redomain
from helpers import TINY_SETTINGS, have_equal_weights
from redomain.artifacts.job_keys import FeatureSource
from redomain.batching.batches import DeviceImages
from redomain.config import registry
from redomain.config.settings import resolve_settings
from redomain.engine import feature_cache
from redomain.engine.feature_cache import FeatureCache
from redomain.engine.stage_statistics import build_frozen_backbone
from redomain.nn.adapter import Adapter
from redomain.nn.backbones import Backbone
from redomain.planning.plan import Plan

FROZEN = TINY_SETTINGS | {"train.freeze_backbone": True, "train.precision": "fp32"}
SOURCE = FeatureSource("small_cnn", "pretrained", 24)
METHODS = registry.list_plugins("method")


@pytest.fixture
def batch_sizes(tmp_path, monkeypatch):
    """Start with an empty cache, and record the number of images in each computed batch."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sizes, compute_batch = [], feature_cache._compute_batch

    def record_batch(recorder, images, indices):
        sizes.append(len(indices))
        return compute_batch(recorder, images, indices)

    monkeypatch.setattr(feature_cache, "_compute_batch", record_batch)
    return sizes


@pytest.fixture
def weights(tmp_path):
    torch.manual_seed(1)
    state = Backbone("small_cnn", 24).network.state_dict()
    file = tmp_path / "weights" / "cnn.safetensors"
    file.parent.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, file)
    return file


def test_only_new_images_are_computed_and_features_equal_the_backbones(pixels, batch_sizes):
    cache = FeatureCache(SOURCE, resolve_settings(FROZEN))
    cache.fill(pixels.select(np.arange(0, 90, 3)))
    features = cache.load_embeddings(pixels)
    FeatureCache(SOURCE, resolve_settings(FROZEN)).fill(pixels)
    assert sum(batch_sizes) == len(pixels)
    images = DeviceImages(pixels, 24, torch.device("cpu")).load_plain(np.arange(90))
    backbone = build_frozen_backbone("small_cnn", 24, None).eval()
    torch.testing.assert_close(features, backbone(images))

    shutil.rmtree(cache.directory)  # other batches give the same bits
    assert torch.equal(features, FeatureCache(SOURCE, cache.settings).load_embeddings(pixels))


def test_weights_size_and_precision_each_have_their_own_cache(weights):
    settings = resolve_settings(FROZEN)
    caches = [
        FeatureCache(SOURCE, settings),
        FeatureCache(SOURCE._replace(weights=str(weights)), settings),
        FeatureCache(SOURCE._replace(image_size=32), settings),
        FeatureCache(SOURCE, resolve_settings({"train.precision": "bf16"})),
    ]
    assert len({cache.directory for cache in caches}) == 4


def test_a_truncated_shard_is_computed_again(pixels, batch_sizes):
    cache = FeatureCache(SOURCE, resolve_settings(FROZEN))
    expected = cache.load_embeddings(pixels)
    (shard,) = cache.directory.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-100])
    assert torch.equal(FeatureCache(SOURCE, cache.settings).load_embeddings(pixels), expected)


def test_labellers_and_training_share_features_and_never_read_the_target(
    prepared, split, tmp_path, batch_sizes
):
    for labeller in ("style", "htcl"):
        labels = redomain.labels(
            prepared, tmp_path / f"{labeller}.parquet", labeller, split=split, settings=FROZEN
        )
    first = redomain.train(prepared, tmp_path / "first", split, labels, "htcl", FROZEN)
    assert sum(batch_sizes) == 60
    redomain.features(prepared, tmp_path / "features.json", settings=FROZEN)
    assert sum(batch_sizes) == 90
    second = redomain.train(prepared, tmp_path / "second", split, labels, "htcl", FROZEN)
    assert have_equal_weights(first, second)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_on_features_or_is_refused_by_name(method, prepared, split, tmp_path):
    if METHODS[method].constants.get("NEEDS_IMAGES"):
        with pytest.raises(redomain.RedomainError, match=f"{method} needs pixels"):
            Plan(resolve_settings(FROZEN, {"methods": [method]}), False).get_rows("table1")
        return
    model = redomain.train(prepared, tmp_path / "model", split, None, method, FROZEN)
    assert load_file(model)["backbone.up.weight"].any()


def test_the_model_refers_to_its_weights_and_predicts_as_it_was_scored(
    prepared, images, split, tmp_path, weights
):
    settings = FROZEN | {"train.weights": weights, "train.steps": 40}
    model = redomain.train(prepared, tmp_path / "model", split, settings=settings)
    assert not any("network" in name for name in load_file(model))
    rows = redomain.predict(model, images / "red")
    accuracy = 100 * (rows["path"].str.split("/").str[0] == rows["prediction"]).mean()
    assert redomain.evaluate(model, prepared, split=split)["accuracy"] == pytest.approx(accuracy)

    moved = shutil.copy(model, weights.parent.parent.parent / f"{tmp_path.name}.safetensors")
    with pytest.raises(redomain.RedomainError, match=r"needs the weights of small_cnn.*Put them"):
        redomain.predict(moved, images / "red")
    beside_weights = shutil.copy(model, weights.parent)
    assert redomain.predict(beside_weights, images / "red").equals(rows)


def test_random_weights_are_stored_in_the_model(images, tmp_path):
    model = redomain.fit(images, tmp_path / "model", "erm", settings=FROZEN | {"train.steps": 80})
    assert any("network" in name for name in load_file(model))
    assert redomain.evaluate(model, images)["accuracy"] > 50


def test_a_folded_adapter_gives_the_same_logits():
    torch.manual_seed(0)
    adapter, classifier, features = Adapter(8), torch.nn.Linear(8, 3), torch.randn(20, 8) + 2
    adapter.fit_standardisation(features)
    torch.nn.init.normal_(adapter.up.weight, std=0.1)
    weight, bias = adapter.fold_into(classifier)
    torch.testing.assert_close(features @ weight.T + bias, classifier(adapter(features)))
