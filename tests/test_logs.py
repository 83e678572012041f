"""Starting from logged episodes, from a teacher, and from another run."""

import copy
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import quick_train, record, same, weights
from hypothesis import given
from hypothesis import strategies as st
from stored_envs import Dot, Panel
from toy_envs import Counter, Shop

import steadydream
from steadydream import RunError, UsageError
from steadydream.cli import main
from steadydream.envs.spaces import Spaces
from steadydream.errors import Interrupted
from steadydream.logs.episodes import read_episodes
from steadydream.monitoring.logger import read_metrics
from steadydream.records import Rows
from steadydream.storage import checkpoint
from steadydream.training.reporter import Reporter

OFFLINE = {"steps": 0, "offline_updates": 4, "eval.episodes": 0}


def stored_rows(folder="run"):
    spans = checkpoint.load(folder).training["replay"]
    files = [torch.load(f"{folder}/replay/rows-{start:010d}-{end:010d}.pt") for start, end in spans]
    return Rows(*(torch.cat([each[name] for each in files]) for name in Rows._fields))


class Untouchable(gym.Wrapper):
    def reset(self, **_):
        raise AssertionError("the env was reset")


class Alternating:
    def __init__(self, fails_at=None):
        self.seen, self.fails_at = [], fails_at

    def reset(self):
        self.seen.append("reset")

    def act(self, observation):
        if len(self.seen) == self.fails_at:
            raise OSError("no link")
        self.seen.append(int(observation[0]))
        return int(observation[0]) % 2


@pytest.mark.parametrize("make", [Panel, Dot, Counter, lambda: gym.make("Blackjack-v1")])
def test_logged_steps_are_encoded_like_live_ones(make):
    env = make()
    codecs, (episode,) = Spaces.of(env), record(env, 1, 6)
    rows = read_episodes([episode], codecs, 1, masks=False).rows  # random actions ignore Panel's mask
    for index, observation in enumerate(episode["observations"]):
        vector, image = codecs.observation.encode(observation)
        assert np.array_equal(rows.vector[index], vector)
        assert np.array_equal(rows.image[index], image)
    assert np.array_equal(rows.action[1:], [codecs.action.encode(each) for each in episode["actions"]])
    assert rows.reward.tolist() == pytest.approx([0, *episode["rewards"]])
    assert rows.terminal.tolist() == [False, *episode["terminations"]]
    stacked = episode | {"observations": codecs.observation.decode(rows.vector.numpy(), rows.image.numpy())}
    assert torch.equal(read_episodes(stacked, codecs, 1, masks=False).rows.vector, rows.vector)


@given(st.integers(1, 12), st.integers(1, 5))
def test_repeated_steps_keep_their_rewards_and_the_last_observation(length, repeat):
    env = Counter(length)
    (episode,) = record(env, 1)
    rows = read_episodes([episode], Spaces.of(env), repeat, masks=True).rows
    assert rows.vector[:, 0].tolist() == [*range(0, length, repeat), length]
    assert rows.reward.sum() == sum(episode["rewards"])
    assert (rows.action[1:, 1] * rows.vector[:, 0].diff()).tolist() == pytest.approx(rows.reward[1:].tolist())
    assert rows.terminal.nonzero().tolist() == [[len(rows.first) - 1]]


@pytest.mark.parametrize(
    ("field", "step", "value", "named"),
    [
        ("observations", 7, [0, np.nan, 0], "episode 1, step 7: the observation holds NaN"),
        ("observations", 7, [0, 0, -9999], "episode 1, step 7: the observation is outside.*-9999"),
        ("observations", 7, [0, 0], r"episode 1, step 7: observations has shape \(2,\)"),
        ("observations", 7, [0, 0, "Bad"], "episode 1, step 7: observations holds.*Bad"),
        ("actions", 3, [2.5], "episode 1, step 3: the action is outside"),
        ("rewards", 9, np.inf, "episode 1, step 9: the reward is NaN or infinite"),
        ("terminations", 2, True, "episode 1, step 2: terminations is true before the last"),
        (
            "observations",
            slice(10, None),
            [],
            "episode 1, step 10: observations has 10 entries, but 10 rewards need 11",
        ),
        ("actions", slice(4, None), [], "episode 1, step 4: actions has 4 entries"),
    ],
)
def test_logs_that_do_not_fit_are_refused_by_episode_and_step(field, step, value, named, tmp_path):
    data = record(gym.make("Pendulum-v1"), 2, 10)
    data[1][field][step] = value
    with pytest.raises(UsageError, match=named):
        quick_train("Pendulum-v1", data=data)
    assert not (tmp_path / "run").exists()


def test_other_mistakes_in_starting_are_named():
    data = record(Counter(), 8)
    renamed = [{"dones" if name == "terminations" else name: value for name, value in data[0].items()}]
    for arguments, named in [
        ({"data": []}, "no episodes"),
        ({"data": [data[0] | {"actions": pd.DataFrame({name: [0, 1, 1]})} for name in "ab"]}, r"1: .*columns \['b'"),
        ({"data": data[:1]}, "hold 4 observations, and learning needs at least 9"),
        ({"data": renamed}, "'dones' is not read. Did you mean terminations"),
        ({"data": [data[0] | {"actions": [0, 0.5, 1]}]}, "step 1: the action is outside"),
        ({"data": data, "replay.capacity": 20}, "the logs need 32"),
        ({"data": "no/such-v0"}, "neither a Minari data set's folder"),
        ({"steps": 0}, "steps is 0"),
        ({"offline_updates": 5}, "needs logged data or a teacher"),
        ({"teacher": len}, r"reset\(\) and act"),
        ({"teacher": Alternating(), "envs": 2}, "controls one env"),
    ]:
        with pytest.raises(UsageError, match=named):
            quick_train(Counter, **arguments)


def test_logs_alone_leave_the_env_untouched_and_the_run_goes_online_without_them():
    data = record(Shop(), 8)
    given = copy.deepcopy(data)
    run = quick_train(Untouchable(Shop()), data=data, **OFFLINE)
    np.testing.assert_equal(data, given)
    assert (run.steps, run.updates, run.evaluation) == (0, 4, None)
    assert steadydream.load("run").config.action_masks
    logged = stored_rows()
    assert logged.legal[~logged.terminal].sum(-1).eq(2).all()
    with pytest.raises(UsageError, match="already holds a run"):
        quick_train(Shop)
    assert steadydream.resume("run", env=Shop, steps=160, progress=False).updates > 4
    assert same(list(stored_rows().at(slice(48))), list(logged))


def test_logs_are_dealt_out_to_several_envs():
    quick_train(Counter, data=record(Counter(), 10), envs=3, **OFFLINE)
    rows = stored_rows()
    assert rows.first.shape == (14, 3)
    assert rows.first[0].all()
    assert rows.vector[..., 0].diff(dim=0)[~rows.first[1:]].eq(1).all()


def test_stopped_offline_updates_are_resumed(monkeypatch):
    def stop(reporter):
        if reporter.counters.updates == 2:
            raise Interrupted(2, "stopped")

    monkeypatch.setattr(Reporter, "after_offline_update", stop)
    with pytest.raises(Interrupted):
        quick_train(data=record(gym.make("CartPole-v1"), 3), **OFFLINE)
    assert checkpoint.load("run").training["counters"]["updates"] == 2
    assert steadydream.resume("run", progress=False).updates == 4


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec is None")
def test_a_minari_data_set_needs_no_env(tmp_path, monkeypatch, capsys):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    env = gym.make("Pendulum-v1", g=5.0, max_episode_steps=20)
    buffers = [EpisodeBuffer(**each | {"infos": {}}) for each in record(env, 3)]
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("rig/bare-v0", buffers, **spaces)
    minari.create_dataset_from_buffers("rig/named-v0", buffers, env=env)
    flags = ["--config", "debug", "--steps", "0", "--offline_updates", "2", "--log.media", "false"]
    assert main(["train", "--data", "rig/named-v0", "--logdir", "named", *flags]) == 0
    assert steadydream.load("named").config.env_kwargs == {"g": 5.0, "max_episode_steps": 20}
    assert main(["train", "--data", "sets/rig/bare-v0", "--logdir", "bare", *flags, "--eval.episodes", "0"]) == 0
    assert same(list(stored_rows("named"))[:5], list(stored_rows("bare"))[:5])
    assert main(["resume", "bare", "--offline_updates", "3"]) == 0
    assert json.loads((tmp_path / "bare" / "summary.json").read_text())["updates"] == 3
    assert main(["evaluate", "bare"]) == main(["resume", "bare", "--steps", "9"]) == 2
    assert capsys.readouterr().err.count("only the spaces") == 1
    assert main(["evaluate", "bare", "--env", "Pendulum-v1", "--episodes", "1"]) == 0


def test_a_teacher_collects_exactly_the_prefill_even_across_a_failure():
    first, second = Alternating(fails_at=10), Alternating()
    with pytest.raises(RunError, match="the teacher failed: OSError: no link"):
        quick_train(Counter, teacher=first, prefill=31, steps=60, offline_updates=3)
    assert first.seen == ["reset", 0, 1, 2, "reset", 0, 1, 2, "reset", 0]
    with pytest.raises(UsageError, match="Pass it again, as teacher="):
        steadydream.resume("run", env=Counter)
    assert steadydream.resume("run", env=Counter, teacher=second, progress=False).updates >= 3
    assert len([each for each in second.seen if each != "reset"]) == 31 - 7
    rows = stored_rows().at((slice(None), 0))
    taught = rows.at((~rows.first).nonzero()[:31, 0])
    assert taught.action[:, 1].tolist() == ((taught.vector[:, 0] - 1) % 2).tolist()


def test_the_agent_is_not_evaluated_on_the_plant_before_it_has_learned():
    quick_train(Counter, teacher=Alternating(), prefill=30, steps=45, offline_updates=2, eval={"every": 6})
    assert min(each["step"] for each in read_metrics(Path("run")) if "eval/return" in each) > 30


def test_a_run_that_ends_within_the_prefill_leaves_the_plant_to_the_teacher():
    env = Counter()
    run = quick_train(env, teacher=Alternating(), prefill=30, steps=20, log={"media": True})
    assert (env.total, run.updates, run.evaluation) == (20, 0, None)


def test_init_starts_from_the_weights_and_their_units(finished_run):
    source = checkpoint.load(finished_run.logdir)
    settings = {"init": finished_run.logdir, "progress": False, "log.media": False, "eval.episodes": 0}
    steadydream.train("CartPole-v1", logdir="run", steps=60, seed=5, **settings)
    started = checkpoint.load("run")
    assert (started.steps, started.config.model.units) == (60, source.config.model.units)
    assert all(same(each, started.policy[name]) for name, each in source.policy.items() if name.startswith("actor"))
    steadydream.resume("run", steps=64, prefill=60, progress=False)
    name = "world.rssm.stochastic.continuous.typical_change"
    assert same(weights("run")[name], source.policy[name])
    with pytest.raises(UsageError, match=r"observation space is now Box.*was trained on Box"):
        steadydream.train("Acrobot-v1", **settings)
    with pytest.raises(UsageError, match=r"model\.units is 99, but the weights of init need"):
        steadydream.train("CartPole-v1", **settings | {"model.units": 99})
