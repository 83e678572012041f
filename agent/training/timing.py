"""Wall time within a run: how much remains, and how much evaluation may take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from steadydream.config import Config
from steadydream.training.schedule import Counters, count_updates

EVALUATION_TIME_SHARE = 0.1


class RemainingTime:
    """Steps and updates are timed separately, as the number of updates per step falls during a run."""

    def __init__(self, config: Config, counters: Counters) -> None:
        self._config, self._counters, self._started_at = config, counters, time.monotonic()
        self._start = self._window_start = self._next_window_start = replace(counters)

    def estimate_seconds(self) -> float | None:
        """Until the last step. None until an update has been timed, if any are still due."""
        config, now, start = self._config, self._counters, self._start
        # The window covers the latest half to three quarters of the updates. The first are slow, as they are recorded.
        if now.updates - start.updates > 2 * (self._next_window_start.updates - start.updates):
            self._window_start, self._next_window_start = self._next_window_start, replace(now)
        updates_left = count_updates(config, max(now.steps, config.steps)) - count_updates(config, now.steps)
        updates_left += max(0, (config.offline_updates or 0) - now.offline_updates)
        timed_updates, timed_steps = now.updates - self._window_start.updates, now.steps - start.steps
        if updates_left and not timed_updates:
            return None
        update_seconds = (now.update_seconds - self._window_start.update_seconds) / max(1, timed_updates)
        other_seconds = time.monotonic() - self._started_at - (now.update_seconds - start.update_seconds)
        step_seconds = other_seconds / timed_steps if timed_steps else 0.0
        return updates_left * update_seconds + max(0, config.steps - now.steps) * step_seconds


class BudgetExceededError(Exception):
    """Abandons an evaluation that `EvaluationBudget` cannot afford."""


class EvaluationBudget:
    """Limits the evaluations that no setting asked for to EVALUATION_TIME_SHARE of the wall time so far."""

    def __init__(self) -> None:
        self._started_at, self._deadline = time.monotonic(), float("inf")
        self._spent_seconds = self._expected_seconds = 0.0

    def can_afford(self) -> bool:
        return self._get_available_seconds() > self._expected_seconds

    @contextmanager
    def spend(self) -> Iterator[None]:
        """The body must call `poll` often. If it is abandoned, the next attempt waits for twice as large a budget."""
        started_at, factor = time.monotonic(), 1.25
        self._deadline = started_at + self._get_available_seconds()
        try:
            yield
        except BudgetExceededError:
            factor = 2
        finally:
            seconds, self._deadline = time.monotonic() - started_at, float("inf")
            self._spent_seconds += seconds
            self._expected_seconds = factor * seconds

    def poll(self) -> None:
        if time.monotonic() > self._deadline:
            raise BudgetExceededError

    def _get_available_seconds(self) -> float:
        training_seconds = time.monotonic() - self._started_at - self._spent_seconds
        return training_seconds * EVALUATION_TIME_SHARE / (1 - EVALUATION_TIME_SHARE) - self._spent_seconds
