import copy
import subprocess
import sys
import time

import torch

import steadydream
from steadydream import settings
from steadydream.behavior.agent import Agent
from steadydream.preflight.plan import plan_new
from steadydream.storage import checkpoint
from steadydream.storage.replay import Replay
from steadydream.training.collector import Collector

COMMAND = [sys.executable, "-m", "steadydream"]
VARIANTS = [
    {},
    {"core": "gru", "model.blocks": 2, "model.latent": "categorical"},
    {"core": "contractive", "transition.form": "spectral", "model.latent": "gaussian", "model.optimizer": "adam"},
    {"transition.form": "spectral", "transition.metric": "learned"},
    {"core": "gru-ensemble", "model.bins": 5, "behavior.clip": 3},
    {"core": "own_cores:CuriousMinimal"},
    {"core": "gated-shuffled", "precision": "bfloat16", "action_masks": True},
]


def quick_train(env="CartPole-v1", logdir="run", **overrides):
    chosen = {"log.media": False} | settings.flatten(overrides)
    return steadydream.train(env, config="debug", logdir=logdir, progress=False, **chosen)


def planned(env, preset=None, **overrides):
    with plan_new(env, preset, overrides) as plan:
        return plan


def filled_replay(env="CartPole-v1", time_steps=80, **overrides):
    """An untrained agent, and a replay of what it did."""
    with plan_new(env, "debug", overrides) as plan:
        config, agent = plan.config, Agent(plan.config, plan.spaces, plan.core)
        replay = Replay.for_agent(agent)
        streams = plan.copies.open(config.envs, config.action_repeat, config.env_processes)
        collector = Collector(agent, replay, streams, plan.copies.time_limit)
        for _ in range(time_steps):
            collector.collect()
    return agent, replay


def same(first, second):
    """Whether two nests of tensors and plain data are exactly equal."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, list):
        return len(first) == len(second) and all(map(same, first, second))
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def weights(folder):
    return checkpoint.load(folder).training["agent"]


def start(*words):
    return subprocess.Popen([*COMMAND, *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def record(env, episodes, steps=200):
    """Of random legal actions, as lists with one entry for each step."""
    data = []
    for seed in range(episodes):
        observation, info = env.reset(seed=seed)
        env.action_space.seed(seed)
        columns, masks = [[copy.deepcopy(observation)], [], [], [], []], [info.get("action_mask")]
        while len(masks) <= steps and not any(column[-1] for column in columns[3:] if column):
            action = env.action_space.sample() if masks[-1] is None else env.action_space.sample(masks[-1])
            observation, *outcome, info = env.step(action)
            for column, value in zip(columns, [copy.deepcopy(observation), action, *outcome], strict=True):
                column.append(value)
            masks.append(info.get("action_mask"))
        data.append(
            dict(zip(["observations", "actions", "rewards", "terminations", "truncations"], columns, strict=True))
        )
        data[-1] |= {} if masks[0] is None else {"infos": {"action_mask": masks}}
    return data
