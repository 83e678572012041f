from pathlib import Path

import pytest
from gymnasium import spaces
from helpers import filled_replay, planned
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Sampler

from steadydream import UsageError, settings
from steadydream.flags import Parser, read_axes

CLEAN = "steps: 100000\nmodel:\n  lr: 0.0001\n"


def from_file(content, **overrides):
    Path("mine.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return planned("CartPole-v1", "mine.yaml", **overrides).config


@pytest.mark.parametrize(
    "content",
    [
        "steps: 1e5\nmodel: {lr: 1e-4}",
        "steps: 100_000\nmodel.lr: 1.0E-4  # dotted\nreplay:\n",
        "---\nsteps: '1e5'\nmodel:\n    lr: \"1e-4\"\n\n",
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_files_as_people_type_them_read_like_a_clean_one(content):
    assert from_file(content) == from_file(CLEAN)


@pytest.mark.parametrize("content", ["", "# nothing yet\n"])
def test_an_empty_file_means_the_defaults(content):
    assert from_file(content) == planned("CartPole-v1").config


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("horizn: 3", "no setting horizn. Did you mean horizon?"),
        ("lr: 1e-4", "Did you mean model.lr?"),
        ("model: {unitz: 3}", "Did you mean model.units?"),
        ("modle: {units: 3}", "Did you mean model.units?"),
        ("env_kwargs: {day: 2024-01-01}", "env_kwargs.day holds"),
        ("steps: 1\nsteps: 2", "line 2.*duplicate"),
        ("model: {lr: 1}\nmodel.lr: 2", "model.lr is given twice"),
        ("model:\n\tlr: 1", "line 2"),
        ("steps:100", "name: value"),
        ("steps: 1.5", "steps is 1.5"),
        ("steps: true", "steps is True"),
        ("steps:", "steps is None"),
        ("model: {lr: .nan}", "model.lr is nan"),
        ("model: big", "model is a group"),
        ("replay.capacity: 3", "replay.capacity must be at least"),
        ("env: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (b"# caf\xe9", "UTF-8"),
        pytest.param("#" * 200_000, "too large", id="huge"),
    ],
)
def test_mistakes_in_a_file_are_named(content, named):
    with pytest.raises(UsageError, match=named):
        from_file(content)


def test_overrides_beat_the_file_and_leave_its_other_settings():
    config = from_file("steps: 5\nmodel: {lr: 0.5, units: 7}\nenv_kwargs: {max_episode_steps: 9}", model={"lr": 0.25})
    assert (config.steps, config.model.lr, config.model.units, config.env_kwargs) == (
        5,
        0.25,
        7,
        {"max_episode_steps": 9},
    )


def test_written_settings_read_back_the_same():
    config = settings.build(
        {"env": "a: b", "model.lr": 1e-5, "env_kwargs.text": "1e3", "env_kwargs.deep": {"a.b": [None, "no"]}}
    )
    Path("config.yaml").write_text(settings.to_yaml(config.model_dump()))
    assert settings.build(settings.read("config.yaml")) == config


def test_an_envs_arguments_mean_what_people_mean():
    Path("mine.yaml").write_text("env_kwargs: {a: no, b: On, c: None, d: 'no', e: 1e-3, n: y}")
    assert list(settings.read("mine.yaml").values()) == [False, True, None, "no", 0.001, "y"]


TEXTS = ["run #2.csv", "#fff", "Note: hot", "*.csv", "@home", "&a b", "!x", "%d", "- a", "-", "2024-01-01", " a ", ""]
VALUES = {
    "3": 3,
    "-1e-3": -0.001,
    "no": False,
    "None": None,
    "'007'": "007",
    "[1, 'a #b']": [1, "a #b"],
    "{a: 1}": {"a": 1},
}


@pytest.mark.parametrize(("word", "value"), [*zip(TEXTS, TEXTS, strict=True), *VALUES.items()])
def test_an_envs_argument_on_the_command_line_arrives_whole(word, value):
    parser = Parser("train", "", None)
    parser.add_settings()
    assert parser.parse([f"--env_kwargs.x={word}"]) == {"env_kwargs.x": value}
    assert read_axes([["env_kwargs.x", word]]) == {"env_kwargs.x": [value]}


@pytest.mark.parametrize("word", ["x: run #2.csv", "{x: 1} #2", "{x: run #2.csv}"])
def test_yaml_on_the_command_line_loses_no_tail(word):
    with pytest.raises(UsageError, match="quotes"):
        settings.parse_whole(word, "--env_kwargs")


def test_absurd_sizes_are_refused_by_name():
    with pytest.raises(UsageError, match=r"model\.layers is 1000000"):
        planned("CartPole-v1", model={"layers": 10**6})
    with pytest.raises(UsageError, match="100,000 values"):
        planned(lambda: Sampler(spaces.Discrete(2), spaces.Discrete(100_000)))


@pytest.mark.parametrize(
    ("observation", "action_size", "expected"),
    [
        (spaces.Box(-1, 1, (3,)), 1, (64, 8_000, 6, 12)),
        (spaces.Box(-1, 1, (8,)), 2, (96, 28_000, 6, 8)),
        (spaces.Box(-1, 1, (9,)), 2, (96, 32_000, 6, 7)),
        (spaces.Box(-1, 1, (24,)), 6, (128, 50_000, 6, 2)),
        (spaces.Box(-1, 1, (90,)), 6, (128, 50_000, 7.3, 1)),
        (spaces.Box(-1, 1, (248,)), 8, (128, 50_000, 12, 0)),
        (spaces.Discrete(16), 1, (64, 8_000, 6, 4)),
    ],
)
def test_capacity_follows_from_the_spaces(observation, action_size, expected):
    env = Sampler(observation, spaces.Box(-1, 1, (action_size,)))
    config = planned(env).config
    history_length = filled_replay(env, 0)[0].world.rssm.history.length
    assert (config.model.units, config.steps, config.steps_per_update, history_length) == expected
    assert config.transition.units == config.model.units


@given(st.integers(1, 2_000), st.integers(2, 50), st.booleans(), st.booleans(), st.booleans())
def test_no_other_default_depends_on_the_spaces(size, action_size, is_discrete, has_discrete_action, has_image):
    observation = spaces.Discrete(size) if is_discrete else spaces.Box(-1, 1, (size,))
    if has_image:
        observation = spaces.Tuple([observation, spaces.Box(0, 255, (16, 16, 3), "uint8")])
    action = spaces.Discrete(action_size) if has_discrete_action else spaces.Box(-1, 1, (action_size,))
    changed = settings.differences(planned("Pendulum-v1").config, planned(Sampler(observation, action)).config)
    assert set(changed) <= {"env", "steps", "steps_per_update", "model.units", "transition.units", "replay.capacity"}


@pytest.mark.parametrize(("keypoints", "decays"), [(12, True), (0, False)])
def test_weights_on_the_memory_do_not_decay_if_images_have_latents(keypoints, decays):
    agent, _ = filled_replay("stored_envs:Dot-v0", 0, model={"keypoints": keypoints})
    assert bool(agent.weight_decay_mask.any()) == decays
