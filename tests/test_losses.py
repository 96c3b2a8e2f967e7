"""Compare each objective's value and gradient with its reference implementation."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import naive
from redomain.batching.batches import Batch
from redomain.config import registry
from redomain.engine.objective import Task
from redomain.labellers.components.exploration import Explorer
from redomain.labellers.components.generator import compute_division_loss
from redomain.labellers.components.heterogeneity import (
    compute_heterogeneity,
    compute_heterogeneity_loss,
)
from redomain.methods.htcl import draw_triplets

WIDTH, CLASS_COUNT, DOMAIN_COUNT, IMAGE_COUNT = 12, 4, 4, 36


class IdentityBackbone(nn.Identity):
    """A backbone that returns its input as the features."""

    width = WIDTH


TASK = Task(IdentityBackbone(), CLASS_COUNT, DOMAIN_COUNT, IMAGE_COUNT)


def build_objective(name, **options):
    return registry.find_plugin("method", name).load()(TASK, **options)


def make_random_batch(domain_count=DOMAIN_COUNT):
    """Build unbalanced domains, with (domain, class) cells of 0, 1 and more images."""
    features = (0.3 * torch.randn(IMAGE_COUNT, WIDTH) + 1).requires_grad_()
    domain_weights = torch.arange(1, domain_count + 1).float()
    groups = torch.cat(
        [
            torch.arange(domain_count).repeat(2),
            domain_weights.multinomial(IMAGE_COUNT - 2 * domain_count, True),
        ]
    )
    return Batch(
        features, torch.randint(CLASS_COUNT, (IMAGE_COUNT,)), groups, torch.arange(IMAGE_COUNT)
    )


@pytest.fixture(params=range(4))
def batch(request):
    torch.manual_seed(request.param)
    return make_random_batch(DOMAIN_COUNT - request.param % 2)  # odd seeds lack a domain


def assert_loss_and_gradients_match(actual, expected, *inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    gradients = [
        torch.autograd.grad(loss, inputs, retain_graph=True) for loss in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)
    assert all(gradient.abs().max() > 1e-5 for gradient in gradients[0])


@pytest.mark.parametrize("name", ["erm", "coral", "mmd", "htcl", "fvd"])
def test_classification_loss_matches_reference(name, batch):
    objective = build_objective(name)
    probabilities = objective.classifier(batch.images).softmax(1)
    expected = -probabilities[range(IMAGE_COUNT), batch.classes].log().mean()
    actual = objective.losses(batch)["classification"]
    assert_loss_and_gradients_match(actual, expected, batch.images, objective.classifier.weight)


@pytest.mark.parametrize(
    ("name", "option", "distance"),
    [
        ("coral", "weight", naive.compute_moment_distance),
        ("htcl", "alignment_weight", naive.compute_moment_distance),
        ("mmd", "weight", naive.compute_gaussian_mmd),
    ],
)
def test_alignment_loss_matches_reference(name, option, distance, batch):
    expected = 2 * naive.average_over_domain_pairs(distance, batch.images, batch.domains)
    assert_loss_and_gradients_match(
        build_objective(name, **{option: 2}).losses(batch)["alignment"], expected, batch.images
    )


def test_contrastive_loss_matches_reference(batch):
    objective = build_objective("htcl", contrastive_weight=3)
    torch.manual_seed(7)
    triplets = draw_triplets(batch.classes, batch.domains)

    def get_drawn_masks(masks, size):
        drawn = triplets[:, masks[0].nonzero()[0, 0]]
        assert drawn.sum(1).tolist() == [size] * 3
        assert not (drawn & ~torch.stack(masks)).any()
        return drawn

    expected = 3 * naive.compute_contrastive_loss(
        batch.images, batch.classes, batch.domains, get_drawn_masks
    )
    torch.manual_seed(7)
    assert_loss_and_gradients_match(objective.losses(batch)["contrastive"], expected, batch.images)


def test_triplets_are_sampled_uniformly():
    torch.manual_seed(0)
    classes, domains = torch.tensor([0, 0, 1, 1, 1, 1, 0, 0]), torch.tensor([0] * 6 + [1] * 2)
    negatives = torch.stack([draw_triplets(classes, domains)[2, 0] for _ in range(600)])
    assert negatives.float().mean(0).tolist() == pytest.approx([0, 0, *[0.5] * 4, 0, 0], abs=0.07)


@pytest.mark.parametrize("name", ["coral", "mmd", "htcl"])
def test_term_without_pairs_is_exactly_zero(name, batch):
    single_domain_batch = Batch(
        batch.images, batch.classes, torch.zeros_like(batch.domains), batch.indices
    )
    terms = build_objective(name).losses(single_domain_batch)
    sum(terms.values()).backward()
    assert [key for key, term in terms.items() if term != 0] == ["classification"]
    assert batch.images.grad.isfinite().all()


def test_groupdro_matches_reference_over_several_steps():
    torch.manual_seed(0)
    objective, q = build_objective("groupdro", step_size=0.5), torch.ones(DOMAIN_COUNT)
    for _ in range(4):
        batch = make_random_batch()
        logits, masks = objective(batch.images), [batch.domains == d for d in range(DOMAIN_COUNT)]
        risks = torch.stack([F.cross_entropy(logits[mask], batch.classes[mask]) for mask in masks])
        q = q * torch.exp(0.5 * risks.detach())
        q = q / q.sum()
        assert_loss_and_gradients_match(
            objective.losses(batch)["classification"], q @ risks, batch.images
        )


def test_mtl_matches_reference_over_several_steps():
    torch.manual_seed(0)
    objective, stored = build_objective("mtl"), torch.zeros(DOMAIN_COUNT, WIDTH)
    for domain_count in (4, 3, 4):
        batch, expected = make_random_batch(domain_count), 0
        for domain in range(domain_count):
            features = batch.images[batch.domains == domain]
            embedding = 0.99 * features.mean(0) + 0.01 * stored[domain]
            stored[domain] = embedding.detach()
            logits = objective.classifier(torch.cat([features, embedding.expand_as(features)], 1))
            expected += F.cross_entropy(logits, batch.classes[batch.domains == domain])
        assert_loss_and_gradients_match(
            objective.losses(batch)["classification"], expected, batch.images
        )
    features_with_mean = torch.cat([features, features.mean(0).expand_as(features)], 1)
    torch.testing.assert_close(objective(features), objective.classifier(features_with_mean))


def test_fvd_matches_reference_over_several_steps(batch):
    objective, bank = (
        build_objective("fvd", weight=0.5, warm_up=0.25),
        batch.images.detach().clone(),
    )
    data = SimpleNamespace(iterate_plain_batches=lambda: [batch])
    objective.before_step(SimpleNamespace(data=data, step=1, steps=8))
    assert list(objective.losses(batch)) == ["classification"]

    for step in range(2, 6):
        objective.before_step(SimpleNamespace(data=data, step=step, steps=8))
        positions = torch.randint(IMAGE_COUNT, (20,))  # with repeats
        features, classes = torch.randn(20, WIDTH, requires_grad=True), batch.classes[positions]
        for position, feature in reversed(list(zip(positions, features.detach(), strict=True))):
            bank[position] = feature
        prototypes = torch.stack(
            [
                naive.compute_prototype(bank, batch.classes, batch.domains, label)
                for label in classes
            ]
        )
        expected = (
            -0.5
            * naive.compute_entropy(objective.classifier(features - prototypes).softmax(1)).mean()
        )
        actual = objective.losses(Batch(features, classes, batch.domains[positions], positions))
        torch.testing.assert_close(objective.bank.compute_prototypes(classes), prototypes)
        assert_loss_and_gradients_match(
            actual["decorrelation"], expected, features, objective.classifier.weight
        )


def test_heterogeneity_loss_matches_reference(batch):
    explorer = Explorer(TASK, weight=0.01)
    explorer.is_exploring = True
    features = explorer.features(batch.images)
    terms = naive.compute_heterogeneity_terms(features, batch.classes, batch.domains)
    assert compute_heterogeneity_loss(features, batch.classes, batch.domains)[1] == len(terms)
    assert_loss_and_gradients_match(
        explorer.losses(batch)["heterogeneity"], 0.01 * sum(terms), batch.images
    )


def test_heterogeneity_averages_all_pairs_of_all_batches():
    torch.manual_seed(0)
    batches = [
        (batch.images.detach(), batch.classes, batch.domains)
        for batch in map(make_random_batch, (2, 3, 4))
    ]
    terms = [term for tensors in batches for term in naive.compute_heterogeneity_terms(*tensors)]
    assert compute_heterogeneity(batches) == pytest.approx(sum(terms).item() / len(terms), abs=1e-5)


def test_heterogeneity_is_zero_if_random_negative_if_separated_none_without_pairs():
    torch.manual_seed(0)
    features, classes, domains = (
        torch.randn(200, 8),
        torch.randint(2, (200,)),
        torch.randint(2, (200,)),
    )
    assert compute_heterogeneity([(features, classes, domains)]) == pytest.approx(0, abs=0.02)
    assert compute_heterogeneity([(features + 3 * domains[:, None], classes, domains)]) < -0.5
    assert compute_heterogeneity([(features, classes, classes)]) is None


def test_heterogeneity_of_identical_features_has_finite_gradient(batch):
    features = torch.ones(IMAGE_COUNT, WIDTH, requires_grad=True)
    compute_heterogeneity_loss(features, batch.classes, batch.domains)[0].backward()
    assert features.grad.isfinite().all()


def test_division_loss_matches_reference(batch):
    logits = torch.randn(IMAGE_COUNT, 3, requires_grad=True)
    assert_loss_and_gradients_match(
        compute_division_loss(logits, batch.classes),
        naive.compute_division_loss(logits, batch.classes),
        logits,
    )
