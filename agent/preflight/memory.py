"""How much memory a run will need, worked out before any is taken."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch.overrides import TorchFunctionMode

from steadydream.behavior.agent import Agent
from steadydream.config import Config
from steadydream.envs.images import IMAGE_SIDE
from steadydream.envs.spaces import Spaces
from steadydream.errors import UsageError
from steadydream.modes import default_modes
from steadydream.storage.replay import Replay
from steadydream.transition.cores import CORES

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Needs(NamedTuple):
    """Bytes. The last two are estimates of one update's intermediate results."""

    replay: int
    weights: int
    batch: int
    imagination: int


REMEDIES = {
    "replay": "replay.capacity",
    "weights": "model.state, model.units or transition.units",
    "batch": "replay.batch or replay.length",
    "imagination": "horizon, behavior.starts or replay.batch",
}


class Uninitialised(TorchFunctionMode):
    """Skips in-place operations. On the meta device they do nothing, and import the compiler to do it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.endswith("_") and not func.__name__.endswith("__"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


@default_modes()
def needs(config: Config, spaces: Spaces, logged: int = 0) -> Needs:
    """A user's core is counted as the gated one: its constructor may need real values, which the meta device lacks."""
    try:
        with torch.device("meta"), Uninitialised():
            agent = Agent(config, spaces, CORES.get(config.core, CORES["gated"]))
        replay = Replay.for_agent(agent, logged)
    except (RuntimeError, TypeError) as error:  # more bytes than 64 bits can count
        raise UsageError(
            f"these sizes fit in no memory. Lower {REMEDIES['weights']}, or {REMEDIES['replay']}."
        ) from error
    model, features, observation = config.model, agent.world.feature_size, spaces.observation
    head = 3 * model.units * model.layers + 5 * model.bins
    pixels = IMAGE_SIDE**2 * (4 * observation.channels + model.channels) if observation.channels else 0
    per_row = 30 * features + 4 * head + 20 * config.transition.units + 4 * observation.size + pixels
    starts = config.replay.batch * min(config.behavior.starts, config.replay.length)
    per_step = 3 * features + (1 + model.critics) * head + 4 * spaces.action.size
    # A gradient through the dynamics keeps every imagined step's intermediate results.
    dynamics = 10 * features + 20 * config.transition.units if spaces.action.continuous else 0
    return Needs(
        replay=replay.nbytes,
        weights=5 * sum(each.nbytes for each in agent.parameters()),  # with gradients, two moments and an average
        batch=4 * config.replay.batch * config.replay.length * per_row,
        imagination=4 * starts * config.horizon * (per_step + dynamics),
    )


def available(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    process = psutil.Process()
    limits = [psutil.virtual_memory().available]
    if sys.platform == "linux":  # containers, Slurm and ulimit all set caps that the figure above does not show
        used = process.memory_info()
        caps = [path.read_text().strip() for path in map(Path, CGROUP_LIMITS) if path.exists()]
        limits += [int(cap) - used.rss for cap in caps if cap.isdigit()]
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(cap - used.vms)
    return int(min(limits))


def require(config: Config, spaces: Spaces, device: torch.device, logged: int = 0) -> int:
    """The bytes that the run needs, or a refusal if they are not free."""
    parts = needs(config, spaces, logged)._asdict()
    total, free = sum(parts.values()), available(device)
    if total > free:
        largest = max(parts, key=parts.__getitem__)
        raise UsageError(
            f"this run needs about {size_text(total)} of memory ({size_text(parts[largest])} for the {largest}), "
            f"but {size_text(free)} is free on the {device.type}. Lower {REMEDIES[largest]}."
        )
    return total


def size_text(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 0.1):.1f} MB"
