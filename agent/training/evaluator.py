"""Evaluation within a run: on which copies of the env, when, and which policy was best."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from steadydream import settings
from steadydream.behavior.agent import Agent
from steadydream.envs.copies import AnyStream
from steadydream.errors import RunError, UsageError, warn
from steadydream.evaluation.episodes import Evaluation, play, play_out, run_episodes
from steadydream.modes import forked_random
from steadydream.monitoring.summary import Run
from steadydream.preflight.plan import Plan
from steadydream.storage import checkpoint
from steadydream.training.collector import Collector

# Scores compare only if these settings agree.
SCORED_BY = {"env", "eval.env", "eval.env_kwargs", "eval.episodes", "eval.max_steps"}


class Evaluator:
    """Unless further copies are known to be safe, it borrows the training ones while they are between episodes."""

    def __init__(self, plan: Plan, collector: Collector, folder: Path, poll: Callable[[], None]) -> None:
        self.plan, self.config, self.collector, self.folder, self.poll = plan, plan.config, collector, folder, poll
        self._own: list[AnyStream] = []
        self._best: float | None = None
        self._earlier = self._earlier_best()
        may_fail = self.config.eval.env is not None or (plan.may_copy and not plan.copies.first.is_stock)
        if may_fail and self.config.eval_episodes:  # if these cannot be made, say so before training
            self._open()

    def is_ready(self) -> bool:
        return self.plan.has_evaluation_copies or any(stream.ended for stream in self.collector.streams)

    @contextmanager
    def streams(self, finished: bool) -> Iterator[list[AnyStream]]:
        """Once training is `finished`, its last episodes are played out, as not every env can be reset early."""
        if self.plan.has_evaluation_copies:
            yield self._own or self._open()
            return
        collector, agent = self.collector, self.collector.agent
        streams = [stream for stream in collector.streams if finished or stream.ended][: self.plan.evaluation_envs]
        with forked_random(agent.device):
            for stream in streams:
                play_out(agent, stream, play(agent, stream, True, collector.position(stream)), self.poll)
        with collector.lend(streams):
            yield streams

    def evaluate(self, agent: Agent, steps: int, finished: bool) -> Evaluation:
        try:
            with self.streams(finished) as streams:
                evaluation = self._run_episodes(agent, streams)
                if self._earlier:
                    self._take_over(self._earlier, streams)
        except RunError as error:
            raise RunError(f"in an evaluation, {error}. The run is saved, and can be resumed.") from error
        if (self.config.eval_every or not finished) if self._best is None else evaluation.mean_return > self._best:
            self._keep(agent, steps, evaluation.mean_return)
        return evaluation

    def _open(self) -> list[AnyStream]:
        try:
            self._own = self.plan.open_evaluation_streams()
        except UsageError as error:
            if self.config.eval.env is not None:
                raise UsageError(f"eval.env is {self.config.eval.env}, and {error}") from error
            raise UsageError(f"{error}. That copy was for eval.envs: unset it to use the training copy.") from error
        return self._own

    def _earlier_best(self) -> checkpoint.Checkpoint | None:
        path = self.folder / checkpoint.BEST_NAME
        try:
            return checkpoint.load(path) if path.exists() else None
        except UsageError as error:
            warn(f"{error} The next evaluated policy takes its place.")
            self._best = float("-inf")
            return None

    def _take_over(self, earlier: checkpoint.Checkpoint, streams: list[AnyStream]) -> None:
        """The best policy from before a resume is scored again, if its score is of another test."""
        self._best = earlier.training.get("score")
        if self._best is None or SCORED_BY & settings.differences(earlier.config, self.config).keys():
            agent = earlier.make_agent(self.plan.core, self.config).to(self.collector.agent.device)
            self._keep(agent, earlier.steps, self._run_episodes(agent, streams).mean_return)
        self._earlier = None

    def _run_episodes(self, agent: Agent, streams: list[AnyStream]) -> Evaluation:
        return run_episodes(agent, streams, self.config.seed, self.poll, self.plan.copies.evaluation_time_limit)

    def _keep(self, agent: Agent, steps: int, score: float) -> None:
        checkpoint.save_best(
            self.folder, self.config, agent.spaces, agent.state_dict(), steps, score, self.plan.copies.masks_observed
        )
        self._best = score


def keep_closing_policy(folder: Path, saved: checkpoint.Checkpoint) -> None:
    """Before a run that was evaluated only once goes on: that policy is its best so far."""
    with suppress(OSError, ValueError):  # the run did not finish
        run = Run.read(folder)
        if run.evaluation and run.steps == saved.steps and not (folder / checkpoint.BEST_NAME).exists():
            score = run.evaluation.mean_return
            checkpoint.save_best(
                folder, saved.config, saved.spaces, saved.policy, saved.steps, score, saved.masks_observed
            )
