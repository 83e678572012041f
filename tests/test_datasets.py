"""Every form of logged episode is read to the same rows, or refused by name."""

import dataclasses
from collections import namedtuple
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from helpers import quick_train, record, same
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Counter, Sampler, Shop

import steadydream
from steadydream import RunError, UsageError
from steadydream.envs.spaces import Spaces
from steadydream.logs.episodes import read_episodes

OFFLINE = {"steps": 0, "offline_updates": 1}
UNIT_BOX = spaces.Box(-1, 1, (1,))
CONTAINERS = {
    "dict": dict,
    "namedtuple": lambda fields: namedtuple("Episode", fields)(**fields),
    "dataclass": lambda fields: dataclasses.make_dataclass("Episode", list(fields), slots=True)(**fields),
    "namespace": lambda fields: SimpleNamespace(**fields),
    "properties": lambda fields: type("Episode", (), {k: property(lambda _, v=v: v) for k, v in fields.items()})(),
    "series": lambda fields: pd.Series(fields),
}
INFO_LAYOUTS = {
    "dicts": lambda masks: [{"action_mask": mask, "other": "text"} for mask in masks],
    "tuple of dicts": lambda masks: tuple({"action_masks": mask} for mask in masks),
    "series of dicts": lambda masks: pd.Series([{"action_mask": mask} for mask in masks]),
    "iterator": lambda masks: ({"action_mask": mask} for mask in masks),
    "array": lambda masks: {"action_mask": np.array(masks)},
    "tuple": lambda masks: {"action_mask": tuple(masks)},
    "table": lambda masks: {"action_mask": pd.DataFrame(masks, columns=list("abcd"))},
    "table of infos": lambda masks: pd.DataFrame({"action_mask": masks}, index=range(7, 7 + len(masks))),
}


class Bonus(gym.Env):
    """Pays `bonus`, or 0 if that is None, for 30 steps."""

    observation_space, action_space = UNIT_BOX, spaces.Box(-10, 10, (1,))

    def __init__(self, bonus=1.0):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        return np.float32(action) / 10, self.bonus or 0.0, self.step_count == 30, False, {}


gym.register("Bonus-v0", "test_datasets:Bonus", max_episode_steps=20)


def read_rows(env, *episodes):
    return read_episodes(episodes, Spaces.of(env), 1, masks=True).rows


@pytest.fixture
def create_dataset(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    def create(env, **metadata):
        buffers = [EpisodeBuffer(**each) for each in record(env, 2)]
        with pytest.warns(UserWarning, match="None"):
            return minari.create_dataset_from_buffers("rig/data-v0", buffers, env=env, **metadata)

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return create


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_each_container_is_read_alike_and_unknown_fields_are_refused(container):
    (episode,) = record(Shop(), 1)
    assert same(list(read_rows(Shop(), container(episode))), list(read_rows(Shop(), episode)))
    for name in ("terminated", "dones", "is_last", "action_mask", "timestamps"):
        with pytest.raises(UsageError, match=f"episode 0: '{name}' is not read"):
            read_rows(Shop(), container(episode | {name: episode["terminations"]}))


@pytest.mark.parametrize("layout", INFO_LAYOUTS.values(), ids=INFO_LAYOUTS)
def test_masks_are_read_from_each_layout_of_infos(layout):
    (episode,) = record(Shop(), 1)
    masks = episode["infos"]["action_mask"]
    assert np.array_equal(read_rows(Shop(), episode | {"infos": layout(masks)}).legal[:-1], masks[:-1])
    with pytest.raises(UsageError, match="has 5 entries, but 5 rewards need 6"):
        read_rows(Shop(), episode | {"infos": layout(masks[1:])})
    with pytest.raises(UsageError, match="step 0: action_mask forbids the logged action"):
        read_rows(Shop(), episode | {"infos": layout([1 - mask for mask in masks])})


@pytest.mark.parametrize("nest", [lambda a, b: {"b": b, "a": a}, lambda a, b: (a, b)], ids=["dict", "tuple"])
@given(step_count=st.integers(1, 4))
def test_nested_mask_columns_are_split_by_step(nest, step_count):
    children = nest(spaces.Discrete(2), spaces.Discrete(3))
    env = Sampler(UNIT_BOX, spaces.Dict(children) if isinstance(children, dict) else spaces.Tuple(children))
    episode = record(env, 1, step_count)[0] | {"actions": [nest(1, 0)] * step_count}
    masks = nest(np.tile([0, 1], (step_count + 1, 1)), np.tile([1, 0, 1], (step_count + 1, 1)))
    legal = read_rows(env, episode | {"infos": {"action_mask": masks}}).legal
    assert legal[:-1].tolist() == [[False, True, True, False, True]] * step_count


@pytest.mark.parametrize("field", ["observations", "actions", "rewards", "terminations"])
@pytest.mark.parametrize("as_list", [False, True])
def test_masked_values_are_refused(field, as_list):
    env = gym.make("Pendulum-v1")
    (episode,) = record(env, 1, 6)
    column = np.ma.array(episode[field], mask=False)
    assert same(list(read_rows(env, episode | {field: column})), list(read_rows(env, episode)))
    column[3] = np.ma.masked
    with pytest.raises(UsageError, match="step 3"):
        read_rows(env, episode | {field: list(column) if as_list else column})


@given(st.permutations([2, 3, 4]), st.sampled_from(["observations", "actions"]))
def test_permuted_axes_are_refused_and_flat_values_are_read(shape, field):
    env = Sampler(*[spaces.Box(-1, 1, (2, 3, 4))] * 2)
    (episode,) = record(env, 1, 2)
    expected = list(read_rows(env, episode))
    assert same(list(read_rows(env, episode | {field: np.reshape(episode[field], (-1, 24))})), expected)
    if shape != [2, 3, 4]:
        with pytest.raises(UsageError, match="has shape"):
            read_rows(env, episode | {field: np.reshape(episode[field], (-1, *shape))})
        with pytest.raises(ValueError, match="has shape"):
            Spaces.of(env)[field == "actions"].encode(np.zeros(shape))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"infos": {"terminated": [False, True]}}, r"infos\['terminated'\] is not read"),
        ({"infos": [{}, {}, {"done": True}]}, r"infos\['done'\] is not read"),
        ({"observations": {"level": np.zeros((3, 2)), "action_mask": np.ones((3, 4))}}, "not in the space"),
        ({"observations": {"level": [pd.Series([0, 1], list(keys)) for keys in ("ab", "ab", "ba")]}}, "labels differ"),
        ({"actions": [(0, 1, 1)] * 2}, "has 2 parts, not 3"),
        ({"rewards": torch.zeros(2, requires_grad=True)}, "NumPy cannot read"),
    ],
)
def test_data_that_would_be_dropped_or_scrambled_is_refused(changes, message):
    env = Sampler(spaces.Dict(level=spaces.Box(-1, 1, (2,))), spaces.Tuple([spaces.Discrete(2)] * 2))
    episode = {"observations": {"level": pd.Series(list(np.zeros((3, 2))))}, "actions": [(0, 1)] * 2, "rewards": [0, 0]}
    assert len(read_rows(env, episode).first) == 3
    with pytest.raises(UsageError, match=message):
        read_rows(env, episode | changes)


def test_a_square_array_for_a_tuple_space_has_the_steps_first():
    env = Sampler(spaces.Tuple([spaces.Discrete(9)] * 3), spaces.Discrete(2))
    steps = [(0, 1, 2), (3, 4, 5), (6, 7, 8)]
    episode = {"observations": steps, "actions": [0, 1], "rewards": [0, 0]}
    assert same(list(read_rows(env, episode | {"observations": np.array(steps)})), list(read_rows(env, episode)))
    with pytest.raises(UsageError, match="Pass the steps as a list"):
        read_rows(env, episode | {"observations": tuple(steps)})


@pytest.mark.parametrize("action", [[40.0], [np.inf], np.ma.masked_all(1)], ids=["percent", "infinite", "masked"])
def test_an_invalid_teacher_action_does_not_reach_the_env(action):
    env, teacher = Bonus(), SimpleNamespace(reset=lambda: None, act=lambda _: action)
    with pytest.raises(RunError, match=r"the teacher failed.*its action"):
        quick_train(env, teacher=teacher)
    assert env.step_count == 0


def test_a_run_from_logs_steps_a_users_env_only_on_request():
    def train(env, logdir, **settings):
        sizes = {"model.units": 8, "horizon": 2, "log.media": False, "offline_updates": 1, "progress": False}
        return steadydream.train(
            env, data=record(Counter() if logdir != "stock" else env, 4, 9), logdir=logdir, **sizes, **settings
        )

    env = Counter()
    assert (train(env, "run").evaluation, env.total) == (None, 0)
    assert (steadydream.resume("run", env=env, offline_updates=2, progress=False).evaluation, env.total) == (None, 0)
    assert steadydream.resume("run", env=env, steps=3, progress=False).evaluation.lengths == [3] * 10
    as_flags = {"every": "0", "stop_at": "none"}  # the command passes settings as text
    assert train(Counter(), "flags", eval=as_flags).evaluation is None
    assert train(Counter(), "asked", eval={"episodes": 2}).evaluation.lengths == [3, 3]
    assert len(train(gym.make("CartPole-v1", max_episode_steps=9), "stock").evaluation.returns) == 10


def test_a_dataset_with_other_spaces_is_refused(create_dataset):
    dataset = create_dataset(gym.wrappers.RescaleAction(gym.make("Bonus-v0"), UNIT_BOX.low, UNIT_BOX.high))
    with pytest.raises(UsageError, match=r"action space is Box\(-1.0, 1.0.*env's is Box\(-10.0, 10.0"):
        quick_train("Bonus-v0", data=dataset, **OFFLINE)


def test_a_dataset_whose_env_cannot_be_made_keeps_its_time_limit(create_dataset):
    dataset = create_dataset(gym.wrappers.FlattenObservation(gym.make("Bonus-v0")))
    quick_train(None, data=dataset, **OFFLINE, eval={"episodes": 0})
    assert steadydream.load("run")._agent.compute_discount() == pytest.approx(1 - 1 / 20)


def test_a_datasets_env_keeps_its_none_keyword_and_its_lack_of_a_time_limit(create_dataset, capsys):
    dataset = create_dataset(gym.make("Bonus-v0", bonus=None, max_episode_steps=-1))
    evaluation = quick_train(None, data=dataset, **OFFLINE).evaluation
    assert (evaluation.returns, evaluation.lengths, capsys.readouterr().err) == ([0, 0], [30, 30], "")
    quick_train("Bonus-v0", "named", data=dataset, **OFFLINE)
    assert "recorded with env_kwargs {'bonus': None, 'max_episode_steps': -1}" in capsys.readouterr().err


def test_a_datasets_evaluation_env_evaluates_and_does_not_collect(create_dataset):
    dataset = create_dataset(gym.make("Bonus-v0"), eval_env=gym.make("Bonus-v0", bonus=2.0))
    assert quick_train(None, data=dataset, **OFFLINE).evaluation.returns == [40, 40]
    records = []
    steadydream.resume("run", steps=20, callback=lambda _, scalars: records.append(scalars), progress=False)
    assert (records[-1]["episode/return"], records[-1]["eval/return"]) == (20, 40)
    assert steadydream.evaluate("run").returns == [40, 40]
    assert steadydream.evaluate("run", env="Bonus-v0").returns == [20, 20]
