"""Compare the baselines and FVD's ablations with reference implementations of their papers."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import naive
from redomain import RedomainError
from redomain.batching.batches import Batch
from redomain.config import registry
from redomain.config.settings import Train, resolve_settings
from redomain.engine.objective import Task
from redomain.methods.jigen import shuffle_tiles
from redomain.methods.selfreg import draw_class_permutation
from redomain.nn.backbones import Backbone

CLASSES, WIDTH = 3, 10
SPANS = (slice(0, 8), slice(8, 16), slice(16, 24))


def build_objective(name, **options):
    backbone = Backbone("small_cnn", 4)
    backbone.network = nn.Sequential(
        nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Identity(), nn.Flatten(), nn.Linear(8, WIDTH)
    )
    backbone.network.feature_info = [{"module": name} for name in "012"]  # the stages
    backbone.width = WIDTH
    # A fourth domain is absent from the batch.
    return registry.find_plugin("method", name).load()(Task(backbone, CLASSES, 4, 24), **options)


@pytest.fixture(params=range(2))
def batch(request):
    torch.manual_seed(request.param)
    positions = torch.arange(24)
    return Batch(
        torch.rand(24, 3, 4, 4), torch.randint(CLASSES, (24,)), positions // 8, positions, SPANS
    )


def assert_gradients_match(objective, batch, *loss_groups):
    """Each group is (loss, *modules that minimise it). Random sampling uses seed 1."""
    torch.manual_seed(1)
    total = sum(objective.losses(batch).values())
    for loss, *modules in loss_groups:
        weights = [weight for module in modules for weight in module.parameters()]
        actual, expected = (
            torch.autograd.grad(x, weights, retain_graph=True) for x in (total, loss)
        )
        torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-5)
        assert max(gradient.abs().max() for gradient in expected) > 1e-4
    if len(loss_groups) == 1:
        torch.testing.assert_close(total, loss_groups[0][0], rtol=1e-4, atol=1e-5)


def compute_domain_risks(objective, batch):
    return torch.stack(
        [F.cross_entropy(objective(batch.images[s]), batch.classes[s]) for s in SPANS]
    )


def run_before_step(objective, step):
    resets = []
    objective.before_step(
        SimpleNamespace(step=step, steps=50, reset_optimizer=lambda: resets.append(1))
    )
    return len(resets)


@pytest.mark.parametrize("name", registry.list_plugins("method"))
def test_default_labeller_discovers_domains_only_for_domain_dependent_methods(name, batch):
    def compute_total_loss(batch):
        torch.manual_seed(1)
        objective = build_objective(name)
        objective.is_warmed_up = True
        terms = objective.update_weights(batch, torch.optim.SGD(objective.parameters(), lr=0.1))
        return sum(terms.values()).item()

    spans = (slice(0, 12), slice(12, 24))
    relabelled = replace(batch, domains=batch.indices // 12, spans=spans)
    labeller = resolve_settings().parse_method(name, sources=1)[1]
    if name in ("dfr", "group_balance", "logit_adjustment", "recommended"):
        assert labeller == "shortcut"  # they count the groups outside `losses`
        return
    assert (compute_total_loss(batch) == compute_total_loss(relabelled)) == (labeller == "given")


@pytest.mark.parametrize(("name", "final_weight"), [("irm", 100), ("vrex", 10)])
def test_penalty_weight_increases_at_10_percent_and_resets_optimiser_once(name, final_weight):
    objective = build_objective(name)
    assert [(run_before_step(objective, step), objective.weight) for step in (4, 5, 6)] == [
        (0, 1),
        (1, final_weight),
        (0, final_weight),
    ]


def test_irm_matches_reference(batch):
    objective, scale, products = build_objective("irm"), torch.ones((), requires_grad=True), []
    run_before_step(objective, 9)
    for span in SPANS:
        logits, classes = objective(batch.images[span]) * scale, batch.classes[span]
        even, odd = (
            torch.autograd.grad(
                F.cross_entropy(logits[i::2], classes[i::2]), scale, create_graph=True
            )[0]
            for i in (0, 1)
        )
        products.append(even * odd)
    expected = compute_domain_risks(objective, batch).mean() + 100 * torch.stack(products).mean()
    assert_gradients_match(objective, batch, (expected, objective))


def test_vrex_matches_reference(batch):
    objective = build_objective("vrex")
    run_before_step(objective, 9)
    risks = compute_domain_risks(objective, batch)
    assert_gradients_match(
        objective, batch, (risks.mean() + 10 * risks.var(correction=0), objective)
    )


def draw_cyclic_domain_pairs():
    torch.manual_seed(1)
    order = [SPANS[i] for i in torch.randperm(3)]
    return zip(order, order[1:] + order[:1], strict=True)


def test_mixup_matches_reference(batch):
    objective, expected = build_objective("mixup", alpha=2.0), 0
    for a, b in draw_cyclic_domain_pairs():
        mixing_weight = torch.distributions.Beta(2.0, 2.0).sample()
        logits = objective(mixing_weight * batch.images[a] + (1 - mixing_weight) * batch.images[b])
        one_hot = F.one_hot(batch.classes, CLASSES)
        expected += (
            F.cross_entropy(logits, mixing_weight * one_hot[a] + (1 - mixing_weight) * one_hot[b])
            / 3
        )
    assert_gradients_match(objective, batch, (expected, objective))


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_mldg_matches_reference(batch, optimizer):
    objective = build_objective("mldg", weight=0.5)
    objective.before_step(
        SimpleNamespace(settings=Train(optimizer=optimizer, lr=0.05, weight_decay=0.1))
    )
    expected = [torch.zeros_like(weight) for weight in objective.parameters()]
    for train, test in draw_cyclic_domain_pairs():
        inner = copy.deepcopy(objective)
        optimizer_class = {
            "adam": torch.optim.Adam,
            "adamw": torch.optim.AdamW,
            "sgd": torch.optim.SGD,
        }[optimizer]
        F.cross_entropy(inner(batch.images[train]), batch.classes[train]).backward()
        optimizer_class(inner.parameters(), lr=0.05, weight_decay=0.1).step()
        (0.5 * F.cross_entropy(inner(batch.images[test]), batch.classes[test])).backward()
        expected = [sum + w.grad / 3 for sum, w in zip(expected, inner.parameters(), strict=True)]
    torch.manual_seed(1)
    sum(objective.losses(batch).values()).backward()
    torch.testing.assert_close([weight.grad for weight in objective.parameters()], expected)


@pytest.mark.parametrize("name", ["dann", "cdann"])
def test_dann_and_cdann_match_reference(name, batch):
    objective = build_objective(name, weight=0.7)
    features, adversary = objective.backbone(batch.images), [objective.discriminator]
    if name == "dann":
        domain_loss = F.cross_entropy(objective.discriminator(features), batch.domains)
    else:
        adversary.append(objective.embeddings)
        domain_logits = objective.discriminator(
            features + objective.embeddings.weight[batch.classes]
        )
        masks = [batch.classes == class_index for class_index in range(CLASSES)]
        domain_loss = (
            sum(F.cross_entropy(domain_logits[mask], batch.domains[mask]) for mask in masks)
            / CLASSES
        )
    main_loss = compute_domain_risks(objective, batch).mean() - 0.7 * domain_loss
    loss_groups = (main_loss, objective.backbone, objective.classifier), (domain_loss, *adversary)
    assert_gradients_match(objective, batch, *loss_groups)
    assert objective.parameter_groups()[0]["betas"] == (0.5, 0.9)


def test_sagnet_matches_reference(batch):
    objective = build_objective("sagnet")
    z = objective.backbone(batch.images)
    mean, variance = z.mean(1, keepdim=True), z.var(1, keepdim=True)
    content = (z - mean) / (variance + 1e-5).sqrt()
    torch.manual_seed(1)
    a, permutation = torch.rand(24, 1), torch.randperm(24)
    mixed_std = (a * variance + (1 - a) * variance[permutation] + 1e-5).sqrt()
    restyled = content * mixed_std + a * mean + (1 - a) * mean[permutation]
    style = objective.style_classifier(
        content[permutation].detach() * (variance + 1e-5).sqrt() + mean
    )
    main_loss = F.cross_entropy(objective.classifier(restyled), batch.classes)
    main_loss = main_loss + 0.1 * F.cross_entropy(style, torch.full_like(style, 1 / CLASSES))
    style_loss = F.cross_entropy(style, batch.classes)
    loss_groups = (
        (main_loss, objective.backbone, objective.classifier),
        (style_loss, objective.style_classifier),
    )
    assert_gradients_match(objective, batch, *loss_groups)


def test_rsc_matches_reference(batch):
    objective = build_objective("rsc", feature_share=0.3, image_share=0.25)
    z = objective.backbone(batch.images)
    true_logits = objective.classifier(z)[range(24), batch.classes]
    (gradient,) = torch.autograd.grad(true_logits.sum(), z)
    masked = z.scatter(1, gradient.topk(3).indices, 0)
    before, after = (
        objective.classifier(x).softmax(1)[range(24), batch.classes] for x in (z, masked)
    )
    most_affected_indices = (before - after).topk(6).indices
    expected = F.cross_entropy(
        objective.classifier(z.index_put((most_affected_indices,), masked[most_affected_indices])),
        batch.classes,
    )
    assert_gradients_match(objective, batch, (expected, objective))


@pytest.mark.parametrize("normalise", [True, False])
def test_cad_matches_reference(batch, normalise):
    objective = build_objective("cad", normalise=normalise)
    z, terms = objective.backbone(batch.images), []
    z = z / z.norm(dim=1, keepdim=True) if normalise else z
    for i in range(24):
        weights = (z @ z[i] / 0.1).double().exp()
        other_domain_weight = weights[batch.domains != batch.domains[i]].sum()
        terms.append(-(other_domain_weight / weights[torch.arange(24) != i].sum()).log().float())
    expected = (
        compute_domain_risks(objective, batch).mean() + 0.1 * 0.1 / 0.07 * torch.stack(terms).mean()
    )
    assert_gradients_match(objective, batch, (expected, objective))


@pytest.mark.parametrize(
    ("name", "distance"),
    [("causirl_coral", naive.compute_moment_distance), ("causirl_mmd", naive.compute_gaussian_mmd)],
)
def test_causirl_matches_reference(name, distance, batch):
    objective = build_objective(name, weight=3)
    z = objective.backbone(batch.images)
    torch.manual_seed(1)
    split_points = list(zip(SPANS, (8 * torch.rand(4)).long(), strict=False))
    heads, tails = (
        torch.cat([z[s][:c] for s, c in split_points]),
        torch.cat([z[s][c:] for s, c in split_points]),
    )
    expected = compute_domain_risks(objective, batch).mean() + 3 * distance(heads, tails)
    assert_gradients_match(objective, batch, (expected, objective))


def test_arm_matches_reference(batch):
    objective = build_objective("arm")
    images = 2 * batch.images - 1
    contexts = objective.context(images)
    shared = torch.cat([contexts[span].mean(0).expand(8, 1, 4, 4) for span in SPANS])
    logits = objective.classifier(objective.backbone.network(torch.cat([images, shared], 1)))
    assert_gradients_match(objective, batch, (F.cross_entropy(logits, batch.classes), objective))
    torch.testing.assert_close(objective(batch.images), logits)


def test_sd_matches_reference(batch):
    objective = build_objective("sd", weight=0.3)
    penalty = sum(logit**2 for logit in objective(batch.images).flatten()) / (24 * CLASSES)
    expected = compute_domain_risks(objective, batch).mean() + 0.3 * penalty
    assert_gradients_match(objective, batch, (expected, objective))


def test_selfreg_matches_reference(batch):
    objective = build_objective("selfreg")
    z = objective.backbone(batch.images)
    logits, projections = objective.classifier(z), objective.projection(z)
    torch.manual_seed(1)
    ratio = torch.sin(torch.rand(()) * torch.pi / 2) ** 2
    first, second = (draw_class_permutation(batch.classes) for _ in range(2))
    for permutation in (first, second):
        assert torch.equal(batch.classes[permutation], batch.classes)
        assert sorted(permutation.tolist()) == list(range(24)) != permutation.tolist()
    individual = F.mse_loss(logits, logits[first]) + 0.3 * F.mse_loss(z, projections[first])
    mixed = F.mse_loss(logits, ratio * logits[first] + (1 - ratio) * logits[second])
    mixed += 0.3 * F.mse_loss(z, ratio * projections[first] + (1 - ratio) * projections[second])
    risk = F.cross_entropy(logits, batch.classes)
    expected = risk + min(risk.item(), 1) * (ratio * individual + (1 - ratio) * mixed)
    assert_gradients_match(objective, batch, (expected, objective))


def test_fishr_matches_reference(batch):
    objective = build_objective("fishr", weight=1e4, decay=0.9)
    variances = naive.compute_gradient_variances(objective, batch)
    assert run_before_step(objective, 14) == 0
    assert list(objective.losses(batch)) == ["classification"]  # it updates the moving average
    assert run_before_step(objective, 15) == 1
    corrected_averages = (0.9 * (0.1 * variances.detach()) + 0.1 * variances) / 0.1
    penalty = (corrected_averages - corrected_averages.mean(0)).square().mean()
    expected = compute_domain_risks(objective, batch).mean() + 1e4 * penalty
    assert_gradients_match(objective, batch, (expected, objective))


@pytest.mark.parametrize("quantile", [0.5, 0.75, 0.99])
def test_eqrm_matches_reference(batch, quantile):
    objective = build_objective("eqrm", quantile=quantile)
    risks = compute_domain_risks(objective, batch)
    run_before_step(objective, 24)
    assert_gradients_match(objective, batch, (risks.mean(), objective))
    assert run_before_step(objective, 25) == 1
    expected = naive.bisect_kde_quantile(risks.double(), quantile).float()
    assert_gradients_match(objective, batch, (expected, objective))
    assert objective.compute_lr_factor(SimpleNamespace(settings=Train(), step=25, steps=50)) == 0.02


def compute_stages(network, images):
    return [network[: index + 1](2 * images - 1) for index in range(3)]


def test_miro_matches_reference(batch):
    objective = build_objective("miro", weight=0.3)
    initial_stages = compute_stages(copy.deepcopy(objective.backbone.network), batch.images)
    assert F.softplus(objective.raw_variances[0][0]).item() + 1e-5 == pytest.approx(0.1)
    for weight in objective.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    expected = compute_domain_risks(objective, batch).mean()
    stages = compute_stages(objective.backbone.network, batch.images)
    for f, f0, b in zip(stages, initial_stages, objective.raw_variances, strict=True):
        variance = F.softplus(b)[:, None, None] + 1e-5
        expected = expected + 0.3 * ((f - f0) ** 2 / variance + variance.log()).mean() / 2
    assert_gradients_match(objective, batch, (expected, objective))
    assert len(objective.state_dict()) == len(build_objective("erm").state_dict()) + 3


def test_mixstyle_matches_reference(batch):
    objective = build_objective("mixstyle", stages=(1,), probability=1, alpha=2.0)
    x = compute_stages(objective.backbone.network, batch.images)[1]
    mean = x.mean((2, 3), keepdim=True).detach()
    deviation = (x.var((2, 3), keepdim=True) + 1e-6).sqrt().detach()
    torch.manual_seed(1)
    torch.rand(())
    ratio, other = torch.distributions.Beta(2.0, 2.0).sample((24, 1, 1, 1)), torch.randperm(24)
    mixed = (x - mean) / deviation * (ratio * deviation + (1 - ratio) * deviation[other])
    mixed = mixed + ratio * mean + (1 - ratio) * mean[other]
    logits = objective.classifier(objective.backbone.network[2:](mixed))
    assert_gradients_match(objective, batch, (F.cross_entropy(logits, batch.classes), objective))
    assert torch.equal(objective(batch.images), objective(batch.images))  # no hook remains


def test_jigen_matches_reference(batch):
    objective = build_objective("jigen", ordered_share=0.5, tile_grayscale=0.3)
    permutations = objective.permutations
    assert permutations[0].tolist() == list(range(9))
    assert (permutations.sort().values == permutations[0]).all()
    assert torch.pdist(permutations.float(), p=0).min() >= 6
    torch.manual_seed(1)
    puzzles = torch.randint(31, (24,)).masked_fill(torch.rand(24) < 0.5, 0)
    is_gray = torch.rand(24, 9) < 0.3
    z = objective.backbone(naive.shuffle_tiles(batch.images, permutations[puzzles], is_gray))
    expected = F.cross_entropy(objective.classifier(z), batch.classes)
    expected = expected + 0.7 * F.cross_entropy(objective.puzzle_classifier(z), puzzles)
    assert_gradients_match(objective, batch, (expected, objective))
    arguments = (torch.rand(24, 3, 14, 14), permutations[puzzles], is_gray)
    torch.testing.assert_close(shuffle_tiles(*arguments), naive.shuffle_tiles(*arguments))


def test_mmld_matches_reference(batch):
    objective = build_objective("mmld", weight=0.5, entropy_weight=2.0)
    styles = torch.tensor([0] * 4 + [1] * 8 + [2] * 12)
    batch = replace(batch, images=0.02 * batch.images + 0.45 * styles.view(-1, 1, 1, 1))
    data = SimpleNamespace(
        iterate_plain_batches=lambda: [batch],
        classes=batch.classes,
        sampler=SimpleNamespace(batch_size=2),
    )
    objective.clusters.copy_((styles + 1) % 3)  # the numbering of the previous epoch
    objective.before_step(SimpleNamespace(data=data, step=12, steps=65))
    assert torch.equal(objective.clusters, (styles + 1) % 3)

    z, ramp = objective.backbone(batch.images), 2 / (1 + torch.e ** (-10 * 13 / 65)) - 1
    torch.manual_seed(1)
    sample_losses = F.cross_entropy(
        objective.discriminator(z), objective.clusters, reduction="none"
    )
    domain_loss = sum(sample_losses[styles == style].mean() for style in range(3)) / 3
    entropy = naive.compute_entropy(objective.classifier(z).softmax(1)).mean()
    risk = compute_domain_risks(objective, batch).mean()
    assert_gradients_match(
        objective,
        batch,
        (risk + ramp * (2 * entropy - 0.5 * domain_loss), objective.backbone, objective.classifier),
        (domain_loss, objective.discriminator),
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mixstyle", {"stages": (1, 3)}, r"mixstyle.stages is \[1, 3\], but the backbone has 3"),
        ("mmld", {"stages": ()}, r"mmld.stages is \[\]"),
        ("eqrm", {"quantile": 1.0}, "eqrm.quantile is 1, but"),
        ("jigen", {"permutation_count": 5000}, "at most 1000"),
        ("diwa", {"dropouts": ()}, "diwa.dropouts is empty"),
    ],
)
def test_invalid_option_raises_error(name, options, message):
    with pytest.raises(RedomainError, match=message):
        build_objective(name, **options)


def warm_up(objective, batch):
    objective.before_step(
        SimpleNamespace(
            data=SimpleNamespace(iterate_plain_batches=lambda: [batch]), step=1, steps=8
        )
    )
    return objective


def test_feature_bank_stores_moving_average(batch):
    objective = warm_up(build_objective("fvd", new_share=0.25), batch)
    expected = objective.backbone(batch.images).detach()
    for _ in range(3):
        objective.bank.store(batch, features := torch.randn(24, WIDTH))
        expected = 0.25 * features + 0.75 * expected  # Eq. 2
    prototypes = [
        naive.compute_prototype(expected, batch.classes, batch.domains, c) for c in batch.classes
    ]
    torch.testing.assert_close(
        objective.bank.compute_prototypes(batch.classes), torch.stack(prototypes)
    )


def test_feataug_matches_reference(batch):
    objective = warm_up(build_objective("feataug", weight=0.5), batch)
    z, classes = objective.backbone(batch.images), batch.classes
    means = torch.stack(
        [naive.compute_prototype(z.detach(), classes, batch.domains, c) for c in range(CLASSES)]
    )
    torch.manual_seed(1)
    shuffled_classes = classes[torch.randperm(24)]
    is_relabelled = shuffled_classes != classes
    mu, v, y = (
        means[shuffled_classes[is_relabelled]],
        (z - means[classes])[is_relabelled],
        shuffled_classes[is_relabelled],
    )
    fakes = mu + v + objective.generator(torch.cat([mu, v], 1))  # Eq. 5
    real = objective.discriminator(z)[range(24), classes].sigmoid()
    fake = objective.discriminator(fakes)[range(len(y)), y].sigmoid()
    adversarial_loss = real.log().mean() + (1 - fake).log().mean()  # Eq. 6
    main_loss = compute_domain_risks(objective, batch).mean() + 0.5 * F.cross_entropy(
        objective.classifier(fakes), y
    )
    assert_gradients_match(
        objective,
        batch,
        (main_loss, objective.backbone, objective.classifier),
        (adversarial_loss, objective.generator),
        (-adversarial_loss, objective.discriminator),
    )


def test_disetg_matches_reference(batch):
    objective = build_objective("disetg", weight=0.3, information_weight=5.0)
    z = objective.backbone(batch.images)
    invariant, specific, irrelevant = (
        objective.invariant(z),
        objective.specific(z),
        objective.irrelevant(z),
    )
    torch.manual_seed(1)
    information = 0
    for critic, component in zip(objective.critics, (specific, irrelevant), strict=True):
        joint = critic(torch.cat([invariant, component], 1)).tanh()
        marginal = critic(torch.cat([invariant, component[torch.randperm(24)]], 1)).tanh()
        information += joint.mean() - marginal.exp().mean().log()
    specific_loss, invariant_loss = (
        F.cross_entropy(objective.discriminator(x), batch.domains) / 2
        for x in (specific, invariant)
    )
    classification_loss = F.cross_entropy(objective.classifier(invariant), batch.classes)
    entropy = naive.compute_entropy(objective.classifier(irrelevant).softmax(1)).mean()
    reconstruction_loss = (
        (objective.decoder(torch.cat([invariant, specific, irrelevant], 1)) - z.detach())
        .square()
        .mean()
    )
    main_loss = (
        classification_loss
        + 0.3 * (specific_loss - invariant_loss - entropy + reconstruction_loss)
        + 5 * information
    )
    assert_gradients_match(
        objective,
        batch,
        (
            main_loss,
            objective.backbone,
            objective.invariant,
            objective.specific,
            objective.irrelevant,
            objective.decoder,
        ),
        (classification_loss, objective.classifier),
        (0.3 * (specific_loss + invariant_loss), objective.discriminator),
        (-5 * information, objective.critics),
    )


@pytest.mark.parametrize("name", registry.list_plugins("method"))
@pytest.mark.parametrize("spans", [(slice(0, 24),), (slice(0, 1), slice(1, 24))])
def test_single_domain_or_single_image_domain_gives_finite_gradients(name, spans, batch):
    domains = (batch.indices >= spans[0].stop).long()
    unbalanced_batch = Batch(batch.images, batch.classes, domains, batch.indices, spans)
    objective = build_objective(name)
    if hasattr(objective, "bank"):
        warm_up(objective, unbalanced_batch)
    objective.is_warmed_up = True
    objective.update_weights(unbalanced_batch, torch.optim.SGD(objective.parameters(), lr=0.1))
    assert all(weight.grad.isfinite().all() for weight in objective.parameters())
