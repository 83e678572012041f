"""Running the update from a recording: a CUDA graph on a GPU, and a tape on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from steadydream.errors import reason, warn
from steadydream.fusion import fixed_shapes
from steadydream.recording import HostReads, Recorder
from steadydream.tape import Tape

# Eager calls. On a GPU they create the libraries' workspaces. On a CPU they spare a tiny run the cost of recording.
WARM_UP = {"cuda": 3, "cpu": 24}


class Captured:
    """Calls a function that has fixed shapes, reads nothing on the host, and changes tensors only in place.

    If it turns out not to be one, it is called as it is, and a warning says why. On a CPU it may also branch on
    flags that it does not set, and is recorded anew whenever one has changed.
    """

    def __init__(self, function: Callable[[], None], device: torch.device) -> None:
        self._function, self._device = function, device
        self._warm_up = WARM_UP[device.type]
        self._replay: Callable[[], None] | None = None
        self._flags: dict[torch.Tensor, bool] = {}
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # cuBLAS has a workspace for each

    def __call__(self) -> None:
        if self._replay and all(bool(flag) == value for flag, value in self._flags.items()):
            self._replay()
        elif self._warm_up:
            self._warm_up -= 1
            with self._on_own_stream():
                self._function()
        else:
            self._replay = self._record()

    def _record(self) -> Callable[[], None]:
        """It also makes one call, which looks for obstacles: a capture does not notice them all."""
        recorder, self._flags = Recorder(self._device, keep=not self._stream), {}
        with self._on_own_stream(), fixed_shapes(), recorder, HostReads(recorder):
            self._function()
        if recorder.obstacle:
            return self._give_up(recorder.obstacle)
        if not self._stream:
            self._flags = recorder.flags
            return Tape(recorder.calls)
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.device(self._device), self._on_own_stream(), torch.cuda.graph(graph, stream=self._stream):
                self._function()  # recorded, not run
        except RuntimeError as error:
            _release_generator(self._device)
            return self._give_up(reason(error))
        return graph.replay

    def _give_up(self, why: str) -> Callable[[], None]:
        warn(f"the update cannot be captured, and goes on more slowly without: {why}")
        return self._function

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if not self._stream:
            yield
            return
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)


def _release_generator(device: torch.device) -> None:
    """After a failed capture, torch's generator still counts as capturing, and refuses to draw."""
    generator = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    generator.graphsafe_set_state(generator.clone_state())
