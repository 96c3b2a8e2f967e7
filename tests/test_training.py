"""Both training stages, through the Python API."""

import json
import re
import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import redomain
from helpers import (
    CHECKPOINT_EVERY_STEP,
    TINY_SETTINGS,
    have_equal_weights,
    interrupt_at,
    make_images,
    read_parquet_header,
)
from redomain import RedomainError
from redomain.config import registry
from redomain.engine import devices, model_io
from redomain.engine.trainer import Trainer

METHODS = list(registry.list_plugins("method"))
# Not among any table's default rows. Most of their end-to-end tests are slow tests.
STATEFUL_BASELINES = {"diwa", "erm_plus_plus", "fishr", "mmld"}
FURTHER_BASELINES = STATEFUL_BASELINES | {
    "eqrm",
    "fish",
    "jigen",
    "miro",
    "mixstyle",
    "sagm",
    "sd",
    "selfreg",
}


def mark_slow(slow_methods, *arguments):
    """Return a parameter set for each method, marked as slow for `slow_methods`."""
    return [
        pytest.param(method, *arguments, marks=[pytest.mark.slow] * (method in slow_methods))
        for method in METHODS
    ]


@pytest.mark.parametrize("method", mark_slow(FURTHER_BASELINES | {"arm"}))
def test_method_learns_above_chance(prepared, split, tmp_path, method):
    settings = TINY_SETTINGS | {"train.steps": 60, "train.validate_every": 0.1}
    settings["stage2.irm.weight"] = 1  # the default of 100 dominates the loss this early
    model = redomain.train(prepared, tmp_path / "model", split, None, method, settings)
    scores = redomain.evaluate(model, prepared, tmp_path / "scores.json", split)
    assert scores == json.loads((tmp_path / "scores.json").read_text())
    assert min(scores["val_accuracy"], scores["target_accuracy"]) > 60  # chance is 33


@pytest.mark.parametrize(
    "preset",
    [
        "demo",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("laptop", "accurate", "paper")),
    ],
)
def test_method_loss_terms_are_active_in_each_preset(images, split, tmp_path, preset):
    """The preset's batch, weights and schedule, with a small network and few steps."""
    settings = {"preset": preset, "train.backbone": "small_cnn", "train.image_size": 16}
    settings |= {"train.steps": 4, "train.validate_every": 0.5}
    prepared = redomain.prepare(images, tmp_path / "prepared", settings)
    erm_model = redomain.train(prepared, tmp_path / "erm", split, None, "erm", settings)
    # These have no extra loss term, or none on data whose groups are equal in size.
    plain_methods = {"erm", "recommended", "dfr", "group_balance", "logit_adjustment"}
    for method in set(METHODS) - plain_methods:
        if method in FURTHER_BASELINES and preset != "demo":
            continue  # no preset changes their options
        enabled_model = redomain.train(prepared, tmp_path / method, split, None, method, settings)
        # CausIRL's random split may leave one subset empty.
        assert sum(model_io.read_header(enabled_model)["idle_steps"].values()) <= (
            "causirl" in method
        )
        assert not have_equal_weights(enabled_model, erm_model), method
        options = registry.find_plugin("method", method).defaults
        weight_suffixes = ("weight", "step_size", "batch_share", "feature_share")
        for option in (name for name in options if name.endswith(weight_suffixes)):
            disabled_settings = settings | {f"stage2.{method}.{option}": 0}
            disabled_model = redomain.train(
                prepared, tmp_path / f"{method} {option}", split, None, method, disabled_settings
            )
            assert not have_equal_weights(enabled_model, disabled_model), (method, option)
            assert model_io.read_header(disabled_model)["idle_steps"] == {}


def test_target_images_affect_neither_labels_nor_weights(images, tmp_path):
    modified_data = shutil.copytree(images, tmp_path / "other")
    shutil.rmtree(modified_data / "green")
    make_images(modified_data, per_class=7, seed=1, domains=["green"])
    (modified_data / "green/bar").rename(modified_data / "green/a new class")

    labels, models, scores = [], [], []
    for data in (images, modified_data):
        output_directory = tmp_path / f"from {data.name}"
        split = redomain.split(data, output_directory / "split", "green", settings=TINY_SETTINGS)
        labels.append(
            redomain.labels(
                data, output_directory / "labels", "htcl", split=split, settings=TINY_SETTINGS
            )
        )
        models.append(
            redomain.train(
                data, output_directory / "model", split, labels[-1], "htcl", TINY_SETTINGS
            )
        )
        scores.append(redomain.evaluate(models[-1], data, output_directory / "scores", split))
    assert pd.read_parquet(labels[0]).equals(pd.read_parquet(labels[1]))
    assert (
        read_parquet_header(labels[0])["candidates"] == read_parquet_header(labels[1])["candidates"]
    )
    assert have_equal_weights(*models)
    assert scores[1]["target_accuracy"] <= 100 * 2 / 3  # the unseen class is always wrong


def test_seed_determines_weights(prepared, tmp_path):
    models = []
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        split = redomain.split(prepared, tmp_path / f"split{seed}", "red", seed)
        models.append(redomain.train(prepared, tmp_path / name, split, None, "htcl", TINY_SETTINGS))
    assert have_equal_weights(models[0], models[1])
    assert not have_equal_weights(models[0], models[2])


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        *mark_slow(FURTHER_BASELINES - STATEFUL_BASELINES, {}),
        ("erm", {"train.selection": "best"}),
        ("fvd", {"train.selection": "last", "train.optimizer": "sgd", "train.lr_decay_at": 0.5}),
    ],
)
def test_resumed_training_equals_uninterrupted_training(
    prepared, split, tmp_path, monkeypatch, method, changes
):
    arguments = (split, None, method, TINY_SETTINGS | CHECKPOINT_EVERY_STEP | changes)
    uninterrupted = redomain.train(prepared, tmp_path / "unbroken", *arguments)
    executed_steps = interrupt_at(monkeypatch, 11)
    with pytest.raises(KeyboardInterrupt):
        redomain.train(prepared, tmp_path / "resumed", *arguments)
    assert not (tmp_path / "resumed").exists()
    resumed = redomain.train(prepared, tmp_path / "resumed", *arguments)
    assert executed_steps == [*range(11), 10, 11]
    assert have_equal_weights(uninterrupted, resumed)
    assert (
        model_io.read_header(uninterrupted)["history"] == model_io.read_header(resumed)["history"]
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "unbroken"]


@pytest.mark.parametrize(
    ("resumed_dtype", "expected_dtype"),
    [(torch.float32, "float32"), (torch.bfloat16, "bfloat16 and float32")],
)
def test_resumed_run_records_all_devices_and_dtypes(
    prepared, split, tmp_path, monkeypatch, resumed_dtype, expected_dtype
):
    arguments = (
        prepared,
        tmp_path / "model",
        split,
        None,
        "erm",
        TINY_SETTINGS | CHECKPOINT_EVERY_STEP,
    )
    interrupt_at(monkeypatch, 11)
    monkeypatch.setattr(devices, "choose_dtype", lambda *_: torch.float32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    with pytest.raises(KeyboardInterrupt):
        redomain.train(*arguments)
    monkeypatch.setattr(devices, "choose_dtype", lambda *_: resumed_dtype)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    header = model_io.read_header(redomain.train(*arguments))
    assert header["dtype"] == expected_dtype
    assert re.fullmatch(r"\w+ CPU, 4 threads and \w+ CPU, 8 threads", header["device"])


def test_checkpoint_with_different_settings_is_ignored(prepared, split, tmp_path, monkeypatch):
    executed_steps = interrupt_at(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        redomain.train(
            prepared, tmp_path / "model", split, settings=TINY_SETTINGS | CHECKPOINT_EVERY_STEP
        )
    redomain.train(prepared, tmp_path / "model", split, settings=TINY_SETTINGS | {"train.lr": 0.01})
    assert executed_steps[5:] == list(range(12))


def test_configuration_error_preserves_checkpoint(prepared, split, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    executed_steps = interrupt_at(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        redomain.train(
            prepared, tmp_path / "model", split, settings=TINY_SETTINGS | CHECKPOINT_EVERY_STEP
        )
    with pytest.raises(RedomainError, match="sees no GPU"):
        redomain.train(
            prepared, tmp_path / "model", split, settings=TINY_SETTINGS | {"compute.device": "cuda"}
        )
    redomain.train(prepared, tmp_path / "model", split, settings=TINY_SETTINGS)
    assert executed_steps[5] == 4


def test_learning_rate_decays_at_configured_fractions(prepared, split, tmp_path, monkeypatch):
    rates, take_step = [], Trainer.take_step
    monkeypatch.setattr(
        Trainer,
        "take_step",
        lambda trainer: (
            take_step(trainer) or rates.append(trainer.optimizer.param_groups[0]["lr"].item())
        ),
    )
    settings = TINY_SETTINGS | {"train.lr": 0.01, "train.lr_decay_at": [0.5, 0.75]}
    redomain.train(prepared, tmp_path / "model", split, settings=settings)
    assert rates == pytest.approx([1e-2] * 6 + [1e-3] * 3 + [1e-4] * 3)


def test_diverged_run_writes_no_model(prepared, split, tmp_path):
    with pytest.raises(RedomainError, match="diverged"):
        redomain.train(
            prepared, tmp_path / "model", split, settings=TINY_SETTINGS | {"train.lr": 1e30}
        )
    assert list(tmp_path.iterdir()) == []


def test_term_without_pairs_is_reported(images, tmp_path, capsys):
    data = make_images(tmp_path / "two", domains=["blue", "red"])
    split = redomain.split(data, tmp_path / "split", "red")
    redomain.train(data, tmp_path / "model", split, None, "coral", TINY_SETTINGS)
    assert "the alignment term found no pairs in 12 of 12 steps" in capsys.readouterr().err


def test_saved_model_is_fp32_without_training_state(prepared, split, tmp_path):
    settings = TINY_SETTINGS | {"train.precision": "bf16"}
    tensors = load_file(redomain.train(prepared, tmp_path / "model", split, None, "fvd", settings))
    assert {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()} == {
        torch.float32
    }
    assert {name.split(".")[0] for name in tensors} == {"backbone", "classifier"}


def test_evaluate_rejects_different_split(prepared, split, tmp_path):
    model = redomain.train(prepared, tmp_path / "model", split, settings=TINY_SETTINGS)
    other_split = redomain.split(prepared, tmp_path / "split", "blue")
    with pytest.raises(RedomainError, match="its own split: target red, seed 0"):
        redomain.evaluate(model, prepared, tmp_path / "scores", other_split)


def test_train_rejects_split_of_different_data(split, tmp_path):
    with pytest.raises(RedomainError, match="made for other data"):
        redomain.train(make_images(tmp_path / "other", seed=1), tmp_path / "model", split)


def test_averaging_updates_only_unfrozen_batchnorm_statistics(prepared, split, tmp_path):
    settings = TINY_SETTINGS | {"train.freeze_batchnorm": True, "train.steps": 2}
    tensors = load_file(redomain.train(prepared, tmp_path / "model", split, None, "arm", settings))
    assert not tensors["backbone.network.2.running_mean"].any()
    assert tensors["context.1.running_mean"].any()


def test_class_pairs_are_sampled_only_when_method_requires_them(
    prepared, split, tmp_path, monkeypatch
):
    samplers, take_step = [], Trainer.take_step
    monkeypatch.setattr(
        Trainer,
        "take_step",
        lambda trainer: samplers.append(trainer.data.sampler) or take_step(trainer),
    )
    settings = TINY_SETTINGS | {
        "train.steps": 1,
        "train.batch_size": 8,
        "stage2.arm.images_per_domain": 3,
    }
    for method in ("htcl", "erm", "arm"):
        redomain.train(prepared, tmp_path / method, split, None, method, settings)
    sizes = [(sampler.batch_size, sampler.paired_class_count) for sampler in samplers]
    assert sizes == [(8, 1), (8, 3), (6, 3)]


@pytest.mark.parametrize("method", mark_slow(FURTHER_BASELINES))
def test_method_runs_under_fvd_protocol(prepared, split, tmp_path, method):
    settings = {"protocol": "fvd", "train.backbone": "digits_cnn", "train.batch_size": 8}
    settings |= {"train.steps": 8, "train.validate_every": 0.5, "train.lr": 1e-3}
    settings["stage2.irm.weight"] = 1  # SGD, unlike Adam, diverges on a loss 100 times as large
    model = redomain.train(prepared, tmp_path / "model", split, None, method, settings)
    assert model_io.read_header(model)["steps"] == 8
