"""What a run reports: terminations, the evaluation curve, the remaining time and the phase."""

import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
from helpers import quick_train, record, same, weights
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from toy_envs import Counter

import steadydream
from steadydream import progress, settings
from steadydream.monitoring.logger import read_metrics
from steadydream.training import timing
from steadydream.training.schedule import Counters, count_updates, replay_ratio


class Trip(Counter):
    """Pays `step_reward` twice, then `terminal_reward`."""

    def __init__(self, step_reward, terminal_reward):
        super().__init__()
        self.rewards = step_reward, terminal_reward

    def step(self, action):
        observation, _, terminated, *rest = super().step(action)
        return observation, self.rewards[terminated], terminated, *rest


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def list_evaluation_steps(run_directory="run"):
    return [each["step"] for each in read_metrics(Path(run_directory)) if "eval/return" in each]


@pytest.mark.parametrize(("rewards", "is_flagged"), [((-1, -10), True), ((-1, -100), False), ((1, 0), False)])
def test_the_closing_report_says_when_terminating_raised_the_return(rewards, is_flagged, capsys):
    env = gym.wrappers.TimeLimit(Trip(*rewards), 50)
    run = steadydream.train(env, config="debug", steps=5, behavior={"discount": 0.95}, log={"media": False})
    printed = capsys.readouterr().err
    assert "mean length 3, 100% terminated, discount 0.95" in printed
    assert ("Terminating early raised" in printed) == is_flagged
    expected = pytest.approx((-50, -20)) if is_flagged else (None, None)
    assert (run.evaluation.full_length_return, run.evaluation.continuation_value) == expected
    assert steadydream.evaluate(run.logdir, env=env) == run.evaluation


def test_a_default_run_evaluates_only_on_copies_and_trains_the_same(clock, monkeypatch, capsys):
    def advance_clock(*_):
        clock.now += 100

    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    chosen = {"eval": {"every": None}, "prefill": 10, "steps_per_update": 10, "callback": advance_clock}
    chosen |= {"log": {"every": 5, "media": False}, "steps": 100, "env_kwargs": {"max_episode_steps": 10}}
    steadydream.train("Pendulum-v1", config="debug", logdir="run", **chosen)
    printed = capsys.readouterr().err
    assert list_evaluation_steps() == [21, 30, 40, 50, 60, 70, 80, 90, 100]
    assert "steps/s" not in printed  # tqdm's own estimate assumes a constant rate
    for text in ("prefill: ", "training: ", "evaluating: ", " left", "eval return -", "finished: 100%"):
        assert text in printed
    quick_train("Pendulum-v1", "wrapped", **chosen, wrappers=["gymnasium:Wrapper"])
    quick_train("Pendulum-v1", "once", **chosen | {"eval": {"every": 0}})
    assert list_evaluation_steps("wrapped") == list_evaluation_steps("once") == [100]
    assert same(weights("run"), weights("once"))


@pytest.mark.parametrize(("evaluation_seconds", "min_count"), [(1, 10), (20, 3), (1_000, 0)])
def test_automatic_evaluations_take_at_most_a_tenth_of_the_time(evaluation_seconds, min_count, clock):
    budget, count = timing.EvaluationBudget(), 0
    for _ in range(10):
        clock.now += 100
        if budget.can_afford():
            with budget.spend():
                for _ in range(evaluation_seconds):
                    clock.now += 1
                    budget.poll()
                count += 1
    assert count >= min_count
    assert clock.now - 1_000 <= 0.1 * clock.now + 1


@given(st.integers(0, 300), st.integers(0, 900), st.floats(0.5, 20), st.floats(0.01, 2), st.integers(0, 1_500))
def test_count_updates_sums_the_schedule(prefill, ramp, steps_per_update, ramp_peak, steps):
    schedule = {"prefill": prefill, "ramp": ramp, "steps_per_update": steps_per_update, "ramp_peak": ramp_peak}
    config = settings.build({"env": "Toy-v0"} | schedule)
    expected = sum(replay_ratio(config, step + 1) for step in range(steps))
    assert count_updates(config, steps) == pytest.approx(expected, abs=2)


def test_the_remaining_time_follows_the_update_schedule(clock):
    config, counters, estimates = settings.build({"env": "Toy-v0"}), Counters(), {}
    remaining = timing.RemainingTime(config, counters)
    for counters.steps in range(1, config.steps + 1):
        due = int(count_updates(config, counters.steps)) - counters.updates
        seconds = due * (0.5 if counters.updates < 25 else 0.04)  # the first updates are not yet recorded
        counters.updates, counters.update_seconds = counters.updates + due, counters.update_seconds + seconds
        clock.now += seconds + 0.002
        estimates[counters.steps] = clock.now, remaining.estimate_seconds()
    assert estimates[50][1] is None
    for step in (300, 1_000, 5_000):
        assert estimates[step][1] == pytest.approx(clock.now - estimates[step][0], rel=0.02)


def test_offline_curves_survive_resuming(monkeypatch):
    def read_steps(tag):
        return [event.step for event in EventAccumulator("run").Reload().Tensors(tag)]

    monkeypatch.setattr("steadydream.training.reporter.OFFLINE_LOG_EVERY", 2)
    quick_train(Counter, data=record(Counter(), 4), steps=0, offline_updates=5)
    for steps in (3, 6):
        time.sleep(1)  # TensorBoard orders event files by their names, which begin with the second
        steadydream.resume("run", env=Counter, steps=steps, progress=False)
    assert (read_steps("offline/loss/actor"), read_steps("eval/return")) == ([2, 4], [0, 3, 6])
