"""Reference implementations of the papers' formulas, with loops and full matrices."""

from itertools import combinations

import torch
import torch.nn.functional as F


def compute_moment_distance(a, b):
    return (a.mean(0) - b.mean(0)).square().mean() + (a.T.cov() - b.T.cov()).square().mean()


def compute_gaussian_mmd(a, b):
    def compute_kernel_mean(xs, ys):
        squared_distances = torch.stack([(x - y).square().sum() for x in xs for y in ys])
        return sum(
            torch.exp(-gamma * squared_distances).mean()
            for gamma in (1e-3, 1e-2, 0.1, 1, 10, 100, 1e3)
        )

    return compute_kernel_mean(a, a) + compute_kernel_mean(b, b) - 2 * compute_kernel_mean(a, b)


def average_over_domain_pairs(distance, features, domains):
    domain_features = [features[domains == domain] for domain in domains.unique()]
    return torch.stack([distance(a, b) for a, b in combinations(domain_features, 2)]).mean()


def compute_contrastive_loss(features, classes, domains, subsample):
    """HTCL's Eq. 12. `subsample(masks, size)` replaces the random sampling."""
    per_domain = []
    for domain in domains.unique():
        total, sample_count = 0, 0
        for label in classes.unique():
            masks = [
                (domains == domain) & (classes == label),
                (domains != domain) & (classes == label),
                (domains == domain) & (classes != label),
            ]
            size = min(int(members.sum()) for members in masks)
            if size >= 2:
                anchor, positive, negative = (features[mask] for mask in subsample(masks, size))
                ratio = compute_moment_distance(anchor, positive) / compute_moment_distance(
                    anchor, negative
                )
                total, sample_count = total + torch.log(1 + ratio), sample_count + size
        if sample_count:
            per_domain.append(total / sample_count)
    return torch.stack(per_domain).mean()


def compute_heterogeneity_terms(features, classes, domains):
    """The terms of HTCL's Eq. 6."""

    def compute_inter_distance(a, b):  # Eq. 7
        return sum((x - y).norm() for x in a for y in b) / (len(a) * len(b))

    def compute_intra_distance(a):  # Eq. 8
        return sum((x - y).norm() for x, y in combinations(a, 2)) / (len(a) ** 2 - len(a))

    terms = []
    for label in classes.unique():
        cells = [features[(classes == label) & (domains == domain)] for domain in domains.unique()]
        for a, b in combinations([cell for cell in cells if len(cell) >= 2], 2):
            terms.append(
                -torch.log(
                    compute_inter_distance(a, b)
                    / (compute_intra_distance(a) + compute_intra_distance(b))
                )
            )
    return terms


def compute_entropy(probabilities):
    return -(probabilities * probabilities.log()).sum(-1)


def compute_division_loss(logits, classes):
    """HTCL's Eq. 10, with the terms of the authors' code."""
    total, group_count = 0, logits.shape[1]
    for label in classes.unique():
        probabilities = logits[classes == label].softmax(1)
        mean = probabilities.mean(0)
        smallest_group = min(
            range(group_count), key=lambda group: (probabilities.argmax(1) == group).sum()
        )
        total = total - compute_entropy(mean) - compute_entropy(probabilities).mean()
        total = (
            total
            + (1 / group_count - mean.min())
            + torch.relu(1 / group_count - mean[smallest_group])
        )
    return total


def compute_prototype(bank, classes, domains, label):
    """FVD's Eq. 3."""
    cells = [bank[(classes == label) & (domains == domain)] for domain in domains.unique()]
    return torch.stack([cell.mean(0) for cell in cells if len(cell)]).mean(0)


def compute_gradient_variances(objective, batch):
    """Fishr's [domain, parameter] variances, from one backward pass per image."""
    gradients = []
    for loss in F.cross_entropy(objective(batch.images), batch.classes, reduction="none"):
        parts = torch.autograd.grad(loss, objective.classifier.parameters(), create_graph=True)
        gradients.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack([torch.stack(gradients[span]).var(0, correction=0) for span in batch.spans])


def bisect_kde_quantile(risks, quantile):
    """EQRM's objective, differentiated through the bisection."""
    kernels = torch.distributions.Normal(risks, 1.06 * risks.std() * len(risks) ** -0.2)
    low, high = kernels.icdf(torch.tensor(quantile, dtype=risks.dtype)).aminmax()
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if kernels.cdf(middle).mean() > quantile else (middle, high)
    return middle


def shuffle_tiles(images, permutations, is_gray):
    """JiGen's puzzles."""
    shuffled, side = images.clone(), images.shape[-1] // 3

    def get_tile(image, index):
        row, column = divmod(index, 3)
        return image[:, row * side : (row + 1) * side, column * side : (column + 1) * side]

    for index, permutation in enumerate(permutations.tolist()):
        for position, source in enumerate(permutation):
            tile = get_tile(images[index], source)
            if is_gray[index, position]:
                tile = 0.299 * tile[0] + 0.587 * tile[1] + 0.114 * tile[2]
            get_tile(shuffled[index], position)[:] = tile
    return shuffled


def find_swad_window(losses, ratio):
    """Return the first and last averaged segment, and the number of segments trained."""
    starts = [i for i in range(len(losses) - 2) if losses[i] == min(losses[i : i + 3])]
    if not starts:
        return len(losses) - 1, len(losses) - 1, len(losses)
    first = last = start = starts[0]
    threshold = ratio * sum(losses[start : start + 3]) / 3
    while first > max(0, start - 3) and losses[first - 1] <= threshold:
        first -= 1
    for segment in range(start, len(losses)):
        if losses[segment] <= threshold:
            last = segment
        elif segment - last == 6:
            return first, last, segment + 1
    return first, last, len(losses)
