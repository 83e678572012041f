"""How many updates a run makes for its steps, and its count of both."""

import math
from dataclasses import dataclass

from steadydream.config import BehaviorConfig, Config

EVALUATION_COUNT = 10  # in a run, unless eval.every is set
RATE_DECAY_POWER = 0.35


@dataclass
class Counters:
    steps: int = 0
    updates: int = 0
    updates_owed: float = 0.0
    seconds: float = 0.0
    """Spent collecting and updating: evaluation, logging and saving are left out."""
    update_seconds: float = 0.0
    offline_updates: int = 0
    """Those of `updates` that were made on logs or on a teacher's steps, before the agent acted."""


def replay_ratio(config: Config, steps: int) -> float:
    """Updates for each env step, once `steps` have been collected. Within the ramp it falls as 1 / steps."""
    if steps <= config.prefill:
        return 0.0
    final = 1 / config.steps_per_update
    return max(final, min(config.ramp_peak, final * config.ramp / steps))


def compute_rate_factor(config: BehaviorConfig, updates: int) -> float:
    """High rates propagate values quickly; later, their noise would exceed the differences between actions."""
    return max(config.min_rate_factor, math.pow(1 + updates / config.rate_decay_updates, -RATE_DECAY_POWER))


def count_updates(config: Config, steps: int) -> float:
    """The integral of `replay_ratio` over the first `steps`."""
    final = 1 / config.steps_per_update
    peak = max(final, config.ramp_peak)
    peak_end = final * config.ramp / peak

    def integrate(end: float) -> float:
        falling = final * config.ramp * math.log(min(end, config.ramp) / peak_end) if 0 < peak_end < end else 0.0
        return peak * min(end, peak_end) + falling + final * max(0, end - config.ramp)

    return integrate(max(steps, config.prefill)) - integrate(config.prefill)
