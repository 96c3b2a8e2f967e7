"""Cross-risk minimisation (XRM; Pezeshki et al., 2024), with linear twins on frozen features."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.artifacts.job_keys import build_labeller_source
from redomain.engine.feature_cache import FeatureCache
from redomain.kinds import PositiveInt
from redomain.labellers.division import Division, Sources
from redomain.nn.adapter import Adapter

USES_FEATURE_CACHE = True
_LEARNING_RATES = (3e-4, 1e-3, 3e-3, 1e-2)  # for standardised features
_WEIGHT_DECAY = 1e-4
_BATCH_SIZE = 256


def divide(
    sources: Sources,
    *,
    backbone: str = "vit_small_patch14_dinov2.lvd142m",
    weights: str = "pretrained",
    steps: PositiveInt = 300,
) -> Division:
    """Put the images that either twin misclassifies in domain 1, and the others in domain 0."""
    source = build_labeller_source(backbone, weights, sources.settings)
    features = FeatureCache(source, sources.settings).load_embeddings(sources.pixels())
    classes, fitted = torch.tensor(sources.classes), torch.tensor(sources.fitted)
    with torch.no_grad():
        adapter = Adapter(features.shape[1])
        adapter.fit_standardisation(features[fitted])
        features = F.pad(adapter(features), (0, 1), value=1)

    trials = []
    for lr in _LEARNING_RATES:
        twins, flip_count = train_twins(features[fitted], classes[fitted], lr, steps, sources.seed)
        predictions = torch.cat([(block @ twins).argmax(2) for block in features.split(4096)], 1)
        is_wrong = (predictions != classes).any(0)
        groups = (2 * classes + is_wrong)[fitted].unique()
        trials.append((len(groups), flip_count, is_wrong))
    # The most flips, among the trials in which the most classes have both domains.
    group_count, _, is_wrong = max(trials, key=lambda trial: trial[:2])
    note = None
    if not is_wrong[fitted].any():
        is_wrong[:], note = False, "No training image was misclassified, so there is one domain."
    elif group_count < 2 * len(classes[fitted].unique()):
        note = "Some classes have no misclassified image, and so lie in one domain."
    return Division(is_wrong.numpy().astype(np.int64), note=note)


def train_twins(
    features: Tensor, classes: Tensor, lr: float, steps: int, seed: int
) -> tuple[Tensor, int]:
    """Train two heads that imitate each other's confident held-out predictions (Algorithm 1).

    Returns:
        The [twin, feature, class] weights, and the number of labels that ended up flipped.
    """
    generator, class_count = torch.Generator().manual_seed(seed), int(classes.max()) + 1
    twin_indices = torch.randint(2, classes.shape, generator=generator)
    twins = torch.zeros(2, features.shape[1], class_count, requires_grad=True)
    optimizer = torch.optim.SGD([twins], lr, momentum=0.9, weight_decay=_WEIGHT_DECAY)
    labels = classes.clone()
    for _ in range(steps):
        batch = torch.randperm(len(classes), generator=generator)[:_BATCH_SIZE]
        logits, rows = features[batch] @ twins, torch.arange(len(batch))
        class_weights = 1 / labels.bincount(minlength=class_count).clamp_min(1)
        optimizer.zero_grad()
        F.cross_entropy(logits[twin_indices[batch], rows], labels[batch], class_weights).backward()
        optimizer.step()
        confidence, predictions = logits.detach()[1 - twin_indices[batch], rows].softmax(1).max(1)
        flip_probability = compute_flip_probability(confidence, class_count)
        is_flipped = torch.rand(len(batch), generator=generator) < flip_probability
        labels[batch] = torch.where(is_flipped, predictions, labels[batch])
    return twins.detach(), int((labels != classes).sum())


def compute_flip_probability(confidence: Tensor, class_count: int) -> Tensor:
    """Return (p − 1/C)·C/(C − 1), which is 0 for a uniform prediction and 1 for a certain one."""
    return (confidence - 1 / class_count) * class_count / max(1, class_count - 1)
