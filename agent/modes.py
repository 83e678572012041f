"""torch's global state. The agent's work must not depend on the caller's, nor change it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

SAMPLING_FUNCTIONS = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.rand_like, torch.randn_like),
    *(torch.normal, torch.bernoulli, torch.multinomial, Tensor.normal_, Tensor.uniform_, Tensor.exponential_),
}


@contextmanager
def default_modes() -> Iterator[None]:
    """Gradients on, and float32. Only for the agent's own work: the user's env and callback keep the user's modes."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad(), without_autocast("cpu"), without_autocast("cuda"):
            yield
    finally:
        torch.set_default_dtype(before)


def without_autocast(kind: str) -> AbstractContextManager[object]:
    """It costs almost nothing where autocast is off anyway."""
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def forked_random(device: torch.device) -> AbstractContextManager[None]:
    """A context that puts torch's random state back afterwards."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


class PrivateGenerator(TorchFunctionMode):
    """While entered, this thread's draws follow `seed`. The global generator, which threads share, is not used."""

    def __init__(self, device: torch.device, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator(device).manual_seed(int(seed))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SAMPLING_FUNCTIONS:
            return func(*args, **{"generator": self._generator} | (kwargs or {}))
        return func(*args, **kwargs) if kwargs else func(*args)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draws on this device follow `seed`, and cost the caller none."""
    with forked_random(device):
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(int(seed))
        yield
