"""What makes updates faster on this machine, and whether it pays for this run."""

import ctypes
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from steadydream.behavior.agent import Agent
from steadydream.config import Config
from steadydream.errors import UsageError
from steadydream.transition.cores import CORES
from steadydream.world.history import MOST_ENTRIES

BFLOAT16_FROM = 128 * 128  # weights in a typical layer; in smaller products the conversions cost more than they save
COMPILE_FROM_SECONDS = 1_200  # of eager updates to come. Compiling takes up to a tenth of that, the first time.
TAPE_UP_TO_SECONDS = 0.05  # of an eager update. In a larger one, skipping rows saves more.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def use_bfloat16(config: Config, device: torch.device) -> bool:
    if config.precision != "auto":
        return config.precision == "bfloat16"
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return native and config.model.units * max(config.model.units, config.model.state) >= BFLOAT16_FROM


def can_compile(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(find_spec("triton") and shutil.which(os.environ.get("CC", "cc")))
    return sys.platform == "linux" and bool(shutil.which(os.environ.get("CXX", "g++")))


def use_compiler(config: Config, device: torch.device) -> bool:
    """The choice rests on settings and not on a clock, so runs repeat."""
    if config.compile == "always" and not can_compile(device):
        raise UsageError("compile is always, but there is no compiler here (g++ on Linux; Triton for a GPU)")
    if config.compile != "auto":
        return config.compile == "always"
    gains = device.type == "cpu"  # on a GPU the gain has not been measured
    seconds = config.steps / config.steps_per_update * eager_seconds(config)
    return gains and seconds >= COMPILE_FROM_SECONDS and can_compile(device)


def use_capture(agent: Agent, compiled: bool) -> bool:
    """On a CPU it pays only for small updates. A user's core stays eager there: its Python may have effects."""
    config, observation = agent.config, agent.spaces.observation
    if not config.capture or agent.device.type == "cuda":
        return config.capture
    is_small = eager_seconds(config) < TAPE_UP_TO_SECONDS and observation.size <= MOST_ENTRIES
    is_small &= "image" not in agent.world.encoder.parts
    return is_small and not compiled and config.core in CORES


def eager_seconds(config: Config) -> float:
    """A rough cost of one eager update, fitted to one CPU core."""
    states = config.replay.batch * min(config.behavior.starts, config.replay.length) * config.horizon
    return 0.01 + 5e-10 * states * config.model.units * (config.model.state + 2 * config.model.units)


@contextmanager
def keep_freed_memory() -> Iterator[None]:
    """glibc hands large blocks back to the system at once, so each update would pay for its pages again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:  # there is no way to read the old values, so these are glibc's defaults
        libc.mallopt(M_MMAP_MAX, 65_536)
        libc.mallopt(M_TRIM_THRESHOLD, 128 * 1024)
        libc.malloc_trim(0)
