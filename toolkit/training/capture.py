"""Running training steps as CUDA graphs, one per batch layout. A replay launches a whole step with one call."""

import warnings
from collections import Counter
from collections.abc import Callable

import torch

from toolkit.training.sampler import BatchLayout

WARMUP_STEPS = 2  # per layout: they choose kernels, compile, and allocate the optimizer's state
MAX_GRAPHS = 16  # images of many aspect ratios give many layouts, and the rest of them run uncaptured
SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"


class CapturedSteps:
    """Runs `step`, and replays it once its layout has recurred. The warm-up steps are real, so none is rolled back."""

    def __init__(self, step: Callable[[BatchLayout], None], device: torch.device) -> None:
        self.step = step
        self.device = device
        self.graphs: dict[BatchLayout, torch.cuda.CUDAGraph] = {}
        self.is_capturable = True  # False once the step has made the host wait, which CUDA forbids during capture
        self._run_counts = Counter[BatchLayout]()
        self._stream = torch.cuda.Stream(device)
        # No tensor that a step allocates outlives it, so the graphs can share memory and replay in any order.
        self._memory_pool = torch.cuda.graph_pool_handle()

    def __call__(self, layout: BatchLayout) -> None:
        if layout in self.graphs:
            self.graphs[layout].replay()
        elif not self.is_capturable or len(self.graphs) == MAX_GRAPHS:
            self.step(layout)
        elif self._run_counts[layout] < WARMUP_STEPS:
            self._warm_up(layout)
        else:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
                self.step(layout)
            self.graphs[layout] = graph
            graph.replay()

    def _warm_up(self, layout: BatchLayout) -> None:
        self._run_counts[layout] += 1
        main_stream = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(main_stream)
        with torch.cuda.stream(self._stream):
            if self._run_counts[layout] < WARMUP_STEPS:
                self.step(layout)
            else:
                self.is_capturable = not self._detect_synchronization(layout)
        main_stream.wait_stream(self._stream)

    def _detect_synchronization(self, layout: BatchLayout) -> bool:
        """Run the step, and return whether it read a value from the device or copied one from pageable memory."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self.step(layout)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        return any(SYNCHRONIZATION_WARNING in str(warning.message) for warning in caught)
