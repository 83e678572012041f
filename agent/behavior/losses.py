"""Every loss of an update, and its weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadydream.behavior.actor import ActionSample
from steadydream.behavior.agent import Agent
from steadydream.behavior.targets import Transitions, compute_imagined_targets, compute_replayed_targets
from steadydream.config import Config
from steadydream.envs.images import IMAGE_SIDE
from steadydream.envs.spaces import Spaces
from steadydream.maths import masked_mean
from steadydream.records import Batch, Scalars, State
from steadydream.world.rssm import Observed

CLONING_TOLERANCE = 0.01  # below this error, the cloning loss is linear in it; above, logarithmic
DISCRETE_CLONING_SCALE = 10  # the discrete objective has a much larger gradient than the continuous one
MOTION_WEIGHT = 0.15  # with more, keypoints leave what is hard to foresee, such as a limb
IMAGE_WORTH = 2  # all images together count as this many entries of a vector


def get_loss_scales(config: Config, spaces: Spaces) -> dict[str, float]:
    """By name, for all but the core's own losses."""
    model, pixels = config.model, spaces.observation.channels * IMAGE_SIDE**2
    return {
        "vector": model.reconstruction,
        "image": model.reconstruction * IMAGE_WORTH / max(1, pixels),
        "sketch": 1.0,
        "motion": MOTION_WEIGHT,
        "reward": model.reward,
        "continue": 1.0,
        "mask": 1.0,
        "memory": model.memory,
        "dynamics": 1.0,
        "ridge": model.ridge,
        "representation": model.representation,
        "actor": 1.0,
        "imitation": config.behavior.imitation * (DISCRETE_CLONING_SCALE if spaces.action.choices else 1),
        "critic": 1.0,
    }


class LossOutput(NamedTuple):
    losses: Scalars  # unweighted
    metrics: Scalars
    observed: Observed
    replayed: Transitions


def compute_losses(agent: Agent, batch: Batch) -> LossOutput:
    """The world model's losses on the batch; then the actor's and the critic's, from its last states."""
    config, (observed, losses, metrics) = agent.config.behavior, agent.world.losses(batch)
    last = slice(-min(config.starts, len(observed.alpha)), None)
    rows, penalty_scale = batch.rows.at(last), None
    if config.imitation or config.caution:
        previous = agent.world.rssm.get_previous_state(observed).features().detach()
        errors = agent.actor.compute_cloning_error(previous, batch.rows.action[1:])
        cloning = (masked_mean(errors, ~batch.rows.first[1:]) / CLONING_TOLERANCE).log1p()
        losses["imitation"] = agent.constraint_weight * cloning
        if config.caution and agent.core.has_ensemble:
            # The more predictable the replayed actions are, the less the model can know about other actions.
            penalty_scale = config.caution * agent.constraint_weight * (-cloning.detach()).exp()
    with agent.freeze_world_model():
        starts = State(*(part[last].detach().flatten(0, 1) for part in observed.state))
        legal = rows.legal.flatten(0, 1) if agent.world.mask_head else None
        rollout = agent.imagine(starts, agent.config.horizon, legal)
        targets = compute_imagined_targets(agent, rollout, rows.terminal.flatten(), penalty_scale)
    replayed = compute_replayed_targets(agent, observed, batch, targets.value[0].detach())
    losses["critic"] = _compute_critic_loss(agent, replayed, targets.transitions)

    actions, actor_losses = ActionSample(*(part[:-1] for part in rollout.actions)), []
    if agent.actor.continuous:
        value = targets.value / agent.critic.get_return_range()
        actor_losses.append(agent.continuous_objective(agent.actor, actions, value, targets.state_weight))
    if agent.actor.choices:
        actor_losses.append(agent.discrete_objective(agent.actor, actions, targets.advantage, targets.state_weight))
    losses["actor"] = torch.stack([loss for loss, _ in actor_losses]).sum()
    for _, actor_metrics in actor_losses:
        metrics |= actor_metrics
    return LossOutput(losses, metrics | targets.metrics, observed, replayed)


def _compute_critic_loss(agent: Agent, replayed: Transitions, imagined: Transitions) -> Tensor:
    """At full weight, the imagined transitions together count as much as the replayed ones."""
    replayed = replayed._replace(weight=agent.config.behavior.replay_value * replayed.weight / replayed.weight.numel())
    imagined = imagined._replace(weight=imagined.weight / imagined.weight.numel())
    features, action, returns, weight = (
        torch.cat([real.flatten(0, 1), synthetic.flatten(0, 1)]).detach()
        for real, synthetic in zip(replayed, imagined, strict=True)
    )
    return (weight * agent.critic.compute_loss(features, action, returns)).sum()
