"""Holds the world model against plain baselines on fixed data. See docs/model.md.

python scripts/check_model.py --jobs 2                                     all data, the gated core and the GRU
python scripts/check_model.py hopper --cores gated gated-shuffled contractive gru

The data is the replay of one default run. Every fifth episode is held out. Hopper needs imageio.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import torch
from torch import Tensor

import steadydream
from steadydream.behavior.agent import Agent
from steadydream.flags import read_options
from steadydream.layers import MLP
from steadydream.preflight.plan import Plan, plan_new
from steadydream.records import Rows, State
from steadydream.storage.checkpoint import read_tensors
from steadydream.storage.replay import Replay
from steadydream.studies.shared.pages import align, number
from steadydream.training.learner import Learner
from steadydream.training.optimizer import FlatAdam, flatten

DEPTHS, BAND_DEPTHS, ORDER, BATCH, SAMPLES, OFTEN = (1, 5, 15), (1, 5, 20), 12, 256, 100, 100


class Data(NamedTuple):
    env: str
    steps: int
    updates: int
    baseline: str
    most: float = 1.0  # the target, in the baseline's errors


DATA = {
    "pendulum": Data("Pendulum-v1", 5_000, 800, "plain network", 2),
    "cartpole": Data("CartPole-v1", 5_000, 800, "plain network", 2),
    "hopper": Data("Hopper-v5", 20_000, 1_500, "plain network"),
    "finger": Data("dmc:finger-spin", 30_000, 1_500, "plain network"),
    "zone": Data("plants:Zone-v0", 6_000, 2_400, "ARX", 1.1),
    "rig": Data("plants:Rig-v0", 6_000, 2_400, "ARX", 1.1),
    "lake": Data("FrozenLake-v1", 8_000, 800, "frequencies"),
}


def collect(data: Data, logdir: Path, seed: int) -> tuple[Rows, Rows]:
    """The episodes to train on, and those that are held out."""
    folder = logdir / data.env.rpartition(":")[2]
    if not folder.exists():
        quiet: dict[str, Any] = {"eval": {"episodes": 0}, "log": {"media": False}, "progress": False}
        steadydream.train(data.env, steps=data.steps, seed=seed, logdir=folder, **quiet)
    files = [read_tensors(path) for path in sorted(folder.glob("replay/rows-*.pt"))]
    rows = Rows(*(torch.cat([each[name] for each in files])[:, 0] for name in Rows._fields))
    held_out = rows.first.cumsum(0) % 5 == 0
    return rows.at(~held_out), rows.at(held_out)


def starts(rows: Rows, depth: int, context: int = ORDER - 1) -> Tensor:
    """The times with so many steps of their episode before and after them."""
    episode, times = rows.first.cumsum(0), torch.arange(context, len(rows.first) - depth)
    return times[episode[times - context] == episode[times + depth]]


def errors(forecast: Tensor, data: Data, train: Rows, test: Rows) -> list[float]:
    """Of a forecast [depth, starts, entries], in variances. On a plant, only the measurement counts."""
    times, entries = starts(test, max(BAND_DEPTHS)), slice(1 if data.baseline == "ARX" else None)
    variance = train.vector[:, entries].var(0)
    misses = (forecast[depth - 1][:, entries] - test.vector[times + depth, entries] for depth in DEPTHS)
    return [float((miss.square() / variance).mean()) for miss in misses]


def plain_network(data: Data, train: Rows, test: Rows, plan: Plan, lr: float, norm: bool) -> Tensor:
    """Three hidden layers regress on the change, in units of the typical change.

    As ours, its weights are averaged, and its forecast keeps within the space.
    """
    units, limits = plan.config.model.units, torch.tensor(plan.spaces.observation.limits())
    mean, std = train.vector.mean(0), train.vector.std(0)
    state, moved = (train.vector - mean) / std, ~train.first[1:]
    inputs, change = torch.cat([state[:-1], train.action[1:]], -1)[moved], state.diff(dim=0)[moved]
    typical = change.std(0)
    net, averaged = (MLP(inputs.shape[1], units, 3, len(mean), 0.1, norm) for _ in range(2))
    optimizer, average = FlatAdam(net, lr), flatten(averaged.requires_grad_(False).parameters())
    for update in range(data.updates):
        picks = torch.randint(len(inputs), (BATCH,))
        (net(inputs[picks]) - change[picks] / typical).square().mean().backward()
        optimizer.step()
        average.lerp_(optimizer.weights, max(0.01, 10 / (10 + update)))
    times = starts(test, max(BAND_DEPTHS))
    state, forecast = (test.vector[times] - mean) / std, []
    for depth in range(1, max(DEPTHS) + 1):
        state = state + typical * averaged(torch.cat([state, test.action[times + depth]], -1))
        state = state.clamp(*(limits - mean) / std)
        forecast.append(state * std + mean)
    return torch.stack(forecast)


def arx(train: Rows, test: Rows, entries: int) -> Tensor:
    """By least squares, on the first `entries` of the observation."""

    def regressors(past: list[Tensor], rows: Rows, times: Tensor) -> Tensor:
        actions = [rows.action[times + 1 - lag] for lag in range(ORDER)]
        return torch.cat([*past, *actions, torch.ones(len(times), 1)], -1).double()

    def past(rows: Rows, times: Tensor) -> list[Tensor]:
        return [rows.vector[times - lag, :entries] for lag in range(ORDER)]

    times = starts(train, 1)
    known, target = regressors(past(train, times), train, times), train.vector[times + 1, :entries].double()
    weights = torch.linalg.lstsq(known, target, rcond=1e-7, driver="gelsd").solution
    times = starts(test, max(BAND_DEPTHS))
    recent, forecast = past(test, times), []
    for depth in range(max(DEPTHS)):
        forecast.append((regressors(recent, test, times + depth) @ weights).float())
        recent = [forecast[-1], *recent[:-1]]
    return torch.stack(forecast)


def baseline(data: Data, train: Rows, test: Rows, seed: int) -> list[float]:
    """The errors of the best of a few variants, as judged on the held-out episodes themselves."""
    torch.manual_seed(seed)
    if data.baseline == "ARX":
        forecasts = [arx(train, test, entries) for entries in (1, train.vector.shape[1])]
    else:
        with plan_new(data.env, None, {}) as plan:
            variants = itertools.product([plan], (3e-3, 1e-2), (True, False))
        forecasts = [plain_network(data, train, test, *variant) for variant in variants]
    return min((errors(each, data, train, test) for each in forecasts), key=np.prod)


def fit(data: Data, train: Rows, seed: int, settings: dict[str, Any]) -> Agent:
    """By the agent's own update, with as little imagination as it allows."""
    with plan_new(data.env, None, {"horizon": 1, "behavior.starts": 1, "steps": data.steps} | settings) as plan:
        torch.manual_seed(seed)
        agent = Agent(plan.config, plan.spaces, plan.core)
    replay = Replay.for_agent(agent)
    replay.restore(train.at((slice(None), None)), 0)
    agent.world.update_scales(train)  # before the learner, which copies them
    learner = Learner(agent, replay)
    learner.update(data.updates)
    return learner.averaged()


def forecast(agent: Agent, test: Rows, times: Tensor, depth: int, samples: int | None = None) -> Tensor:
    """[depth, times, entries], or with the samples after the depth."""
    world = agent.world
    filtered = world.observe(world.rssm.initial(1), test.at((slice(None), None)), sample=False).state
    repeated = times.repeat(samples or 1)
    actions = test.action[repeated + 1 + torch.arange(depth)[:, None]]
    features = world.rssm.predict(State(*(part[repeated, 0] for part in filtered)), actions, sample=bool(samples))
    vectors = world.encoder.standardizer.invert(world.decode(features)["vector"])
    return vectors.unflatten(1, (samples, -1)) if samples else vectors


def coverage(agent: Agent, test: Rows) -> list[float]:
    times = starts(test, max(BAND_DEPTHS))[::2]
    draws = forecast(agent, test, times, max(BAND_DEPTHS), SAMPLES)[..., 0]
    low, high = np.quantile(draws, [0.05, 0.95], axis=1, method="weibull")  # unbiased for a further draw
    real = test.vector[times + 1 + torch.arange(max(BAND_DEPTHS))[:, None], 0].numpy()
    return [float(((low <= real) & (real <= high))[depth - 1].mean()) for depth in BAND_DEPTHS]


def frequencies(agent: Agent, train: Rows, test: Rows) -> dict[str, list[float]]:
    """The largest gap between an imagined frequency and that of the data, where a state and action are common."""

    def shares(rows: Rows, outcomes: Tensor) -> tuple[Tensor, Tensor]:
        times = starts(rows, 1, 0)
        counts = torch.einsum("ns,na,nt->sat", rows.vector[times], rows.action[times + 1], outcomes)
        return counts / counts.sum(-1, keepdim=True), counts.sum(-1)

    real, visits = shares(train, train.vector[starts(train, 1, 0) + 1])
    gaps = []
    for rows in (train, test):
        imagined, _ = shares(rows, forecast(agent, rows, starts(rows, 1, 0), 1, SAMPLES)[0].mean(0))
        gaps.append(float((real - imagined)[visits >= OFTEN].abs().max()))
    draws = forecast(agent, test, torch.arange(200), max(DEPTHS), 10)
    is_cell = (draws.count_nonzero(-1) == 1) & (draws.sum(-1) == 1)
    return {"share that are one cell": [float(is_cell.float().mean())], "gap from trained, held-out starts": gaps}


def measure(name: str, arm: str, seed: int, options: argparse.Namespace) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    data = DATA[name]
    train, test = collect(data, options.logdir, options.seed)
    if arm == data.baseline:
        return {"error": baseline(data, train, test, seed)}
    agent = fit(data, train, seed, {"core": arm} | read_options(options.set))
    with torch.no_grad():
        if data.baseline == "frequencies":
            return frequencies(agent, train, test)
        found = {"error": errors(forecast(agent, test, starts(test, max(BAND_DEPTHS)), max(DEPTHS)), data, train, test)}
        return found | ({"90% bands cover": coverage(agent, test)} if data.baseline == "ARX" else {})


def table_rows(name: str, results: dict[str, list[dict[str, list[float]]]]) -> Iterator[list[str]]:
    """Means over seeds. The first core is held against each other arm."""

    def listing(values: np.ndarray) -> str:
        return ", ".join(number(each, 2) for each in values)

    means = {arm: {key: np.mean([each[key] for each in runs], 0) for key in runs[0]} for arm, runs in results.items()}
    first = next(iter(means.values()))
    for arm, figures in means.items():
        for key, values in figures.items():
            ratio = listing(first[key] / values) if key == "error" and figures is not first else ""
            target = DATA[name].most if arm == DATA[name].baseline else 1.1 if arm == "gru" else None
            yield [name, arm, key, listing(values), ratio, f"{target:g}" if ratio and target else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="*", default=list(DATA), help=", ".join(DATA))
    parser.add_argument("--cores", nargs="+", default=["gated", "gru"])
    parser.add_argument("--set", nargs="+", default=[], metavar="SETTING=VALUE", help="for the models, not the data")
    parser.add_argument("--seed", type=int, default=100, help="the first; the model was tuned on those below 100")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-baseline", action="store_true")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--logdir", type=Path, default=Path("runs", "model-data"))
    options = parser.parse_args()
    seeds, parallel = range(options.seed, options.seed + options.seeds), joblib.Parallel(options.jobs)
    parallel(joblib.delayed(collect)(DATA[name], options.logdir, options.seed) for name in options.data)
    table = [["data", "arm", "figure", "by depth", "the first against it", "target"]]
    for name in options.data:
        has_baseline = DATA[name].baseline != "frequencies" and not options.no_baseline
        arms = [*options.cores, DATA[name].baseline] if has_baseline else options.cores
        found = iter(parallel(joblib.delayed(measure)(name, arm, seed, options) for arm in arms for seed in seeds))
        table += table_rows(name, {arm: [next(found) for _ in seeds] for arm in arms})
        print(f"{name} is done", file=sys.stderr)
    print(*align(table), sep="\n")


if __name__ == "__main__":
    main()
