"""The components of the `recommended` method, and its use as the default of `fit`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import redomain
from helpers import CHECKPOINT_EVERY_STEP, TINY_SETTINGS, have_equal_weights, interrupt_at
from redomain.artifacts import pretrained_weights
from redomain.batching.batches import Batch, DeviceImages
from redomain.engine import model_io
from redomain.engine.objective import Task
from redomain.engine.validation import ValidationSet
from redomain.methods.recommended import Recommended, count_images_per_class
from redomain.nn.backbones import Backbone
from redomain.nn.logistic_regression import fit_logistic_regression
from redomain.steps import fit
from trainers import build_trainer


@pytest.fixture(scope="module")
def pretrained_settings(prepared, tmp_path_factory):
    """Settings that start from a small network pretrained on the shape images."""
    directory = tmp_path_factory.mktemp("pretrained")
    split = redomain.split(prepared, directory / "split", "red", seed=1)  # changes the initial head
    model = redomain.train(
        prepared, directory / "model", split, settings=TINY_SETTINGS | {"train.steps": 60}
    )
    network = model_io.load_model(model, torch.device("cpu")).backbone.network
    save_file({k: v.contiguous() for k, v in network.state_dict().items()}, directory / "weights")
    return TINY_SETTINGS | {
        "train.weights": str(directory / "weights"),
        "train.freeze_batchnorm": True,
    }


@pytest.mark.parametrize("present_classes", [[0, 1], [1, 3], [0, 1, 2, 3], [0, 2, 3]])
def test_head_minimises_regularised_loss(present_classes):
    rng = np.random.default_rng(0)
    classes = rng.choice(present_classes, 200)
    features = 50 + 7 * (rng.normal(size=(200, 5)) + np.eye(5)[classes])
    weight, bias = (
        tensor[present_classes].requires_grad_()
        for tensor in fit_logistic_regression(torch.tensor(features), torch.tensor(classes), 4)
    )
    centred = torch.tensor(features - features.mean(0))
    logits = centred @ weight.T + (bias + weight.detach() @ torch.tensor(features.mean(0)))
    loss = F.cross_entropy(logits, torch.tensor(np.searchsorted(present_classes, classes)))
    (unregularised_gradient,) = torch.autograd.grad(loss, weight, retain_graph=True)
    # With two classes the penalty is on the difference of the rows, which doubles it.
    penalty = (weight**2).sum() * centred.square().sum(1).mean() * (1 + (len(present_classes) == 2))
    (loss + penalty / (2 * 10 * 200)).backward()
    assert weight.grad.norm() < 0.01 * unregularised_gradient.norm()
    assert bias.grad.abs().max() < 1e-3


def test_head_separates_1000_classes():
    centres = torch.tensor(np.random.default_rng(0).choice([-1.0, 1.0], (1000, 128))).float()
    weight, bias = fit_logistic_regression(centres.tile(2, 1), torch.arange(2000) % 1000, 1000)
    assert ((centres @ weight.T + bias).argmax(1) == torch.arange(1000)).all()


def test_uninformative_features_give_zero_head():
    for features, classes in [(torch.ones(4, 3), [0, 1, 0, 1]), (torch.eye(4, 3), [1] * 4)]:
        assert not any(
            array.any() for array in fit_logistic_regression(features, torch.tensor(classes), 2)
        )


def test_head_is_fitted_before_first_step(prepared, split, pretrained_settings, tmp_path):
    def measure_accuracy(head_images):
        settings = pretrained_settings | {"train.steps": 1, "train.lr": 1e-12}
        settings["stage2.recommended.head_images"] = head_images
        model_path = tmp_path / f"model{head_images}"
        model = redomain.train(prepared, model_path, split, None, "recommended", settings)
        return redomain.evaluate(model, prepared, split=split)["val_accuracy"]

    assert measure_accuracy(0) < 70 < 90 < measure_accuracy(1000)


def test_head_fitting_logs_progress(
    prepared, split, pretrained_settings, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("redomain.utils.progress.LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("redomain.methods.recommended.INFERENCE_BATCH_SIZE", 24)
    settings = pretrained_settings | {"train.steps": 1}
    redomain.train(prepared, tmp_path / "model", split, None, "recommended", settings)
    assert "Fitting the head: 24/48 images" in capsys.readouterr().err


@pytest.mark.parametrize(("head_images", "expected_per_class"), [(1, 10), (36, 12), (1000, 16)])
def test_head_sample_is_class_balanced(
    prepared, split, pretrained_settings, tmp_path, monkeypatch, head_images, expected_per_class
):
    calls, load_plain = [], DeviceImages.load_plain
    monkeypatch.setattr(
        DeviceImages,
        "load_plain",
        lambda self, indices: calls.append((len(self), indices)) or load_plain(self, indices),
    )
    settings = pretrained_settings | {
        "train.steps": 1,
        "stage2.recommended.head_images": head_images,
    }
    redomain.train(prepared, tmp_path / "model", split, None, "recommended", settings)
    available_count, positions = calls[0]
    assert available_count == 48  # training images only
    assert np.bincount(positions % 24 // 8).tolist() == [expected_per_class] * 3


def test_head_sample_size_is_bounded_up_to_class_limit():
    assert [
        count_images_per_class(1000, class_count) for class_count in (7, 1000, 5000, 10_000)
    ] == [
        142,
        10,
        4,
        1,
    ]


def test_without_pretrained_weights_recommended_equals_erm_at_scaled_lr(prepared, split, tmp_path):
    settings = TINY_SETTINGS | {"train.lr": 2**-10, "stage2.recommended.lr_factor": 4}
    recommended_model = redomain.train(
        prepared, tmp_path / "ours", split, None, "recommended", settings
    )
    erm_model = redomain.train(
        prepared, tmp_path / "erm", split, settings=TINY_SETTINGS | {"train.lr": 2**-8}
    )
    assert have_equal_weights(recommended_model, erm_model)


def test_resuming_does_not_refit_head(prepared, split, pretrained_settings, tmp_path, monkeypatch):
    settings = pretrained_settings | CHECKPOINT_EVERY_STEP | {"stage2.recommended.lr_factor": 0.5}
    arguments = (split, None, "recommended", settings)
    uninterrupted = redomain.train(prepared, tmp_path / "unbroken", *arguments)
    interrupt_at(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        redomain.train(prepared, tmp_path / "resumed", *arguments)
    assert have_equal_weights(
        uninterrupted, redomain.train(prepared, tmp_path / "resumed", *arguments)
    )


@pytest.mark.parametrize(
    ("backbone", "size", "expected"),
    [
        ("resnet10t", 112, (47, 160)),
        ("resnet18", 192, (71, 224)),
        ("resnet18", 256, (96, 256)),
        ("test_vit", 112, (96, 112)),
        ("small_cnn", 112, (96, 112)),
    ],
)
def test_upscaling_reduces_batch_size(backbone, size, expected):
    objective = Recommended(Task(Backbone(backbone, size), 3, 3, 96)).to("meta")
    shapes = []
    objective.backbone.network.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    labels = torch.empty(3, 96, dtype=torch.long, device="meta")
    objective.losses(Batch(torch.empty(96, 3, size, size, device="meta"), *labels))
    assert shapes == [(expected[0], 3, expected[1], expected[1])]


def test_subsampled_batch_preserves_domain_proportions():
    objective = Recommended(Task(Backbone("resnet10t", 24), 3, 3, 96))
    domains, kept_domains = torch.arange(96) // 32, []
    objective.backbone.register_forward_pre_hook(lambda _, x: kept_domains.extend(x[0][:, 0, 0, 0]))
    images = domains.float().view(-1, 1, 1, 1).expand(96, 3, 24, 24)
    objective.losses(Batch(images, domains, domains, torch.arange(96)))
    assert np.bincount(np.array(kept_domains, int)).tolist() == [18, 18, 18]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, ("recommended", "accurate")),
        ({"settings": {"train.steps": 5}}, ("recommended", "accurate")),
        ({"settings": {"preset": "laptop"}}, ("recommended", "laptop")),
        ({"preset": "laptop"}, ("recommended", "laptop")),
        ({"method": "erm"}, ("erm", "laptop")),
    ],
)
def test_fit_default_method_and_preset(images, tmp_path, monkeypatch, arguments, expected):
    def interrupt_training(data, out, split, labels, method, settings, scratch, overwrite):
        raise KeyboardInterrupt(method, settings["preset"], labels.exists())

    monkeypatch.setattr(pretrained_weights, "locate_weights", lambda *_: None)
    monkeypatch.setattr(fit, "train", interrupt_training)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        redomain.fit(
            images / "red", tmp_path / "model", **arguments
        )  # no given domains, no discovery
    assert interrupt.value.args == (*expected, True)


def test_after_a_shortcut_the_head_has_the_temperature_of_the_lowest_validation_loss(pixels):
    trainer = build_trainer(pixels, "recommended")
    objective, indices = trainer.objective, np.arange(len(pixels))
    classes = indices // 10 % 3
    domains = np.where(indices % 10 < 8, classes, (classes + 1) % 3)
    objective.backbone.is_pretrained = True
    trainer.data = replace(trainer.data, classes=classes, domains=domains, has_shortcut=True)
    groups = 3 * domains + classes
    trainer.validation = ValidationSet(trainer.data.images, classes, domains, groups, "group_mean")
    objective.after_selection(trainer)
    actual_loss = trainer.validation(objective).loss

    with torch.no_grad():
        features = objective.eval().backbone(trainer.data.images.load_plain(indices))
        counts = torch.tensor(np.bincount(groups, minlength=9).reshape(3, 3)) + 0.5
        log_priors = (counts / counts.sum(1, keepdim=True)).log()[domains]
        losses = []
        for temperature in (0.96, 1.2, 1.5, 1.92, 2.4, 3):
            objective.classifier.weight.data, objective.classifier.bias.data = (
                fit_logistic_regression(
                    features, torch.tensor(classes), 3, temperature * log_priors
                )
            )
            losses.append(trainer.validation(objective).loss)
    assert max(losses) > 1.05 * min(losses)
    assert actual_loss == pytest.approx(min(losses), rel=1e-2)


@pytest.mark.parametrize(
    ("has_shortcut", "is_pretrained", "expected"),
    [(True, True, [0.05, 0.1, 0.1]), (True, False, [1, 1, 1]), (False, True, [1, 1, 1])],
)
def test_only_a_shortcut_slows_fine_tuning(pixels, has_shortcut, is_pretrained, expected):
    trainer = build_trainer(pixels, "recommended", steps=10, lr=1.0)
    trainer.objective.backbone.is_pretrained = is_pretrained
    trainer.data = replace(trainer.data, has_shortcut=has_shortcut)
    rates = []
    for _ in expected:
        trainer.take_step()
        rates.append(float(trainer.optimizer.param_groups[0]["lr"]))
    assert rates == pytest.approx(expected)
