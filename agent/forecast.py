"""What the world model expects to follow a state, in the env's own terms."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadydream.behavior.agent import Agent
from steadydream.envs.images import IMAGE_SIDE
from steadydream.modes import PrivateGenerator
from steadydream.records import State
from steadydream.transition.base import may_skip_rows
from steadydream.transition.controls import ShuffledTransition
from steadydream.transition.cores import CORES

MOST_NUMBERS = 250_000_000  # in the result of one call


class Future(NamedTuple):
    """Each array is [samples, steps, ...]. Entry t follows action t."""

    observations: Any
    """Nested as the space is."""
    actions: Any
    rewards: np.ndarray
    continues: np.ndarray
    """The chance that the episode does not terminate at this step, if it has come so far."""
    uncertainty: np.ndarray | None
    """In thresholds. None without an ensemble."""


@torch.inference_mode()
def forecast(
    agent: Agent, state: State, taken: Tensor, actions: Tensor, steps: int, samples: int | None, seed: int
) -> Future:
    """From one state. Of the encoded actions, some were `taken` since then. When the others end, the actor's follow.

    The model moves by decisions. It takes the mean of a decision's actions, and each of its steps gets its last
    observation and an equal share of its reward.
    """
    world, repeat, count = agent.world, agent.config.action_repeat, samples or 1
    _require_room(agent, count, steps)
    reach = world.encoder.reach()
    if world.rssm.stochastic.direct:
        latest = _unscaled(agent, state.features())[0][0]
        reach = torch.stack([reach[0].minimum(latest), reach[1].maximum(latest)])
    state = State(*(part.expand(count, -1) for part in state))
    advance, decisions = agent.core.bind(may_skip_rows(agent.device)), []
    # The generator intercepts every torch call, which is slow, so it covers the core only if that may draw.
    generator = PrivateGenerator(agent.device, seed)
    is_deterministic = agent.config.core in CORES and not isinstance(agent.core, ShuffledTransition)
    core_generator = nullcontext() if is_deterministic else generator
    known = torch.cat([taken, actions])
    for start in range(0, len(taken) + steps, repeat):
        if start < len(known):
            action = known[start : start + repeat].mean(0).expand(count, -1)
        else:
            features = state.features()
            action = agent.actor(features, sample=False, legal=world.legal(features, sample=False)).action
        with core_generator:
            step, prior = world.rssm.predict_prior(advance, state, action)
        with generator:
            s = world.rssm.stochastic.imagine(prior, sample=samples is not None)
        state = world.rssm.make_next_state(state, action, step.state, s)
        features = state.features()
        reward, goes_on = world.outcome(features, action)
        reward, goes_on = reward * world.reward_scale.typical() / repeat, goes_on ** (1 / repeat)
        uncertainty = agent.core.in_thresholds(step.uncertainty)
        decisions.append((*_unscaled(agent, features), action, reward, goes_on, uncertainty))

    decision_of_step = (len(taken) + torch.arange(steps)) // repeat
    vector, image, chosen, rewards, continues, thresholds = (
        torch.stack(column, 1).cpu()[:, decision_of_step].numpy() for column in zip(*decisions, strict=True)
    )
    vector = vector.clip(*reach.cpu().numpy())  # scaling rounds, and must not carry an entry past a limit of its space
    chosen[:, : len(actions)] = actions[:steps].cpu().numpy()
    return Future(
        observations=agent.spaces.observation.decode(vector, image),
        actions=agent.spaces.action.decode(chosen),
        rewards=rewards,
        continues=continues,
        uncertainty=thresholds if agent.core.has_ensemble else None,
    )


def _unscaled(agent: Agent, features: Tensor) -> tuple[Tensor, Tensor]:
    """The vector and the images."""
    encoder, parts = agent.world.encoder, agent.world.decode(features)
    vector = parts.get("vector", features[:, :0])
    image = parts.get("image", features.new_zeros(len(features), 0, IMAGE_SIDE, IMAGE_SIDE))
    return encoder.standardizer.invert(vector), encoder.image_standardizer.invert(image)


def _require_room(agent: Agent, samples: int, steps: int) -> None:
    observation = agent.spaces.observation
    per_step = observation.size + observation.pixels + agent.spaces.action.size + 3
    numbers = max(samples * steps * per_step, 10 * samples * agent.world.feature_size, 1_000 * steps)
    if numbers > MOST_NUMBERS:
        raise ValueError(f"{samples:,} samples of {steps:,} steps are too many for one call; ask for fewer at a time")
