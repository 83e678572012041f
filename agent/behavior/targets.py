"""The critic's targets, on imagined and on replayed transitions; and the error that weights the imagined ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadydream.behavior.agent import Agent, Rollout
from steadydream.behavior.returns import compute_lambda_returns
from steadydream.fusion import fusable
from steadydream.maths import masked_mean
from steadydream.records import Batch, Rows, Scalars
from steadydream.world.rssm import Observed


class Transitions(NamedTuple):
    """Q(features, action) is to equal `returns`. The leading axes are time and sequence."""

    features: Tensor
    action: Tensor
    returns: Tensor
    weight: Tensor


class ImaginedTargets(NamedTuple):
    """For each state of a rollout except the last, [H, N, ...]."""

    transitions: Transitions
    value: Tensor  # the lambda-return under the actor, with its gradient to the continuous actions
    advantage: Tensor  # [H, N, K], of each value of each discrete choice
    state_weight: Tensor  # the discounted probability of reaching the state, times the weight of each step before it
    metrics: Scalars


@fusable
def compute_imagined_targets(
    agent: Agent, rollout: Rollout, start_is_terminal: Tensor, penalty_scale: Tensor | None
) -> ImaginedTargets:
    """Each imagined step is weighted by the model's measured error and by the gate's alpha.

    That weight multiplies lambda, so at 0 every value is the critic's own, and the agent learns from the replay alone.
    Values are those of the actor's likeliest discrete choices, and an unlikely choice cuts the trace, as in Tree Backup
    (Precup et al., 2000).
    """
    action, gamma, plant = rollout.actions.action, agent.compute_discount(), agent.world.rssm.plant
    reward, continues = agent.world.outcome(rollout.features[1:], action[:-1])
    outputs = agent.critic.target(rollout.features, action)
    q_value = agent.bound_value(agent.critic.decode_value(outputs, action))
    correction = torch.zeros_like(q_value)  # from Q at the sampled action to the state's value
    mode_ratio = torch.ones_like(rollout.alpha)
    if agent.actor.choices:
        greedy_action = agent.actor.make_greedy(rollout.actions)
        correction = agent.bound_value(agent.critic.decode_value(outputs, greedy_action)) - q_value
        mode_ratio = agent.actor.compute_mode_ratio(rollout.actions)[:-1].detach()
    uses_networks = ~plant.gives_dynamics if plant else torch.ones_like(gamma, dtype=torch.bool)
    if penalty_scale is not None:
        penalty = penalty_scale * uses_networks * agent.core.distrust(rollout.uncertainty)
        correction = correction - torch.cat([penalty, torch.zeros_like(penalty[:1])])

    imagination_weight = agent.compute_imagination_weight()
    step_weight = imagination_weight * torch.where(uses_networks, rollout.alpha, 1.0)
    discount, trace = gamma * continues, agent.config.return_lambda * step_weight * mode_ratio
    returns = compute_lambda_returns(reward + discount * correction[1:], discount, q_value[1:], trace.roll(-1, 0))
    value = torch.lerp(q_value[:-1], returns, trace) + correction[:-1]

    state_weight = torch.cat([~start_is_terminal[None], (discount * step_weight)[:-1].detach()]).cumprod(0)
    is_alive = torch.cat([~start_is_terminal[None], continues[:-1] > 0.5]).cumprod(0).bool()
    metrics = agent.core.rollout_metrics(rollout.alpha, is_alive) | {
        "behavior/imagination_weight": imagination_weight,
        "behavior/model_error_ratio": agent.compute_model_error_ratio(),
        "behavior/effective_horizon": torch.cat([step_weight[:1], trace[1:]]).cumprod(0).sum(0).mean(),
        "behavior/discount": gamma,
        "behavior/value": masked_mean(q_value[:-1].detach(), is_alive),
        "behavior/imagined_reward": masked_mean(reward.detach(), is_alive),
        "behavior/return_scale": agent.critic.get_return_range(),
    }
    transitions = Transitions(rollout.features[:-1], action[:-1], returns, state_weight * step_weight)
    return ImaginedTargets(transitions, value, outputs[:, :-1, :, 1:].mean(0), state_weight, metrics)


@torch.no_grad()
def compute_replayed_targets(agent: Agent, observed: Observed, batch: Batch, start_value: Tensor) -> Transitions:
    """One-step targets for the [T, B] transitions of `batch`.

    The last states, where rollouts started, have `start_value`. The others have the critic's own value.
    """
    rows, start_value = batch.rows.at(slice(1, None)), start_value.view(-1, len(batch.weight))
    earlier = slice(len(rows.reward) - len(start_value))
    legal = rows.legal[earlier] if agent.world.mask_head else None
    features = observed.state.features()
    value = torch.cat([agent.estimate_value(features[earlier], legal, sample=True), start_value])
    returns = _get_rewards(agent, features, rows) + agent.compute_discount() * ~rows.terminal * value
    previous_features = agent.world.rssm.get_previous_state(observed).features()
    return Transitions(previous_features, rows.action, returns, batch.weight * ~rows.first)


@torch.no_grad()
def measure_target_errors(agent: Agent, batch: Batch) -> Tensor:
    """Mean squared errors in predicting `reward + discount * next value`: the critic's, then the model's.

    The model's is the product of the errors of two independent samples, which leaves out its sampling variance.
    """
    world, rows, gamma = agent.world, batch.rows.at(slice(1, None)), agent.compute_discount()
    observed = world.observe_from(batch.memory, batch.rows, world.encoder.scale(batch.rows))
    features = observed.state.features()
    actual = _get_rewards(agent, features, rows) + gamma * ~rows.terminal * agent.estimate_value(features)
    previous = world.rssm.get_previous_state(observed)
    errors = [agent.critic(previous.features(), rows.action) - actual]
    prior = world.rssm.prior_of(observed)
    for _ in range(2):
        s = world.rssm.stochastic.imagine(prior, sample=True)
        features = world.rssm.make_next_state(previous, rows.action, observed.state.h, s).features()
        predicted_reward, continues = world.outcome(features, rows.action)
        errors.append(predicted_reward + gamma * continues * agent.estimate_value(features) - actual)
    critic_error, first, second = (torch.stack(errors) / agent.critic.std).asinh()  # limits the influence of outliers
    weight = batch.weight * ~rows.first
    return torch.stack([masked_mean(critic_error.square(), weight), masked_mean(first * second, weight)])


def _get_rewards(agent: Agent, features: Tensor, rows: Rows) -> Tensor:
    """The scaled rewards of `rows`. An outlier may be a glitch, so the reward head's robust estimate replaces it."""
    world = agent.world
    reward, estimates = world.reward_scale(rows.reward), world.reward_head(features, rows.action)
    estimate = torch.where(rows.terminal, estimates[..., 1], estimates[..., 0])
    return torch.where(reward.abs() > world.reward_scale.limit(), estimate, reward)
