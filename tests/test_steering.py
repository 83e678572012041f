import json
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import quick_train, same, weights
from toy_envs import Counter, Sampler

import steadydream
from steadydream.cli import main
from steadydream.monitoring.logger import read_metrics
from steadydream.storage import checkpoint


class Scripted(Counter):
    """One-step episodes, which pay as `pay` says for the number of steps that this copy has made."""

    def __init__(self, pay):
        super().__init__(length=1)
        self.pay = pay

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay(self.total), *rest


def test_the_callback_gets_every_record_once_and_changes_nothing():
    records = []

    def callback(step, scalars):
        records.append({"step": step} | scalars)
        scalars.clear()
        return len(torch.rand(3))  # true, but not True

    assert quick_train(callback=callback, eval={"every": 70}).steps == 200
    assert records == read_metrics(Path("run"))
    assert same(weights("run"), weights(quick_train(logdir="plain").logdir))


def test_a_callback_that_returns_true_finishes_the_run_which_can_go_on():
    calls = []
    run = quick_train(Counter, callback=lambda step, _: calls.append(step) or np.int64(step) >= 120)
    assert (run.steps, calls[-2:], run.evaluation.lengths) == (120, [117, 120], [3, 3])
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 120
    assert steadydream.resume("run", env=Counter, callback=lambda step, _: step >= 150, progress=False).steps == 150
    assert steadydream.resume("run", env=Counter, progress=False).steps == 200


@pytest.mark.parametrize("error_type", [LookupError, KeyboardInterrupt])
def test_a_callbacks_exception_passes_through_after_a_save(error_type):
    def callback(step, scalars):
        if step >= 150:
            raise error_type("pruned")

    with pytest.raises(error_type, match="pruned"):
        quick_train(callback=callback)
    assert checkpoint.load("run").steps == 150


def test_a_falsy_callback_is_called():
    class History(list):
        def __call__(self, step, scalars):
            self.append(step)

    quick_train(Counter, steps=6, callback=(history := History()))
    assert history == [3, 6]


def test_info_is_averaged_over_every_step_of_a_repeated_action():
    class Costly(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"cost": float(self.array[0])}

    assert quick_train(Costly, steps=6, action_repeat=2).evaluation.info == {"cost": 2}


def test_stop_at_finishes_with_the_first_evaluation_that_is_high_enough(capsys):
    env = Scripted(lambda total: -1000.0 if total > 70 else -2000.0)
    run = steadydream.train(env, config="debug", logdir="run", eval={"stop_at": -1000})
    assert (run.steps, run.evaluation.mean_return, env.total) == (80, -1000, 80 + 4 * 2)
    call = capsys.readouterr().err.split("continue  ")[1].splitlines()[0]
    assert eval(call.replace("...", "env")).steps == 200


def test_best_pt_is_the_best_evaluated_policy_also_across_a_resume():
    env = Scripted(lambda total: -abs(total - 160.0))
    quick_train(env, eval={"every": 50})
    quick_train(Scripted(env.pay), "shorter", steps=150, eval={"every": 50})
    steadydream.resume("run", env=env, steps=300, progress=False)
    best = checkpoint.load("run/best.pt")
    assert best.steps == 150
    assert same(best.policy, checkpoint.load("shorter").policy)
    assert steadydream.evaluate("run/best.pt", env=env).lengths == [1, 1]


def test_a_second_evaluation_after_resuming_competes_with_the_first():
    env = Scripted(lambda total: -float(total))
    quick_train(env)
    assert not Path("run/best.pt").exists()
    steadydream.resume("run", env=env, steps=300, progress=False)
    assert checkpoint.load("run/best.pt").steps == 200


def test_the_best_policy_is_scored_again_on_a_changed_env():
    quick_train(Scripted(lambda total: 100.0), eval={"every": 100})
    steadydream.resume("run", env=Scripted(lambda total: float(total > 150)), steps=400, progress=False)
    best = checkpoint.load("run/best.pt")
    assert (best.steps, best.training["score"]) == (400, 1)


def test_numbers_in_info_are_means_over_steps_and_flags_over_episodes():
    class Telling(Counter):
        episodes = 0

        def step(self, action):
            observation, reward, terminated, truncated, _ = super().step(action)
            self.episodes += terminated
            won = terminated and self.episodes % 4 == 0
            info = {"is_success": np.float32(won), "clock": observation, "arm": {"heat": 7}, "note": "text"}
            info |= {"broken": np.nan, "joints": np.zeros(3)} | ({"won": True} if won else {})
            return observation, reward, terminated, truncated, info

    run = quick_train(lambda: Telling(length=5), eval={"episodes": 8}, log={"every": 100})
    expected = {"is_success": 0.25, "won": 0.25, "clock": 3, "arm/heat": 7}
    assert run.evaluation.info == run.evaluation.as_dict()["info"] == expected
    assert "is_success 0.25" in str(run.evaluation)
    last = read_metrics(run.logdir)[-1]
    for prefix in ("info/", "eval/info/"):
        assert {tag.removeprefix(prefix): last[tag] for tag in last if tag.startswith(prefix)} == expected


@pytest.mark.parametrize(("length", "pay", "said"), [(-1, 1, ["episode"]), (3, 0, ["reward"]), (3, 1, [])])
def test_a_run_says_while_it_trains_that_no_episode_has_ended_or_no_reward_was_seen(length, pay, said, capsys):
    env, heard = gym.wrappers.TransformReward(Counter(length), lambda _: pay), []
    steadydream.train(
        env, config="debug", callback=lambda step, _: heard.append(capsys.readouterr().err) or step >= 150
    )
    assert [word for word in ("episode", "reward") if f"no {word} has" in "".join(heard)] == said


def test_training_under_autocast_is_plain_training():
    with torch.autocast("cpu"):
        quick_train("Pendulum-v1")
    assert same(weights("run"), weights(quick_train("Pendulum-v1", "plain").logdir))


def test_a_redirected_log_gets_a_few_whole_lines(capsys):
    assert main(["train", "CartPole-v1", "--config", "debug", "--steps", "600", "--log.media", "false"]) == 0
    log = capsys.readouterr().err
    assert "\r" not in log
    assert "600/600" in log


@contextmanager
def float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("mode", "name"),
    [(torch.no_grad, "Pendulum-v1"), (torch.inference_mode, "Taxi-v4"), (float64, "Pendulum-v1"), (float64, "Taxi-v4")],
)
def test_the_callers_torch_modes_change_nothing_and_stay_with_its_env(mode, name):
    def modes():
        return torch.is_grad_enabled(), torch.get_default_dtype()

    def use(folder):
        seen = set()
        env = gym.wrappers.TransformReward(
            gym.make(name, max_episode_steps=20), lambda reward: seen.add(modes()) or reward
        )
        quick_train(env, folder, steps=150, log={"media": name == "Pendulum-v1"})
        steadydream.resume(folder, env=env, steps=200, progress=False)
        assert seen == {modes()}
        action = steadydream.load(folder).act(env.reset(seed=0)[0])
        return (
            action,
            steadydream.evaluate(folder, env=env),
            steadydream.inspect(folder, env=env, steps=400).open_loop_error,
        )

    expected = use("plain")
    with mode():
        assert use("run") == expected
    assert same(weights("run"), weights("plain"))


@pytest.mark.parametrize("repeat", [1, 3])
def test_predict_acts_on_a_batch_as_act_does_on_each_env(repeat):
    observation = spaces.Dict(arm=spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)]), goal=spaces.Text(4))
    action = spaces.Dict(move=spaces.Box(-1, 1, (2,)), tool=spaces.Discrete(3))
    quick_train(lambda: Sampler(observation, action), action_repeat=repeat)
    batched, *singles = (steadydream.load("run") for _ in range(4))
    space, state = gym.vector.utils.batch_space(observation, 3), None
    for starts in np.arange(30).reshape(10, 3) % 7 == 0:
        batch = space.sample()
        actions, state = batched.predict(batch, state, starts)
        for index, (policy, own) in enumerate(zip(singles, gym.vector.utils.iterate(space, batch), strict=True)):
            if starts[index]:
                policy.reset()
            expected = policy.act(own)
            assert actions["move"][index] == pytest.approx(expected["move"], abs=1e-5)
            assert actions["tool"][index] == expected["tool"]


def test_predict_takes_one_observation_samples_and_obeys_masks(finished_run):
    policy, batch = steadydream.load(finished_run.logdir), np.zeros((50, 4))
    action, state = policy.predict(batch[0])
    assert action == policy.act(batch[0])
    assert set(policy.predict(batch, deterministic=False)[0]) == {0, 1}
    masks = np.eye(2)[np.arange(50) % 2]
    assert policy.predict(batch, deterministic=False, action_masks=masks)[0].tolist() == [0, 1] * 25
    with pytest.raises(ValueError, match="50 observations, but state is for 1"):
        policy.predict(batch, state)
