"""Whether a small push grows in a dream as fast as it does in the env. On an upright pole, that is its rate of fall."""

from statistics import median, median_low
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadydream.behavior.agent import Agent
from steadydream.envs.copies import AnyStream
from steadydream.envs.generators import EVALUATION_SEEDS, derive_seed
from steadydream.envs.masks import allows
from steadydream.envs.stream import TimeStep
from steadydream.evaluation.episodes import play
from steadydream.records import Rows, to_rows

EPISODES, LATEST_PUSH, PUSH = 8, 120, 0.1
DEPTH, LEAST_DEPTH, LONGEST_DELAY = 12, 4, 24  # decisions: for which a push is followed, and after which it may show


class Sensitivity(NamedTuple):
    """Medians over episodes. Gaps are in standardised units, from depth 1; rates are factors for one decision."""

    real_gap: list[float]
    dreamt_gap: list[float]
    real_rate: float
    dreamt_rate: float
    dead_time: int  # decisions before the push shows for good


@torch.no_grad()
def measure(agent: Agent, stream: AnyStream, seed: int, budget: int) -> tuple[Sensitivity | None, int]:
    """Within a budget of decisions; and the env steps that it took.

    None if the env does not repeat itself from a seed, its episodes are too short, or a push leaves no trace.
    """
    pushes, steps = [], 0
    for number in range(EPISODES):
        most = min(LATEST_PUSH + LONGEST_DELAY + DEPTH, budget // 2)
        if most < LEAST_DEPTH:
            break
        episode, twin, pushed = _play_twins(agent, stream, derive_seed(seed, EVALUATION_SEEDS, number), most)
        budget -= len(episode) + len(twin) - 2
        steps += sum(each.steps for each in episode + twin)
        if len(twin) >= pushed + LEAST_DEPTH and (push := _follow(agent, episode[: len(twin)], twin, pushed)):
            pushes.append(push)
    if not pushes:
        return None, steps
    depth = min(len(each.real_gap) for each in pushes)
    return Sensitivity(
        real_gap=np.median([each.real_gap[:depth] for each in pushes], 0).tolist(),
        dreamt_gap=np.median([each.dreamt_gap[:depth] for each in pushes], 0).tolist(),
        real_rate=median(each.real_rate for each in pushes),
        dreamt_rate=median(each.dreamt_rate for each in pushes),
        dead_time=median_low(each.dead_time for each in pushes),
    ), steps


def _play_twins(agent: Agent, stream: AnyStream, seed: int, most: int) -> tuple[list[TimeStep], list[TimeStep], int]:
    """Up to `most` decisions of an episode; its twin, with the same actions but for one; and the time of that one."""
    stream.restart(seed)
    episode = []
    for time_step in play(agent, stream, sample=False):
        episode.append(time_step)
        if time_step.last or len(episode) > most:
            break
    pushed = max(1, len(episode) - LONGEST_DELAY - DEPTH)
    actions = [each.action for each in episode]
    actions[pushed] = _push(agent, actions[pushed], episode[pushed - 1].legal)
    stream.restart(seed)
    twin = [stream.advance(actions[0])]
    for action in actions[1:]:
        if twin[-1].last or not allows(twin[-1].legal, action):
            break
        twin.append(stream.advance(action))
    return episode, twin, pushed


def _follow(agent: Agent, episode: list[TimeStep], twin: list[TimeStep], pushed: int) -> Sensitivity | None:
    rows = [to_rows(each, agent.device) for each in (episode, twin)]
    pair, world = Rows(*(torch.stack(columns, 1) for columns in zip(*rows, strict=True))), agent.world
    real = _distance(_joined(agent, world.encoder.scale(pair)._asdict()))
    if real[:pushed].any():
        return None
    observed = world.observe(world.rssm.initial(2), pair.at(slice(pushed)), sample=False)
    features = world.rssm.predict(observed.state.at(-1), pair.action[pushed:])
    real, imagined = real[pushed:], _distance(_joined(agent, world.decode(features)))
    for delay in range(len(real) - LEAST_DEPTH + 1):
        end = min(delay + DEPTH, len(real))
        if real[delay:end].all():
            rates = (_rate(gaps[delay:end]) for gaps in (real, imagined))
            return Sensitivity(real[:end].tolist(), imagined[:end].tolist(), next(rates), next(rates), delay)
    return None


def _rate(gaps: np.ndarray) -> float:
    """Over the second half, by when the push has settled."""
    half = len(gaps) // 2
    return float((gaps[-1] / gaps[half - 1]) ** (1 / (len(gaps) - half))) if gaps[half - 1] else 0.0


def _joined(agent: Agent, parts: dict[str, Tensor]) -> Tensor:
    """The vector's squashing is undone, or a gap would seem to grow whenever the state nears its mean."""
    unsquash = agent.world.encoder.standardizer.unsquash
    return torch.cat([(unsquash(each) if name == "vector" else each).flatten(2) for name, each in parts.items()], -1)


def _distance(pair: Tensor) -> np.ndarray:
    return (pair[:, 0] - pair[:, 1]).norm(dim=-1).numpy()


def _push(agent: Agent, action: np.ndarray, legal: np.ndarray) -> np.ndarray:
    """Continuous entries move a little towards the middle. With none, the first choice takes another legal value."""
    codec, action = agent.spaces.action, action.copy()
    if codec.continuous:
        action[: codec.continuous] -= np.copysign(PUSH, action[: codec.continuous])
    else:
        values = np.flatnonzero(legal[: codec.choices[0]])
        action[values] = np.roll(action[values], 1)
    return action
