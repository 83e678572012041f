"""The agent's networks: a world model, an actor and a critic. It acts in the env and in imagination."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from steadydream.behavior.actor import ActionSample, Actor
from steadydream.behavior.critic import Critic
from steadydream.behavior.objectives import ContinuousObjective, DiscreteObjective
from steadydream.behavior.reference import Reference
from steadydream.behavior.returns import Discount
from steadydream.config import Config
from steadydream.envs.spaces import Spaces
from steadydream.fusion import fusable
from steadydream.layers import for_products, trainable
from steadydream.maths import ClipRows, bounded
from steadydream.modes import without_autocast
from steadydream.records import Rows, State
from steadydream.transition.base import Step, Stepper, Transition, may_skip_rows
from steadydream.transition.cores import CORES, Core
from steadydream.world.model import WorldModel
from steadydream.world.rssm import Observed

LINEAR_VIEW = 20  # agent steps
ACTOR_DECAY_RATIO = 1 / 30
NEGLIGIBLE_ERROR = 2e-3  # squared, in variances of the returns


class Rollout(NamedTuple):
    """`actions[t]` leads from `features[t]` to `features[t + 1]`. The last action is only for bootstrapping."""

    features: Tensor  # [H + 1, N, F]
    actions: ActionSample  # [H + 1, N, ...]
    alpha: Tensor  # [H, N]
    uncertainty: Tensor  # [H, N]


class Agent(nn.Module):
    constraint_weight: Tensor  # scales `behavior.imitation` and `behavior.caution`; decays from 1 in online training
    weight_decay_mask: Tensor  # [F]
    target_errors: Tensor  # running mean squared errors in predicting one-step targets: the critic's, then the model's

    def __init__(self, config: Config, spaces: Spaces, core: Core | None = None) -> None:
        """`core` is needed if the settings name a user's own."""
        super().__init__()
        self.config, self.spaces = config, spaces
        self.world = WorldModel(config, spaces, core or CORES[config.core])
        features, history, action, reference = self.world.feature_size, self.world.rssm.history, spaces.action, None
        if config.behavior.reference and action.continuous and history.size and not self.world.keypoints:
            reference = Reference(features, config.model.state, history, action.continuous)
        self.actor = Actor(features, action.continuous, action.choices, config.model, reference)
        self.critic = Critic(features, self.world.rssm.memory_size, action, config)
        self.discount = Discount(config.behavior.discount, config.behavior.view)
        self.continuous_objective = ContinuousObjective(config.behavior)
        self.discrete_objective = DiscreteObjective(config.behavior)
        self.register_buffer("target_errors", torch.zeros(2))
        self.register_buffer("constraint_weight", torch.ones(()), persistent=False)
        self.register_buffer("weight_decay_mask", self.world.rssm.make_weight_decay_mask(), persistent=False)
        self._world_weights = trainable(self.world)
        if self.device.type != "meta":  # where weights are only counted, arithmetic would import the compiler
            self._decay_weights(self.actor.net.get_parameter("hidden.0.weight"), rate=1)

    @property
    def core(self) -> Transition:
        return self.world.rssm.core

    @property
    def device(self) -> torch.device:
        return self.target_errors.device

    @torch.inference_mode()
    def act(self, state: State, rows: Rows, sample: bool, guess_mask: bool = False) -> tuple[State, Tensor, Observed]:
        """Observe one time step of each of B envs. Returns the new states, the next encoded actions, and the step."""
        with without_autocast(rows.vector.device.type):
            observed = self.perceive(state, rows, sample)
            features, legal = observed.state.features(), None
            if guess_mask:
                legal = self.world.legal(features, sample=False)
            elif self.actor.choices and not (may_skip_rows(self.device) and rows.legal.all()):
                legal = rows.legal
            return observed.state, self.actor(features, sample, legal).action, observed

    def perceive(self, state: State, rows: Rows, sample: bool) -> Observed:
        posterior = self.world.encode(self.world.encoder.scale(rows))
        return self.world.rssm.observe_one(state, posterior, rows.action, rows.first, sample)

    def imagine(self, state: State, horizon: int, legal: Tensor | None = None) -> Rollout:
        """Roll [N] states forward under the actor. `legal` is their action mask, if it is known."""
        advance = self.core.bind(may_skip_rows(self.device), filtering=not self.config.behavior.caution)
        features, steps = [for_products(state.features())], []
        actions = [self._sample_action(features[0], legal)]
        for _ in range(horizon):
            state, next_features, next_action, step = self._imagine_step(advance, state, actions[-1].action)
            features.append(next_features)
            actions.append(next_action)
            steps.append(step)
        return Rollout(
            features=torch.stack(features),
            actions=ActionSample(*map(torch.stack, zip(*actions, strict=True))),
            alpha=torch.stack([step.alpha for step in steps]),
            uncertainty=torch.stack([step.uncertainty for step in steps]),
        )

    def estimate_value(self, features: Tensor, legal: Tensor | None = None, sample: bool = False) -> Tensor:
        """Q at the actor's mode, in typical rewards. With `sample`, the continuous part of the action is sampled."""
        legal = self.world.legal(features, sample=False) if legal is None else legal
        return self.bound_value(self.critic(features, self.actor.make_greedy(self.actor(features, sample, legal))))

    def bound_value(self, value: Tensor) -> Tensor:
        """Clamp a bootstrapped value to what the observed rewards can sum to. The gradient is not clamped."""
        return bounded(value, self.world.reward_scale.compute_value_range(self.compute_discount()))

    def compute_discount(self) -> Tensor:
        """It is lower for a linear plant under a reference controller, which already handles the long term."""
        gamma, plant, reference = self.discount(), self.world.rssm.plant, self.actor.reference
        if plant and reference and self.config.behavior.discount is None:
            is_linear = plant.gives_dynamics & reference.weight.any()
            return torch.where(is_linear, gamma.clamp_max(1 - 1 / LINEAR_VIEW), gamma)
        return gamma

    def compute_model_error_ratio(self) -> Tensor:
        """The model's squared error in predicting real one-step targets, divided by the critic's."""
        critic_error, model_error = self.target_errors.unbind()
        return model_error.clamp_min(0) / (critic_error + NEGLIGIBLE_ERROR)

    def compute_imagination_weight(self) -> Tensor:
        """Near 1 for a model that predicts better than the critic, and near 0 for one that predicts far worse."""
        config = self.config.behavior
        return config.imagination / (1 + (self.compute_model_error_ratio() / config.model_error_tolerance).square())

    def decay_memory_weights(self, rate_factor: Tensor) -> None:
        """Decay the weights on h and the history, so that only those with a consistent gradient persist.

        The memory identifies the trajectory that a state belongs to. Without decay, both networks overfit to it.
        As in AdamW, the decay follows the schedule of each learning rate, given by `rate_factor`.
        """
        if rate := self.config.behavior.memory_decay:
            self._decay_weights(self.critic.online.projection, rate * rate_factor.square())
            self._decay_weights(self.actor.net.get_parameter("hidden.0.weight"), ACTOR_DECAY_RATIO * rate * rate_factor)

    @contextmanager
    def freeze_world_model(self) -> Iterator[None]:
        """Disable `requires_grad` on the world model's parameters, so that the actor's loss cannot train them."""
        for weight in self._world_weights:
            weight.requires_grad = False
        try:
            yield
        finally:
            for weight in self._world_weights:
                weight.requires_grad = True

    def _decay_weights(self, weight: Tensor, rate: Tensor | float) -> None:
        weight.detach().mul_(1 - rate * self.weight_decay_mask[: weight.shape[1]])

    def _sample_action(self, features: Tensor, legal: Tensor | None = None) -> ActionSample:
        """The gradient reaches an action through its consequences, and not through the later actions."""
        legal = self.world.legal(features, sample=True) if legal is None else legal
        config = self.config.behavior
        epsilon = config.epsilon / max(1, len(self.actor.choices))
        sample = self.actor(features.detach(), True, legal, epsilon)
        if self.actor.continuous and config.clip:
            sample = sample._replace(action=ClipRows.apply(sample.action, config.clip))
        return sample

    @fusable
    def _imagine_step(self, advance: Stepper, state: State, action: Tensor) -> tuple[State, Tensor, ActionSample, Step]:
        state, step = self.world.rssm.imagine_one(advance, state, action)
        features = for_products(state.features())
        return state, features, self._sample_action(features), step
