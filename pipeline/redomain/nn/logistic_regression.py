"""Linear heads on frozen features, and the class priors that adjust their logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

_L2_PENALTY = 0.1  # on the summed loss, for features scaled to a total variance of 1
_FEATURE_NORM = 10.0  # conditions the weights like the biases
_PSEUDOCOUNT = 0.5


def count_groups(classes: Tensor, domains: Tensor, class_count: int, domain_count: int) -> Tensor:
    """Return the [domain, class] numbers of images."""
    groups = domains * class_count + classes
    return groups.bincount(minlength=domain_count * class_count).view(domain_count, class_count)


def compute_log_priors(counts: Tensor) -> Tensor:
    """Return log p(class | domain) from [domain, class] `counts`, with additive smoothing."""
    smoothed = counts + _PSEUDOCOUNT
    return (smoothed / smoothed.sum(1, keepdim=True)).log()


def fit_logistic_regression(
    features: Tensor,
    classes: Tensor,
    class_count: int,
    offsets: Tensor | None = None,
    max_iterations: int = 100,
) -> tuple[Tensor, Tensor]:
    """Fit an L2-regularised softmax layer with L-BFGS.

    Args:
        offsets: [image, class] terms that are added to the logits during fitting only.

    Returns:
        The [class_count, feature] weight and the bias. Absent classes get zeros, and so do all
        classes if fewer than two are present or `features` is constant.
    """
    weight = features.new_zeros(class_count, features.shape[1])
    bias = features.new_zeros(class_count)
    present, targets = classes.unique(return_inverse=True)
    variance, centre = torch.var_mean(features, 0, correction=0)
    if len(present) < 2 or not variance.sum() > 0:
        return weight, bias
    scale = _FEATURE_NORM / variance.sum().sqrt()
    inputs = F.pad((features - centre) * scale, (0, 1), value=1)
    logit_offsets = 0 if offsets is None else offsets[:, present]
    # With two classes, the penalty is on the difference of the rows, as in the binary form.
    penalty = _L2_PENALTY * _FEATURE_NORM**2 / len(inputs) * (2 if len(present) == 2 else 1)
    solution = inputs.new_zeros(len(present), inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [solution], max_iter=max_iterations, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(inputs @ solution.T + logit_offsets, targets)
        loss = loss + penalty / 2 * solution[:, :-1].square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    weight[present] = solution.detach()[:, :-1] * scale
    bias[present] = solution.detach()[:, -1] - weight[present] @ centre
    return weight, bias
