"""Isolates a caller from labellers, which seed torch's global CPU generator."""

import sys
from contextlib import AbstractContextManager, nullcontext


def preserve_generator_state() -> AbstractContextManager[None]:
    """Return a context manager that restores the state of torch's global CPU generator on exit.

    It does not import torch: a caller that has not imported it has no generator state to keep.
    """
    torch = sys.modules.get("torch")
    return torch.random.fork_rng([]) if torch else nullcontext()
