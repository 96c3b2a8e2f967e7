"""Replays a training step as one CUDA graph, instead of thousands of kernel launches."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Update = Callable[..., dict[str, Tensor]]  # maps a batch's uploaded arrays to its loss terms
_WARM_UP_STEPS = 2  # the first allocates state; the second is representative of later steps
_SYNCHRONISATION_WARNING = "called a synchronizing CUDA operation"


class CapturedUpdate:
    """Runs `update` eagerly during warm-up, then captures it and replays the graph.

    Each call performs exactly one update. An update that synchronises with the host, as some timm
    backbones do, cannot be captured and stays eager.
    """

    def __init__(self) -> None:
        self.graph: torch.cuda.CUDAGraph | None = None
        self._stream = torch.cuda.Stream()  # the default stream cannot be captured
        self._call_count = 0
        self._has_host_sync = False
        self._static_inputs: Sequence[Tensor] = ()
        self._static_terms: dict[str, Tensor] = {}

    def __call__(self, update: Update, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        self._call_count += 1
        if self._call_count <= _WARM_UP_STEPS:
            return self._run_warm_up_step(update, inputs)
        if self._has_host_sync:
            return update(*inputs)
        if self.graph is None:
            self.graph, self._static_inputs = torch.cuda.CUDAGraph(), inputs
            with torch.cuda.graph(self.graph, stream=self._stream):
                self._static_terms = update(*inputs)
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self.graph.replay()
        return {name: term.clone() for name, term in self._static_terms.items()}

    def _run_warm_up_step(self, update: Update, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        previous_mode = torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(torch.cuda.current_stream())
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            torch.cuda.set_sync_debug_mode(previous_mode or "warn")
            try:
                with torch.cuda.stream(self._stream):
                    terms = update(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._has_host_sync = any(
            _SYNCHRONISATION_WARNING in str(warning.message) for warning in caught_warnings
        )
        return terms
