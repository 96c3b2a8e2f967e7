"""Compare methods that change the update or the selection with plain training loops."""

import copy

import pytest
import torch
import torch.nn.functional as F

from redomain.batching.batches import Batch
from redomain.config import registry
from redomain.engine.checkpoint import Checkpoint
from redomain.engine.objective import Task
from redomain.engine.selection import copy_state
from redomain.engine.validation import ValidationResult
from redomain.nn.backbones import Backbone
from trainers import build_trainer

SGD_SETTINGS = {"optimizer": "sgd", "momentum": 0.5, "weight_decay": 0, "lr": 0.1}


def compute_gradients(model, batch, span=slice(None)):
    model.zero_grad()
    F.cross_entropy(model(batch.images[span]), batch.classes[span]).backward()
    return [weight.grad for weight in model.parameters()]


def assert_weights_match(model, states):
    """Check that the parameters of `model` are the mean of those in `states`."""
    for name, weight in model.named_parameters():
        expected = torch.stack([state[name] for state in states]).mean(0)
        torch.testing.assert_close(weight, expected, rtol=1e-3, atol=1e-5)


def test_fish_matches_reference(pixels):
    trainer = build_trainer(pixels, "fish", {"meta_lr": 0.3}, **SGD_SETTINGS)
    inner = copy.deepcopy(trainer.objective)
    optimizer = torch.optim.SGD(inner.parameters(), lr=0.1, momentum=0.5)
    for step in range(2):
        trainer.take_step()
        batch, outer = trainer.data.load_batch(step), copy_state(inner)
        for span in batch.spans:
            compute_gradients(inner, batch, span)
            optimizer.step()
        state = inner.state_dict()
        inner.load_state_dict({key: outer[key] + 0.3 * (state[key] - outer[key]) for key in state})
    assert_weights_match(trainer.objective, [inner.state_dict()])


def test_sagm_matches_reference(pixels):
    trainer = build_trainer(pixels, "sagm", {"radius": 0.5, "alpha": 0.02}, **SGD_SETTINGS)
    model, batch = copy.deepcopy(trainer.objective), trainer.data.load_batch(0)
    gradients = compute_gradients(model, batch)
    norm, perturbed = torch.cat([g.flatten() for g in gradients]).norm(), copy.deepcopy(model)
    for weight, gradient in zip(perturbed.parameters(), gradients, strict=True):
        weight.data += (0.5 / norm - 0.02) * gradient
    for weight, other in zip(model.parameters(), compute_gradients(perturbed, batch), strict=True):
        weight.data -= 0.1 * (weight.grad + other) / 2
    trainer.take_step()
    torch.testing.assert_close(trainer.objective.state_dict(), model.state_dict())


def fit_with_accuracies(trainer, accuracies, directory):
    """Train with the given validation `accuracies`. Return the record and the validated states."""
    states = []

    def validate(model):
        states.append(copy_state(model))
        return ValidationResult(1.0, accuracies[len(states) - 1])

    trainer.validation = validate
    return trainer.fit(Checkpoint(directory, "test", 60)), states


def test_erm_plus_plus_matches_reference(pixels, tmp_path):
    options = {"warm_up": 0.25, "warm_up_lr_factor": 2, "average_from": 0.375}
    trainer = build_trainer(
        pixels, "erm_plus_plus", options, steps=8, validate_every=0.25, **SGD_SETTINGS
    )
    model, states = copy.deepcopy(trainer.objective), []
    head_optimizer = torch.optim.SGD(model.classifier.parameters(), lr=0.2, momentum=0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for step in range(8):
        compute_gradients(model, trainer.data.load_batch(step))
        (head_optimizer if step < 2 else optimizer).step()
        states.append(copy_state(model))
    record, validated_states = fit_with_accuracies(trainer, [99, 50, 70, 60], tmp_path)
    assert record["selected_steps"] == (4, 6)
    assert_weights_match(trainer.objective, states[3:6])
    trainer.objective.load_state_dict(validated_states[-1])
    assert_weights_match(trainer.objective, states[3:])


def test_diwa_matches_reference(pixels, tmp_path):
    options = {"member_count": 2, "lr_factors": (0.5,), "weight_decays": (0.1,), "dropouts": (0,)}
    trainer = build_trainer(
        pixels, "diwa", options, steps=6, validate_every=1 / 3, lr_decay_at=(0.6,), **SGD_SETTINGS
    )
    states = []
    for member in range(2):
        model = copy.deepcopy(trainer.objective)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.5, weight_decay=0.1)
        for step, lr in enumerate([0.05, 0.05, 0.005], 3 * member):
            compute_gradients(model, trainer.data.load_batch(step))
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            states.append(copy_state(model))
    record, _ = fit_with_accuracies(trainer, [90, 80, 50, 60], tmp_path)
    assert [entry["step"] for entry in record["history"]] == [2, 3, 4, 6]
    assert_weights_match(trainer.objective, [states[1], states[5]])


@pytest.mark.parametrize(
    ("name", "size", "widths"),
    [
        ("resnet10t", 32, [64, 64, 128, 256, 512]),
        ("vit_tiny_patch16_224", 32, [192] * 5),
        ("digits_cnn", 16, [64] * 4),
    ],
)
def test_stages_are_channels_first_and_replaceable(name, size, widths):
    backbone, images = Backbone(name, size).eval(), torch.rand(2, 3, size, size)
    features, stages = backbone.compute_stages(images)
    assert [stage.shape[1] for stage in stages] == widths
    with backbone.hook_stages(lambda index, stage: stage.flip(0) if index == 1 else None):
        torch.testing.assert_close(backbone(images), features.flip(0))
    assert torch.equal(backbone(images), features)


@pytest.mark.parametrize(
    "name",
    ["diwa", "eqrm", "erm_plus_plus", "fish", "fishr", "mixup", "sagm", "sd", "selfreg"],
)
def test_method_without_needs_images_accepts_feature_matrix(name):
    plugin, adapter = registry.find_plugin("method", name), torch.nn.Linear(5, 4)
    adapter.width = 4
    objective, indices = plugin.load()(Task(adapter, 2, 2, 8)), torch.arange(8)
    objective.is_warmed_up = True
    batch = Batch(torch.randn(8, 5), indices % 2, indices // 4, indices, (slice(0, 4), slice(4, 8)))
    initial_weight = adapter.weight.clone()
    objective.update_weights(batch, torch.optim.SGD(objective.parameters(), lr=0.1))
    assert "NEEDS_IMAGES" not in plugin.constants
    assert adapter.weight.isfinite().all() and not torch.equal(adapter.weight, initial_weight)
