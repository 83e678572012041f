import inspect
import json

import numpy as np
import pytest
from gymnasium import spaces
from helpers import quick_train
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Sampler

import steadydream
from steadydream import UsageError
from steadydream.envs.actions import ActionCodec
from steadydream.envs.observations import ObservationCodec
from steadydream.envs.tree import describe, is_equivalent, rebuild

shapes = st.sampled_from([(), (1,), (3,), (2, 3)])
boxes = st.builds(
    lambda low, width, shape, dtype: spaces.Box(low, low + width, shape, dtype),
    st.integers(-100, 20),
    st.integers(0, 100),
    shapes,
    st.sampled_from([np.float16, np.float32, np.float64, np.int8, np.int64]),
)
leaves = st.one_of(
    boxes,
    st.just(spaces.Box(np.float32([0.1, -7]), np.float32([0.3, 1e6]))),
    st.just(spaces.Box(0, 1, (2,), np.bool_)),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.sampled_from([spaces.MultiDiscrete([2, 3], start=[-1, 4]), spaces.MultiDiscrete([[2, 3], [1, 4]])]),
    st.sampled_from([spaces.MultiBinary(3), spaces.MultiBinary([2, 2])]),
)
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), inner, min_size=1).map(lambda items: spaces.Dict(list(items.items())))
    ),
    max_leaves=5,
)


@given(nested, st.integers(0, 99))
def test_every_action_is_in_the_space_also_after_a_checkpoint(space, seed):
    restored = rebuild(json.loads(json.dumps(describe(space))))
    codec = ActionCodec(restored)
    for flat in (np.random.default_rng(seed).uniform(-1, 1, codec.size), np.ones(codec.size), -np.ones(codec.size)):
        assert space.contains(codec.decode(flat.astype(np.float32)))
    assert describe(restored) == describe(space)


def test_actions_span_the_space():
    codec = ActionCodec(
        spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(np.float32([0, -4]), np.float32([10, 0]))])
    )
    choice, amounts = codec.decode(np.float32([1, 0, 1, 0, 0]))
    assert (choice, type(choice), amounts.tolist()) == (-1, int, [10, -2])


@given(nested, st.integers(0, 99))
def test_observations_flatten_as_gymnasium_does(space, seed):
    space.seed(seed)
    observation = space.sample()
    vector, image = ObservationCodec(rebuild(describe(space))).encode(observation)
    assert vector.tolist() == spaces.flatten(space, observation).astype(np.float32).tolist()
    assert image.shape == (0, 64, 64)


@pytest.mark.parametrize(
    ("shape", "channels", "rows_axis"),
    [((84, 84, 1), 1, 0), ((63, 64, 3), 3, 0), ((3, 40, 96), 3, 1), ((32, 32), 1, 0), ((2, 32, 32, 3), 6, 1)],
)
@pytest.mark.parametrize(("dtype", "top"), [(np.uint8, 255), (np.uint8, 1), (np.float32, 1), (np.float64, 255)])
def test_images_of_any_layout_keep_their_top_at_the_top(shape, channels, rows_axis, dtype, top):
    picture = np.zeros(shape, dtype)
    np.moveaxis(picture, rows_axis, 0)[:10] = top
    _, image = ObservationCodec(spaces.Box(0, top, shape, dtype)).encode(picture)
    assert (image.shape, image.dtype) == ((channels, 64, 64), np.uint8)
    assert (image[:, 0] == 255).all()
    assert not image[:, 32:].any()


@pytest.mark.parametrize(
    ("space", "picture", "named"),
    [
        (spaces.Box(0, 1, (16, 16)), np.full((16, 16), 50.0), "from 50 to 50.*clipped"),
        (spaces.Box(0, 1, (16, 16)), np.full((16, 16), 1.2), "clipped"),
        (spaces.Box(0, 1, (16, 16)), 200 * np.eye(16, dtype=np.uint8), "clipped"),
        (spaces.Box(0, 1, (16, 16)), -np.eye(16), "clipped"),
        (spaces.Box(0, 255, (16, 16)), np.full((16, 16), 0.4), "round to black"),
        (spaces.Box(0, 255, (16, 16), np.uint8), 0.9 * np.eye(16), "round to black"),
        (spaces.Box(0, 255, (20, 30, 3), np.uint8), np.zeros((3, 20, 30), np.uint8), r"shape \(3, 20, 30\)"),
        (spaces.Box(0, 255, (20, 30), np.uint8), np.zeros((30, 20), np.uint8), r"shape \(30, 20\)"),
    ],
)
def test_an_image_that_would_be_lost_or_scrambled_is_refused(space, picture, named):
    with pytest.raises(ValueError, match=named):
        ObservationCodec(space).encode(picture)


def test_noise_a_fade_and_a_missing_channel_axis_are_no_faults():
    codec, picture = ObservationCodec(spaces.Box(0, 1, (64, 64, 1))), np.eye(64)
    noisy = picture + np.random.default_rng(0).normal(0, 0.05, picture.shape)
    assert (codec.encode(noisy)[1][0] > 128).tolist() == (picture > 0).tolist()
    assert not codec.encode(0.001 * picture)[1].any()


def test_parts_that_cannot_be_read_are_left_out_and_named(capsys):
    observation = spaces.Dict(
        goal=spaces.Text(5), arm=spaces.Tuple([spaces.Discrete(3), spaces.Sequence(spaces.Discrete(2))])
    )
    steadydream.train(lambda: Sampler(observation, spaces.Discrete(2)), config="debug", logdir="run")
    assert "left out  observation['goal'], observation['arm'][1]" in capsys.readouterr().err
    assert steadydream.load("run").act(observation.sample()) in (0, 1)
    assert steadydream.evaluate("run", env=Sampler(observation, spaces.Discrete(2))).lengths == [100, 100]


@pytest.mark.parametrize(
    "space",
    [spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.Box(0, 255, (128,), np.uint8), spaces.Box(-5, 5, (20, 20))],
)
def test_small_grids_and_tables_are_vectors(space):
    assert ObservationCodec(space).size == np.prod(space.shape)


@pytest.mark.parametrize(
    ("observation", "action", "named"),
    [
        (spaces.Discrete(2), spaces.Box(-np.inf, 1, (2,)), r"action has the unbounded space Box\(-inf"),
        (spaces.Discrete(2), spaces.Dict(push=spaces.Box(0, np.finfo("f").max)), r"action\['push'\] has the unbounded"),
        (spaces.Dict(goal=spaces.Text(5)), spaces.Discrete(2), "has nothing that can be read"),
        (spaces.Discrete(2), spaces.Sequence(spaces.Discrete(2)), "action has the space Sequence"),
    ],
)
def test_unusable_spaces_are_refused_by_name_before_anything_is_written(observation, action, named, tmp_path):
    with pytest.raises(UsageError, match=named):
        quick_train(lambda: Sampler(observation, action))
    assert not list(tmp_path.iterdir())


def test_a_mixture_of_everything_trains_and_acts_from_its_checkpoint_alone():
    observation = spaces.Dict(
        camera=spaces.Box(0, 255, (63, 64, 3), np.uint8),
        arm=spaces.Tuple(
            [spaces.Box(-np.inf, np.inf, (), np.float64), spaces.Discrete(3, start=5), spaces.Box(2, 2, (1,))]
        ),
    )
    action = spaces.Dict(grip=spaces.MultiBinary(2), move=spaces.Box(0, 3, (2, 2)), gear=spaces.MultiDiscrete([2, 3]))
    run = quick_train(lambda: Sampler(observation, action), log={"media": True})
    policy = steadydream.load((run.logdir / "checkpoint.pt").rename("alone.pt"))
    assert run.updates == 5
    assert action.contains(policy.act(observation.sample()))
    with pytest.raises(ValueError, match=r"observation\['camera'\] is missing"):
        policy.act({"arm": observation["arm"].sample()})


@pytest.mark.skipif("dtype" not in inspect.signature(spaces.Discrete).parameters, reason="needs Gymnasium 1.2.2")
def test_a_discrete_space_keeps_its_dtype_and_matches_one_stored_without():
    space = spaces.Discrete(3, start=1, dtype=np.int32)
    assert rebuild(describe(space)).dtype == np.int32
    assert is_equivalent(space, spaces.Discrete(3, start=1))
    assert not is_equivalent(space, spaces.Discrete(3))
