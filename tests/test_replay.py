import pytest
import torch
from gymnasium import spaces
from helpers import filled_replay
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Counter, Sampler

from steadydream.envs.spaces import Spaces
from steadydream.records import Rows
from steadydream.storage.replay import Replay

SPACES = Spaces.of(Sampler(spaces.Box(0, 1, (2,)), spaces.Discrete(1)))


def numbered(capacity, envs, count):
    """Each row, and its cached state, holds its own time and env."""
    replay = Replay(capacity, envs, SPACES, 2, torch.device("cpu"))
    for time in range(count):
        vector = torch.tensor([[time, env] for env in range(envs)]).float()
        zeros = torch.zeros(envs)
        replay.add(
            Rows(vector, torch.zeros(envs, 0, 64, 64), zeros[:, None], zeros, zeros, zeros, zeros[:, None]), vector
        )
    return replay


@given(st.integers(2, 6), st.integers(1, 12), st.integers(1, 3), st.integers(1, 40))
def test_windows_follow_one_env_never_cross_the_write_head_and_reach_every_row(length, spare, envs, extra):
    capacity, count = length + spare, length + extra
    batch = numbered(capacity, envs, count).sample(600, length)
    time, env = batch.rows.vector.unbind(-1)
    assert torch.equal(batch.memory, batch.rows.vector[0])
    assert len(time) == length + 1
    assert (time.diff(dim=0) == 1).all()
    assert (env == env[0]).all()
    assert time.unique().tolist() == list(range(max(0, count - capacity), count))
    assert len(env.unique()) == envs


@given(st.sampled_from([1e-30, -1.0, 1e30]), st.booleans())
def test_focus_draws_a_rare_reward_or_ending_often_and_its_weights_undo_that(reward, ends):
    replay = Replay(2_000, 1, SPACES, 2, torch.device("cpu"))
    replay.restore(Rows(*(torch.zeros_like(each[:, None]) for each in replay.rows)), 0)
    replay.rows.reward[1_000], replay.rows.terminal[1_000] = 0 if ends else reward, ends
    batch = replay.sample(4_000, 4, focus=0.25)
    holds_it = (batch.slots == 1_000).any(0).float()
    assert holds_it.mean() > 0.1
    assert (batch.weight * holds_it).mean().item() == pytest.approx(4 / 1_996, rel=0.3)
    assert batch.weight.mean().item() == pytest.approx(1, abs=0.02)


def test_the_same_tenth_of_the_rows_is_always_held_out():
    batch = numbered(500, 1, 500).sample(2000, 8)
    time = batch.rows.vector[1:, :, 0]
    held, trained = set(time[batch.held_out].tolist()), set(time[~batch.held_out].tolist())
    assert len(held) == 50
    assert not held & trained


def test_refreshed_states_become_the_next_context():
    replay = numbered(30, 2, 30)
    batch = replay.sample(400, 4)
    replay.refresh(batch.slots, -batch.rows.vector[1:])
    again = replay.sample(50, 4)
    assert torch.equal(again.memory[:, 0], -again.rows.vector[0, :, 0])


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize(("terminated", "truncated"), [(True, False), (False, True), (True, True)])
def test_short_episodes_keep_their_last_observation_and_tell_truncation_from_termination(length, terminated, truncated):
    agent, replay = filled_replay(lambda: Counter(length, terminated, truncated), envs=2)
    rows = replay.sample(8, 16).rows
    shown = rows.vector[..., 0]
    assert torch.equal(shown[1:], (shown[:-1] + 1) % (length + 1))
    assert torch.equal(rows.first, shown == 0)
    assert torch.equal(rows.terminal, (shown == length) & terminated)
    assert torch.equal(rows.reward, rows.action[..., 1])  # each reward lies beside the action that earned it
    assert not rows.action[rows.first].any()
    assert (agent.discount() < 0.99) == (not terminated)


def test_action_repeat_sums_rewards_and_stops_at_the_end_of_an_episode():
    _, replay = filled_replay(lambda: Counter(5), time_steps=40, action_repeat=2)
    rows = replay.read(replay.slots(0, 40)[:, 0])
    assert rows.vector.flatten().tolist() == [0, 2, 4, 5] * 10
    assert torch.equal(rows.reward, rows.action[:, 1] * torch.tensor([0, 2, 2, 1] * 10))


def test_envs_in_processes_give_the_same_rows_and_each_env_its_own_episodes():
    rows = []
    for processes in (False, True):
        torch.manual_seed(0)
        _, replay = filled_replay(envs=2, env_processes=processes)
        rows.append(replay.read(replay.slots(0, 80)).vector)
    assert torch.equal(*rows)
    assert not torch.equal(rows[0][0, 0], rows[0][0, 1])


@pytest.mark.parametrize(("recency", "expected"), [(0, 0.5), (1, 0.75), (2, 0.875)])
def test_recency_sets_the_share_of_samples_from_the_newer_half(recency, expected):
    times = numbered(200, 1, 300).sample(5_000, 0, recency=recency).rows.vector[..., 0]
    assert 100 <= times.min() < times.max() == 299
    assert (times >= 200).float().mean().item() == pytest.approx(expected, abs=0.03)
