"""What a run reports as it goes: logs, evaluations, diagnoses and films; and whether they ask it to stop."""

import dataclasses
import math
import time
from collections.abc import Callable
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from steadydream.errors import reason
from steadydream.evaluation.diagnostics import Diagnosis, diagnose
from steadydream.evaluation.episodes import Evaluation, film, first_episode, play_out
from steadydream.modes import forked_random
from steadydream.monitoring import media
from steadydream.monitoring.console import Progress
from steadydream.monitoring.logger import Logger
from steadydream.monitoring.summary import Run
from steadydream.training.collector import Collector
from steadydream.training.evaluator import Evaluator
from steadydream.training.schedule import EVALUATION_COUNT
from steadydream.training.timing import EvaluationBudget, RemainingTime

if TYPE_CHECKING:
    from steadydream.training.trainer import Trainer

MEDIA_SECONDS, FILMED_DECISIONS, OFFLINE_LOG_EVERY = 120, 200, 50
Callback = Callable[[int, dict[str, float]], object]


class Reporter:
    """It draws random numbers only from a fork of the generator, and saves the run before it evaluates on request."""

    def __init__(
        self,
        trainer: "Trainer",
        collector: Collector,
        poll: Callable[[], None],
        callback: Callback | None,
        progress: bool,
    ) -> None:
        self.trainer, self.collector, self.callback = trainer, collector, callback
        self.config, self.learner, self.counters = trainer.config, trainer.learner, trainer.counters
        self._poll_signals, self._budget = poll, EvaluationBudget()
        self.evaluator = Evaluator(trainer.plan, collector, trainer.folder, self._poll)
        self.logger = Logger(trainer.folder, self.config, self.counters.steps, self.counters.offline_updates)
        self.stopped = False  # by the callback or by `eval.stop_at`
        estimate_seconds = RemainingTime(self.config, self.counters).estimate_seconds
        self._progress = Progress(trainer.plan, trainer.agent, self.counters.steps, progress, estimate_seconds)
        # Evaluations that no setting asks for: only on further copies of the env, and within the budget.
        self._is_automatic = self.config.eval.every is None and not self.config.eval_every and trainer.plan.may_copy
        self._is_automatic &= self.config.eval_episodes > 0
        self._logged = dataclasses.replace(self.counters)
        self._drawn_at = self._filmed_at = time.monotonic()
        self._can_film = self.config.log.media and self.config.eval_episodes > 0
        self._owes_evaluation = False
        self._record: dict[str, float] = {}  # logged at this step
        self._evaluation: Evaluation | None = None  # made at this step

    def after_step(self, steps_before: int, episodes: list[tuple[float, float]]) -> None:
        config, steps = self.config, self.counters.steps

        def due(every: int) -> bool:
            return every > 0 and steps // every > steps_before // every

        self._record, self._evaluation = {}, None
        phase = "teacher" if self.trainer.is_teaching() else "training" if steps > config.prefill else "prefill"
        self._progress.update(phase, steps, [total for total, _ in episodes])
        if episodes:
            returns, lengths = zip(*episodes, strict=True)
            self._log({"episode/return": fmean(returns), "episode/length": fmean(lengths)})
        if steps >= config.steps:  # the rest is left to `finish`
            return
        if due(config.log.every):
            self._log_training()
        self._owes_evaluation |= due(
            max(1, config.steps // EVALUATION_COUNT) if self._is_automatic else config.eval_every
        )
        may_act = not (self.trainer.is_teaching() or self.trainer.owes_offline_updates())  # it has learned nothing yet
        if self._is_automatic:
            if self._owes_evaluation and may_act and self.counters.updates and self._budget.can_afford():
                with self._budget.spend():
                    self._evaluate(finished=False)
        elif self._owes_evaluation and may_act and self.evaluator.is_ready():
            score = self._evaluate(finished=False).mean_return
            self.stopped = config.eval.stop_at is not None and score >= config.eval.stop_at
        if self.stopped:
            return
        if diagnosed := due(config.log.diagnose_every):
            diagnosis = self._diagnose()
            if time.monotonic() - self._drawn_at > MEDIA_SECONDS:
                self._draw(diagnosis)
        may_film = diagnosed if self.trainer.plan.may_copy else self._evaluation is not None
        if may_film and may_act and time.monotonic() - self._filmed_at > MEDIA_SECONDS:
            self._film(finished=False)
        self._call_back()

    def after_offline_update(self) -> None:
        """No step passes, so these figures go to TensorBoard alone, by update."""
        done, total = self.counters.offline_updates, self.config.offline_updates or 0
        self._progress.update_offline(done, total)
        self._record, self._evaluation = {}, None
        if done % OFFLINE_LOG_EVERY == 0 and done < total:
            self.logger.log_offline(done, self.learner.take_metrics())

    def finish(self) -> Run:
        counters, trainer = self.counters, self.trainer
        self._log_training()
        if self.config.eval_episodes and not self._evaluation and not trainer.is_teaching():
            self._evaluate(finished=True)
            trainer.save()  # the evaluation may have been the first to observe action masks
        diagnosis = self._diagnose()
        run = Run(
            logdir=trainer.folder,
            steps=counters.steps,
            updates=counters.updates,
            seconds=counters.seconds,
            ms_per_update=1e3 * counters.update_seconds / counters.updates if counters.updates else None,
            evaluation=self._evaluation,
            open_loop_error=diagnosis.error if diagnosis else [],
            gate_open=diagnosis.gate_open if diagnosis else [],
            envs=trainer.envs,
        )
        self.logger.flush()
        run.write()
        self._draw(diagnosis)
        self._film(finished=True)
        self._progress.set_phase("finished")
        self._call_back()
        return run

    def close(self) -> None:
        self._progress.close()
        self.logger.close()

    def _poll(self) -> None:
        self._poll_signals()
        self._progress.refresh()
        self._budget.poll()

    def _call_back(self) -> None:
        if self.callback is None or not self._record:
            return
        with forked_random(self.learner.agent.device):
            answer = self.callback(self.counters.steps, dict(self._record))
        answer = answer.item() if isinstance(answer, np.generic | Tensor) else answer
        if answer is True:  # a lambda may well return a count or a handle
            self.stopped, self.callback = True, None

    def _log_training(self) -> None:
        now, then = self.counters, self._logged
        values = self.learner.take_metrics() | {"progress/updates": now.updates, "progress/seconds": now.seconds}
        if now.steps > then.steps:
            values["speed/steps_per_second"] = (now.steps - then.steps) / (now.seconds - then.seconds)
        if now.updates > then.updates:
            values["speed/ms_per_update"] = (
                1e3 * (now.update_seconds - then.update_seconds) / (now.updates - then.updates)
            )
        self._log(values | {f"info/{name}": mean for name, mean in self.collector.info.take().items()})
        self._logged = dataclasses.replace(now)

    def _evaluate(self, finished: bool) -> Evaluation:
        self._progress.set_phase("evaluating")
        if not self._is_automatic:
            self._save()
        evaluation = self.evaluator.evaluate(self.learner.averaged(), self.counters.steps, finished)
        self._evaluation, self._owes_evaluation = evaluation, False
        values = {"eval/return": evaluation.mean_return, "eval/length": fmean(evaluation.lengths)}
        values["eval/terminated"] = (evaluation.terminations or 0) / len(evaluation.returns)
        self._progress.latest_evaluation = evaluation.mean_return, self.counters.steps
        values |= {f"eval/info/{name}": mean for name, mean in evaluation.info.items()}
        self._log(values | {"progress/updates": self.counters.updates, "progress/seconds": self.counters.seconds})
        return evaluation

    def _diagnose(self) -> Diagnosis | None:
        with forked_random(self.learner.agent.device):
            diagnosis = diagnose(self.learner.agent, self.learner.replay)
        if diagnosis:
            self._log(diagnosis.scalars())
        return diagnosis

    def _draw(self, diagnosis: Diagnosis | None) -> None:
        if diagnosis and self.config.log.media:
            self._progress.set_phase("plotting")
            for tag, image in media.diagnosis_images(self.learner.agent, diagnosis):
                self.logger.image(self.counters.steps, tag, image)
            self._drawn_at = time.monotonic()

    def _film(self, finished: bool) -> None:
        if not self._can_film or self.trainer.is_teaching():
            return
        self._progress.set_phase("recording video")
        self._save()
        agent, steps = self.learner.averaged(), self.counters.steps
        with forked_random(agent.device), self.evaluator.streams(finished) as streams:
            stream, time_steps = streams[0], first_episode(agent, streams[0], self.config.seed)
            try:
                frames = film(stream, time_steps, FILMED_DECISIONS, stride=2)
                self.logger.image(steps, "policy/episode", media.gif(frames, milliseconds=60))
            except Exception as error:  # many envs do not render, or not well, and training does not need them to
                self._can_film = False
                self.logger.text(steps, "policy/episode_missing", reason(error))
            if not finished and not self.trainer.plan.has_evaluation_copies:  # training is about to reset this copy
                play_out(agent, stream, time_steps, self.evaluator.poll)
        self._filmed_at = time.monotonic()

    def _save(self) -> None:
        self.logger.flush()
        self.trainer.save()

    def _log(self, values: dict[str, float]) -> None:
        finite = {tag: value for tag, value in values.items() if math.isfinite(value)}
        self._record |= finite
        self.logger.scalars(self.counters.steps, finite)
