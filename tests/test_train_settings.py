"""The `train.*` settings that the trainer applies to every method."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

from redomain.config import registry
from redomain.config.settings import Train
from redomain.engine.checkpoint import Checkpoint
from redomain.engine.lr_schedule import compute_schedule_factor
from trainers import build_trainer


def test_adamw_with_head_factor_and_cosine_warm_up_matches_torch(pixels):
    trainer = build_trainer(
        pixels,
        steps=6,
        optimizer="adamw",
        weight_decay=0.5,
        head_lr_factor=10,
        lr_schedule="cosine",
        lr_warm_up=1 / 3,
    )
    expected = copy.deepcopy(trainer.objective)
    groups = [
        {"params": expected.backbone.parameters(), "lr": 0.01},
        {"params": expected.classifier.parameters(), "lr": 0.1},
    ]
    optimizer, schedulers = torch.optim.AdamW(groups, weight_decay=0.5), torch.optim.lr_scheduler
    phases = [schedulers.LinearLR(optimizer, 0.5, 1, 1), schedulers.CosineAnnealingLR(optimizer, 4)]
    scheduler = schedulers.SequentialLR(optimizer, phases, [2])
    for step in range(6):
        trainer.take_step()
        batch = trainer.data.load_batch(step)
        optimizer.zero_grad()
        F.cross_entropy(expected(batch.images), batch.classes).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(
        trainer.objective.state_dict(), expected.state_dict(), atol=1e-3, rtol=1e-3
    )


def test_lr_decay_multiplies_schedule():
    settings = Train(lr_schedule="cosine", lr_decay_at=(0.5,))
    assert compute_schedule_factor(settings, 75, 100) == pytest.approx(0.05 * (1 - math.sqrt(0.5)))
    assert compute_schedule_factor(Train(lr_schedule="cosine", lr_warm_up=1), 99, 100) == 1


def test_batchnorm_per_domain_equals_one_forward_pass_per_domain(pixels):
    trainer = build_trainer(pixels, optimizer="sgd", weight_decay=0, batchnorm_per_domain=True)
    expected, batch = copy.deepcopy(trainer.objective), trainer.data.load_batch(0)
    logits = torch.cat([expected(batch.images[span]) for span in batch.spans])
    F.cross_entropy(logits, batch.classes).backward()
    torch.optim.SGD(expected.parameters(), lr=0.01).step()
    trainer.take_step()
    for name, tensor in trainer.objective.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            torch.testing.assert_close(tensor, expected.state_dict()[name])


@pytest.mark.parametrize("method", registry.list_plugins("method"))
def test_dropout_changes_training_but_not_prediction(pixels, method):
    trainers = [
        build_trainer(pixels, method, dropout=dropout, optimizer="sgd") for dropout in (0, 0.5)
    ]
    for trainer in trainers:
        trainer.take_step()
    plain, regularised = (trainer.objective.eval() for trainer in trainers)
    assert not torch.equal(plain.classifier.weight, regularised.classifier.weight)
    images = torch.rand(4, 3, 16, 16)
    assert torch.equal(regularised(images), regularised(images))


def test_fit_restores_global_generator_state(pixels, tmp_path):
    trainer = build_trainer(pixels, dropout=0.5, selection="swad", batchnorm_per_domain=True)
    state = torch.get_rng_state()
    trainer.fit(Checkpoint(tmp_path, "test", 60))
    assert torch.equal(torch.get_rng_state(), state)
