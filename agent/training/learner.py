"""One update: sample, compute the losses, step. The whole of it may be replayed from a recording."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from steadydream.behavior.agent import Agent
from steadydream.behavior.losses import compute_losses, get_loss_scales
from steadydream.behavior.targets import Transitions, measure_target_errors
from steadydream.errors import RunError
from steadydream.fusion import fusing
from steadydream.maths import weighted
from steadydream.modes import default_modes
from steadydream.preflight import acceleration
from steadydream.records import Batch, Scalars
from steadydream.storage.replay import Replay
from steadydream.training.averaging import AveragedAgent
from steadydream.training.capture import Captured
from steadydream.training.optimizer import FlatAdam, flatten
from steadydream.training.schedule import compute_rate_factor
from steadydream.training.soap import FlatSoap
from steadydream.transition.base import as_tags

CALIBRATE_EVERY, REFRESH_EVERY, MEASURE_EVERY = 8, 16, 16  # updates
TARGET_ERROR_RATE = 0.2  # of the running mean, per measurement
SETTLED = 256  # updates, after which the preconditioner is refreshed a quarter as often
FIRST_ROWS = 2_000  # of each env, from which the model takes its units


def make_optimizers(agent: Agent) -> dict[str, FlatAdam]:
    config, critic = agent.config, agent.critic.online
    covered = {weight for part in (agent.world, agent.actor, critic) for weight in part.parameters()}
    for name, weight in agent.named_parameters():
        if weight.requires_grad and weight not in covered:
            raise RuntimeError(f"{name} belongs to no optimiser")
    if config.model.optimizer == "soap":
        model: FlatAdam = FlatSoap(agent.world, config.model.lr, agent.world.main_weights())
    else:
        model = FlatAdam(agent.world, config.model.lr)
    return {
        "model": model,
        "actor": FlatAdam(agent.actor, config.behavior.actor_lr),
        "critic": FlatSoap(critic, config.behavior.critic_lr, [critic.projection, *critic.weights]),
    }


class Learner:
    """`_update` has fixed shapes, reads nothing on the host and changes tensors only in place. Keep it so."""

    def __init__(self, agent: Agent, replay: Replay, inherited: bool = False) -> None:
        """`inherited` weights come with their units."""
        self.agent, self.replay, self._has_units = agent, replay, inherited
        config, self._on_gpu = agent.config, agent.device.type == "cuda"
        self.bfloat16 = acceleration.use_bfloat16(config, agent.device)
        self.compiled = acceleration.use_compiler(config, agent.device)
        self._average = AveragedAgent(agent)
        self.optimizers = make_optimizers(agent)
        self._target_critic = flatten(agent.critic.target.parameters())
        self._rate_factor = torch.ones((), device=agent.device)
        self._loss_scales = get_loss_scales(config, agent.spaces) | agent.core.loss_scales
        self._names: list[str] = []
        self._totals: Tensor | None = None  # of the figures of those names
        self._calibration: Scalars = {}
        self._updates = self._count = 0
        self._step: Callable[[], None] = self._update
        if acceleration.use_capture(agent, self.compiled):
            self._step = Captured(self._update, agent.device)

    @default_modes()
    def prepare(self) -> None:
        """Before the first update, the model takes its units from the experience so far."""
        replay, self._has_units = self.replay, True
        self.agent.world.prepare(replay.read(replay.slots(max(replay.start, replay.end - FIRST_ROWS), replay.end)))

    @default_modes()
    def update(self, count: int) -> None:
        if not self._has_units:
            self.prepare()
        self.agent.world.bound_entries()
        for _ in range(count):
            self._set_rates()
            self._step()
            self._run_periodic_work()
            self._updates += 1
        self._count += count
        if self._on_gpu:  # acting waits for the updates anyway; waiting here puts their time in the right account
            torch.cuda.synchronize(self.agent.device)

    @default_modes()
    def warm_up_critic(self) -> None:
        """One update of the critic alone, on the returns of the fixed actor."""
        agent, objectives = self.agent, nn.ModuleList([self.agent.continuous_objective, self.agent.discrete_objective])
        coefficients = copy.deepcopy(objectives.state_dict())  # they must not adapt while the actor cannot respond
        losses, _, _, replayed = compute_losses(agent, self._sample_batch())
        losses["critic"].backward()
        with torch.no_grad():
            self.optimizers["critic"].step()
            self._update_target_critic(replayed)
            if agent.critic.warmup_updates.sub_(1) % REFRESH_EVERY == 0:
                self.optimizers["critic"].refresh()
        objectives.load_state_dict(coefficients)

    @default_modes()
    @torch.no_grad()
    def averaged(self) -> Agent:
        return self._average.complete()

    def synchronize_units(self) -> None:
        """Give the averaged agent the latest observation units, for parameters that are fitted in those."""
        self._average.copy_latest_units()

    def take_metrics(self) -> dict[str, float]:
        """The mean of each figure over the updates since the last call, and those of the latest calibration."""
        metrics = {name: float(value) for name, value in self._calibration.items()}
        if self._totals is not None and self._count:
            metrics |= dict(zip(self._names, (self._totals / self._count).tolist(), strict=True))
            self._totals.zero_()
            self._count = 0
        return metrics

    def moments(self) -> dict[str, list[Tensor]]:
        return {name: each.moments for name, each in self.optimizers.items()}

    def restore(self, moments: dict[str, list[Tensor]], average: dict[str, Tensor], updates: int) -> None:
        """An optimizer that `moments` lacks stays in its initial state."""
        for name, saved_moments in moments.items():
            for target, saved in zip(self.optimizers[name].moments, saved_moments, strict=True):
                target.copy_(saved)
        self._average.agent.load_state_dict(average)
        self._updates, self._has_units = updates, self._has_units or updates > 0

    def _set_rates(self) -> None:
        config = self.agent.config.behavior
        factor = compute_rate_factor(config, self._updates)
        self.optimizers["critic"].lr.fill_(factor**2 * config.critic_lr)
        self.optimizers["actor"].lr.fill_(factor * config.actor_lr)
        self._rate_factor.fill_(factor)

    def _run_periodic_work(self) -> None:
        """The work that is not part of the recorded update."""
        agent, updates = self.agent, self._updates
        if updates % CALIBRATE_EVERY == 0:
            with torch.no_grad():
                self._calibration = as_tags(agent.core.recalibrate())
        if updates % (REFRESH_EVERY if updates < SETTLED else 4 * REFRESH_EVERY) == 0:
            for optimizer in self.optimizers.values():
                optimizer.refresh()
        if updates % MEASURE_EVERY == 0:
            agent.target_errors.lerp_(measure_target_errors(agent, self._sample_batch()), TARGET_ERROR_RATE)

    def _update_target_critic(self, replayed: Transitions) -> None:
        target_update_rate = self._rate_factor * self.agent.config.behavior.slow_rate
        self._target_critic.lerp_(self.optimizers["critic"].weights, target_update_rate)
        self.agent.critic.update_statistics(replayed.returns, replayed.weight)

    def _sample_batch(self) -> Batch:
        config = self.agent.config.replay
        return self.replay.sample(config.batch, config.length, config.focus, config.recency)

    def _update(self) -> None:
        agent, batch = self.agent, self._sample_batch()
        with torch.autocast(agent.device.type, torch.bfloat16, self.bfloat16, False), fusing(self.compiled):
            losses, metrics, observed, replayed = compute_losses(agent, batch)
        losses = weighted(losses, self._loss_scales)
        torch.stack(list(losses.values())).sum().backward()

        with torch.no_grad():
            gradient_norms = {name: optimizer.step() for name, optimizer in self.optimizers.items()}
            model, actor = self.optimizers["model"], self.optimizers["actor"]
            agent.decay_memory_weights(self._rate_factor)
            self._update_target_critic(replayed)
            self._average.update(model.weights, actor.weights, model.count)
            agent.core.hold_out(observed.previous_h, observed.inputs, batch.held_out & ~batch.rows.first[1:])
            agent.world.follow_learning(observed.state.s, batch.rows.first[1:])
            self.replay.refresh(batch.slots, observed.state.memory())

            metrics |= {f"loss/{name}": loss for name, loss in losses.items()}
            metrics |= {f"gradient/{name}": norm for name, norm in gradient_norms.items()}
            self._accumulate(metrics)

    def _accumulate(self, metrics: Scalars) -> None:
        names = sorted(metrics)
        values = torch.stack([metrics[name] for name in names])
        if self._totals is None:
            self._names, self._totals = names, values
        elif names == self._names:
            self._totals.add_(values)
        else:
            raise RunError(f"{min(set(names) ^ set(self._names))} must be there in every update or in none")
