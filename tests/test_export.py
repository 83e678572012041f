"""The ONNX model acts as the policy does."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import filled_replay, quick_train, record
from toy_envs import Aim, Sampler, Shop

import steadydream
from steadydream.cli import main
from steadydream.envs.tree import pick, walk
from steadydream.exporting.graph import PolicyGraph, to_onnx
from steadydream.fusion import fixed_shapes
from steadydream.storage import checkpoint

RICH_OBSERVATION = spaces.Dict(
    action_mask=spaces.Dict(gear=spaces.Box(1, 1, (5,), np.int8), tool=spaces.Box(1, 1, (3,), np.int8)),
    camera=spaces.Box(0, 255, (70, 48, 3), np.uint8),
    depth=spaces.Box(0, 1, (16, 130)),
    parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2), spaces.Box(-9, 9, (), np.float64)]),
    text=spaces.Text(4),
)
RICH_ACTION = spaces.Dict(
    gear=spaces.MultiDiscrete([2, 3], start=[1, 5]),
    lamps=spaces.MultiBinary(2),
    push=spaces.Box(np.float32([0, -3]), np.float32([1, 100])),
    tool=spaces.Discrete(3, start=2),
    turns=spaces.Box(0, 9, (1,), np.int32),
)
CASES = {
    "rich": (lambda: Sampler(RICH_OBSERVATION, RICH_ACTION), {}),
    "mask in info": (lambda: Shop(length=99), {"action_repeat": 3}),
    "mask in observation": (lambda: Shop("observation", 99), {"core": "gru", "model.latent": "categorical"}),
}


def lively_agent(make, settings):
    """An untrained actor barely reads its inputs, and an untrained gate is shut."""
    agent = filled_replay(make, 20, **settings)[0].eval()
    with torch.no_grad():
        agent.actor.net.output.weight.normal_(0, 0.3)
        if agent.core.has_ensemble:
            agent.core.gate.threshold.fill_(1e-3)
            agent.core.residual.output.weight.normal_(0, 0.3)
    return agent


def compare(run, names, size, policies, envs, steps=12):
    """Env 0 starts anew half way."""
    state, latest = np.zeros((len(envs), size), np.float32), [env.reset(seed=i) for i, env in enumerate(envs)]
    for step in range(steps):
        if step == steps // 2 + 1:
            state[0], latest[0] = 0, envs[0].reset(seed=9)
            policies[0].reset()
        observations, masks = [each[0] for each in latest], [each[-1].get("action_mask") for each in latest]
        inputs = {"state": state, "mask": np.array(masks)}
        for path, leaf in walk(envs[0].observation_space):
            inputs[".".join(["observation", *map(str, path)])] = np.array(
                [pick(each, path) for each in observations], leaf.dtype
            )
        *leaves, state = run({name: inputs[name] for name in names})
        for index, (policy, env) in enumerate(zip(policies, envs, strict=True)):
            action = policy.act(observations[index], masks[index])
            for (path, leaf), values in zip(walk(env.action_space), leaves, strict=True):
                assert values.dtype == leaf.dtype
                np.testing.assert_allclose(values[index], pick(action, path), rtol=2e-3, atol=2e-3)
            latest[index] = env.step(action)


def compare_onnx(model, policies, envs):
    session = onnxruntime.InferenceSession(model)
    shapes = {each.name: each.shape for each in session.get_inputs()}
    compare(lambda inputs: session.run(None, inputs), shapes, shapes["state"][1], policies, envs)
    return [*shapes, *(each.name for each in session.get_outputs())]


@pytest.mark.parametrize("case", ["rich", "mask in info"])
def test_the_model_gives_the_policys_actions_for_a_batch(case):
    agent = lively_agent(*CASES[case])
    names = compare_onnx(
        to_onnx(agent), [steadydream.Policy(agent) for _ in range(3)], [CASES[case][0]() for _ in range(3)]
    )
    assert ("mask" in names) == (case == "mask in info")


def test_the_graph_obeys_a_mask_in_the_observation():
    make, settings = CASES["mask in observation"]
    graph = PolicyGraph(lively_agent(make, settings))

    def run(inputs):
        with fixed_shapes():
            return [each.numpy() for each in graph(list(map(torch.from_numpy, inputs.values())))]

    compare(run, graph.examples(), sum(graph.sizes), [steadydream.Policy(graph.agent)], [make()])


def test_the_command_writes_a_model_that_names_no_folder(finished_run, capsys):
    assert main(["export", str(finished_run.logdir), "policy.pt"]) == 2
    assert ".onnx file" in capsys.readouterr().err
    assert main(["export", str(finished_run.logdir), "policy.onnx"]) == 0
    names = compare_onnx("policy.onnx", [steadydream.load(finished_run.logdir)], [gym.make("CartPole-v1")])
    assert names == ["observation", "state", "action", "next_state"]
    assert b".py" not in Path("policy.onnx").read_bytes()


@pytest.mark.parametrize("action_repeat", [1, 2])
@pytest.mark.parametrize("reading", [np.nan, -np.inf, 1e300])
def test_a_non_finite_reading_is_skipped(reading, action_repeat):
    def run_graph(readings):
        state, actions = torch.zeros(1, sum(graph.sizes)), []
        for value in readings:
            with fixed_shapes():
                action, state = graph([torch.tensor([[0.5, value]], dtype=torch.float64), state])
            actions.append(action.item())
        return actions, state

    graph = PolicyGraph(lively_agent(Aim, {"action_repeat": action_repeat}))
    expected, expected_state = run_graph([1, 2, 3, 4])
    actions, state = run_graph([reading, 1, 2, reading, reading, 3, 4])
    assert np.isfinite(actions[0])
    assert actions[1:] == [*expected[:2], expected[1], expected[1], *expected[2:]]
    assert torch.equal(state, expected_state)


def test_a_run_from_logs_exports_the_mask_that_its_env_may_give():
    data = [each | {"infos": None} for each in record(Shop(), 3)]
    for name, episodes in (("evaluated", 1), ("untouched", 0)):
        quick_train(Shop, name, data=data, steps=0, offline_updates=1, eval={"episodes": episodes})
    assert PolicyGraph((saved := checkpoint.load("evaluated")).make_agent(), saved.masks_observed).takes_mask
    session = onnxruntime.InferenceSession(steadydream.export("untouched", "policy.onnx"))
    inputs = {"observation.time": np.float32([[0], [1], [np.nan], [3]])}
    inputs["state"] = np.zeros((4, session.get_inputs()[1].shape[1]), np.float32)
    actions, state = session.run(None, inputs | {"mask": np.eye(4, dtype=np.int8)})
    assert actions.tolist() == [1, 2, 3, 4]
    assert state.any(-1).tolist() == [True, True, False, True]
    assert session.run(None, inputs)[0][0] == steadydream.load("untouched").act({"time": [0]})


def test_masks_that_begin_after_the_reset_are_exported_also_from_best_pt():
    quick_train(lambda: Shop("step"), steps=20, eval={"every": 10})
    for saved in map(checkpoint.load, ("run", "run/best.pt")):
        graph = PolicyGraph(saved.make_agent(), saved.masks_observed)
        assert (graph.takes_mask, graph.is_mask_optional) == (True, False)
