"""The learning rate schedule."""

import math

from redomain.config.settings import Train


def compute_schedule_factor(settings: Train, step: int, step_count: int) -> float:
    """Return the multiplier of the learning rate at the zero-based `step` of `step_count`."""
    factor = 0.1 ** sum(step >= fraction * step_count for fraction in settings.lr_decay_at)
    warm_up_steps = round(settings.lr_warm_up * step_count)
    if step < warm_up_steps:
        return factor * (step + 1) / warm_up_steps
    if settings.lr_schedule == "cosine":
        progress = (step - warm_up_steps) / max(1, step_count - warm_up_steps)
        return factor * (1 + math.cos(math.pi * progress)) / 2
    return factor
