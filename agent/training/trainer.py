"""The training loop: collect, update, report, save."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import torch

from steadydream.behavior.agent import Agent
from steadydream.errors import Aborted, DivergenceError, warn
from steadydream.modes import default_modes
from steadydream.monitoring.summary import Run
from steadydream.preflight.origin import Start
from steadydream.preflight.plan import Plan
from steadydream.storage import checkpoint
from steadydream.storage.replay import Replay
from steadydream.storage.replay_files import ReplayFiles
from steadydream.training.collector import Collector
from steadydream.training.learner import Learner
from steadydream.training.offline import prepare_offline, take_logs
from steadydream.training.references import fit_plant
from steadydream.training.reporter import Callback, Reporter
from steadydream.training.schedule import Counters, replay_ratio

HALF_LIFE = 1_500  # updates
FIRST_FIT, REFIT_GROWTH = 1_000, 1.2  # of a linear plant: rows of the replay, and their growth until the next
OFFLINE_REFIT_INTERVAL = 200  # updates


class Trainer:
    @default_modes()
    def __init__(self, plan: Plan, folder: Path, device: torch.device, start: Start | None = None) -> None:
        self.plan, self.config, self.folder = plan, plan.config, folder
        torch.manual_seed(self.config.seed)
        self.agent = Agent(self.config, plan.spaces, plan.core).to(device)
        logs, self._teacher, init = start or Start()
        if init:
            checkpoint.load_weights(self.agent, init.policy)
        self.replay = Replay.for_agent(self.agent, plan.origin.logged)
        if logs:
            take_logs(self.agent, self.replay, logs, plan.copies.time_limit)
        self.replay_files = ReplayFiles(folder / "replay", self.replay)
        self.learner = Learner(self.agent, self.replay, plan.origin.inherited)
        self.counters = Counters()
        self._poll: Callable[[], None] = lambda: None
        self.envs = {0: self.config.env}
        self._saved: tuple[int, int, bool | None] | None = None  # steps, updates and masks_observed
        self._saved_at, self._refit_at = time.monotonic(), 0.0 if any(plan.origin) else FIRST_FIT / self.config.envs

    def run(self, poll: Callable[[], None], callback: Callback | None, progress: bool) -> Run:
        """Train up to `config.steps`, or until the reporter stops it. `poll` raises `Interrupted` on a signal."""
        config, copies, self._poll = self.config, self.plan.copies, poll
        streams = copies.open(config.envs, config.action_repeat, config.env_processes)
        collector = Collector(self.agent, self.replay, streams, copies.time_limit)
        with closing(Reporter(self, collector, poll, callback, progress)) as reporter:
            try:
                while (self.owes_offline_updates() or self.counters.steps < config.steps) and not reporter.stopped:
                    poll()
                    if self.owes_offline_updates():
                        self._learn_offline()
                        reporter.after_offline_update()
                    else:
                        before = self.counters.steps
                        episodes = self._advance(collector)
                        reporter.after_step(before, episodes)
                    if time.monotonic() - self._saved_at > config.log.save_seconds:
                        reporter.logger.flush()
                        self.save()
                self.save()
                return reporter.finish()
            except (DivergenceError, Aborted):
                raise
            except BaseException:  # a faulty time step never reaches the replay, so all is sound
                self.save()
                raise

    def _advance(self, collector: Collector) -> list[tuple[float, float]]:
        """Collect one time step of each env, then make the updates that are due."""
        config, counters, started = self.config, self.counters, time.perf_counter()
        collector.teacher = self._teacher if self.is_teaching() else None
        steps, episodes = collector.collect()
        counters.steps += steps
        counters.seconds += time.perf_counter() - started
        if len(self.replay) > config.replay.length and collector.teacher is None:
            counters.updates_owed += steps * replay_ratio(config, counters.steps)
        if due := math.floor(counters.updates_owed):
            if any(self.plan.origin):
                self._grow_bolder(due)
            if self.replay.end >= self._refit_at:
                self._refit_at = REFIT_GROWTH * self.replay.end
                fit_plant(self.learner)
            self._update(due)
            counters.updates_owed -= due
        return episodes

    def _grow_bolder(self, updates: int) -> None:
        """Before so many updates on the agent's own experience, in a run that did not start from nothing."""
        agent, counters = self.agent, self.counters
        agent.constraint_weight.fill_(0.5 ** ((counters.updates - counters.offline_updates) / HALF_LIFE))
        if agent.actor.reference:
            agent.actor.reference.widen(2 ** (updates / HALF_LIFE))

    def is_teaching(self) -> bool:
        return self.plan.origin.taught and self.counters.steps < self.config.prefill

    def owes_offline_updates(self) -> bool:
        has_data = len(self.replay) > self.config.replay.length
        return (
            self.counters.offline_updates < (self.config.offline_updates or 0) and has_data and not self.is_teaching()
        )

    def _learn_offline(self) -> None:
        if not self.counters.offline_updates:
            prepare_offline(self.learner, self.plan.origin.inherited)
        self._update(1)
        self.counters.offline_updates += 1
        # The networks improve on fixed data, so the linear plant is validated against them again.
        update_count = self.counters.offline_updates
        if update_count % OFFLINE_REFIT_INTERVAL == 0 or update_count == self.config.offline_updates:
            fit_plant(self.learner)

    def _update(self, count: int) -> None:
        while self.agent.critic.warmup_updates:
            self._poll()
            self.learner.warm_up_critic()
        counters, started = self.counters, time.perf_counter()
        self.learner.update(count)
        seconds = time.perf_counter() - started
        counters.updates += count
        counters.update_seconds += seconds
        counters.seconds += seconds

    def save(self) -> None:
        masks_observed = self.plan.copies.masks_observed
        if self._saved == (progress := (self.counters.steps, self.counters.updates, masks_observed)):
            return
        if not all(each.isfinite().all() for each in self.agent.parameters()):
            raise DivergenceError
        spans, device = self.replay_files.append_new(), self.agent.device
        training = {
            "agent": self.agent.state_dict(),
            "moments": self.learner.moments(),
            "counters": asdict(self.counters),
            "envs": self.envs,
            "origin": self.plan.origin._asdict(),
            "masks_observed": masks_observed,
            "replay": spans,
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }
        checkpoint.save(
            self.folder,
            checkpoint.Checkpoint(self.config, self.plan.spaces, self.learner.averaged().state_dict(), training),
        )
        self.replay_files.commit(spans)
        self._saved, self._saved_at = progress, time.monotonic()

    @default_modes()
    def restore(self, saved: checkpoint.Checkpoint) -> None:
        training, device = saved.training, self.agent.device
        checkpoint.load_weights(self.agent, training["agent"])
        self.counters = Counters(**training["counters"])
        self.envs, self.plan.copies.stored_masks_observed = training["envs"], saved.masks_observed
        if saved.config.env != self.config.env:
            warn(f"this run was on {saved.config.env}; from step {saved.steps:,}, it is recorded as {self.config.env}")
            self.envs = self.envs | {saved.steps: self.config.env}
        self.learner.restore(training["moments"], saved.policy, self.counters.updates)
        self.replay_files.load(training["replay"], self.agent.world)
        torch.set_rng_state(training["random"])
        if device.type == "cuda" and training["cuda_random"] is not None:
            torch.cuda.set_rng_state(training["cuda_random"], device)
