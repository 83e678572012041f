"""Holds the gated core against the other arms of finished comparisons on one env. See docs/gate.md.

python scripts/check_gate.py runs/gated runs/gru                    return, and open-loop error on shared data
python scripts/check_gate.py runs/gated runs/gru --glitch --change g=15

The first arm of the first comparison is the one that all others are held against, on the seeds that they share.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from scipy import stats

from steadydream.behavior.agent import Agent
from steadydream.envs.copies import Copies
from steadydream.envs.factory import EnvFactory
from steadydream.envs.sources import identify
from steadydream.envs.stream import Stream
from steadydream.evaluation.episodes import play, run_episodes
from steadydream.flags import read_options
from steadydream.preflight.plan import make_factory
from steadydream.records import Rows, to_rows
from steadydream.storage import checkpoint
from steadydream.studies.comparison.results import Outcome, load_results
from steadydream.studies.shared.pages import align, interval
from steadydream.studies.shared.statistics import estimate, paired_p_value

SEED = 1_000_000  # of the held-out episodes
CONTEXT, DEPTHS, DECISIONS, WINDOWS, EPISODES = 5, (15, 45), 500, 1_000, 10
GLITCH_CHANCE, GLITCH_SIZE = 0.05, 10
Scores = dict[str, dict[int, Any]]  # by arm, and then by seed


def experience(agent: Agent, factory: EnvFactory, seed: int, decisions: int, sample: bool) -> Rows:
    with closing(Stream(factory, action_repeat=agent.config.action_repeat)) as stream:
        stream.restart(seed)
        time_steps = list(islice(play(agent, stream, sample), decisions))
    return to_rows(time_steps, agent.device)


def random_return(factory: EnvFactory) -> float:
    returns = []
    with factory() as env:
        env.action_space.seed(SEED)
        for episode in range(EPISODES):
            env.reset(seed=SEED + episode)
            total, ended = 0.0, False
            while not ended:
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                total, ended = total + float(reward), terminated or truncated
            returns.append(total)
    return float(np.mean(returns))


def shared_windows(agents: list[Agent], factory: EnvFactory) -> Rows:
    """Fresh episodes of every policy, and of as many untrained ones, cut into windows that cross no reset."""
    agents = agents + [Agent(each.config, each.spaces) for each in agents]
    played = (experience(each, factory, SEED + index, DECISIONS, True) for index, each in enumerate(agents))
    rows, length = Rows(*map(torch.cat, zip(*played, strict=True))), CONTEXT + max(DEPTHS)
    windows = torch.arange(0, len(rows.first) - length, 10) + torch.arange(length)[:, None]
    windows = windows[:, ~rows.first[windows[1:]].any(0)]
    windows = windows[:, torch.randperm(windows.shape[1])[:WINDOWS]]
    return rows.at(windows)


def open_loop_error(agent: Agent, rows: Rows) -> list[float]:
    """In units of the shared data's variance."""
    world, context = agent.world, rows.at(slice(CONTEXT))
    context = context._replace(first=context.first.index_fill(0, torch.tensor(0), True))
    observed = world.observe(world.rssm.initial(rows.first.shape[1]), context, sample=False)
    features = world.rssm.predict(observed.state.at(-1), rows.action[CONTEXT:])
    imagined = world.encoder.standardizer.invert(world.decode(features)["vector"])
    errors = (imagined - rows.vector[CONTEXT:]).square() / rows.vector.var((0, 1))
    return [float(errors[depth - 1].mean()) for depth in DEPTHS]


def glitched_return(agent: Agent, factory: EnvFactory) -> list[float]:
    """Now and then the whole observation is replaced by noise, ten times as wide as the real thing."""
    rng, scale = np.random.default_rng(SEED), agent.world.encoder.standardizer.scale.numpy()

    def glitch(observation: np.ndarray) -> np.ndarray:
        return GLITCH_SIZE * scale * rng.normal(size=scale.shape) if rng.random() < GLITCH_CHANCE else observation

    faulty = EnvFactory(identify(lambda: gym.wrappers.TransformObservation(factory(), glitch, None)))
    with Copies(faulty) as copies:
        return [run_episodes(agent, copies.open(EPISODES, agent.config.action_repeat, False), SEED).mean_return]


def detection(agent: Agent, usual: EnvFactory, changed: EnvFactory) -> list[float]:
    """AUROC of an episode's mean uncertainty, and of its mean surprise, for telling the two plants apart."""

    def alarms(factory: EnvFactory) -> Iterator[list[float]]:
        rows = experience(agent, factory, SEED, 4 * DECISIONS, False)
        observed = agent.world.observe(
            agent.world.rssm.initial(1), Rows(*(each[:, None] for each in rows)), sample=False
        )
        figures, episodes = (
            torch.cat([observed.uncertainty, agent.world.rssm.surprise(observed)], -1),
            rows.first.cumsum(0),
        )
        return (figures[(episodes == each) & ~rows.first].mean(0).tolist() for each in range(1, int(episodes[-1])))

    quiet, loud = list(alarms(usual)), list(alarms(changed))
    return list(stats.mannwhitneyu(loud, quiet).statistic / (len(loud) * len(quiet)))


def table_rows(measures: list[str], scores: Scores, as_ratio: bool = False) -> Iterator[list[str]]:
    """Each score holds a value for each measure. Ratios are of means, and their intervals resample the paired seeds."""
    first = next(iter(scores.values()))
    for index, measure in enumerate(measures):
        for arm, by_seed in scores.items():
            pairs = np.array([(first[seed][index], by_seed[seed][index]) for seed in by_seed if seed in first]).T
            gaps, against = pairs[0] - pairs[1], ["", ""]
            if by_seed is not first:
                ratio = estimate(np.arange(len(gaps)), lambda picks, axis, p=pairs: np.divide(*p[:, picks].mean(-1)))
                change = f"x {interval(ratio, 3)}" if as_ratio else interval(estimate(gaps), 3)
                against = [change, f"{paired_p_value(gaps):.2g}"]
            yield [measure, arm, str(len(gaps)), interval(estimate(pairs[1]), 3), *against]


def load_arms(folders: list[Path]) -> dict[str, dict[int, Outcome]]:
    arms: dict[str, dict[int, Outcome]] = {}
    for folder in folders:
        for outcome in load_results(folder).outcomes:
            name = f"{folder.name}/{outcome.cell.name.rpartition('_seed=')[0]}"
            arms.setdefault(name, {})[outcome.cell.seed] = outcome
    return arms


def apply(measure: Callable[..., Any], scores: Scores, *arguments: Any) -> Scores:
    return {arm: {seed: measure(each, *arguments) for seed, each in scores[arm].items()} for arm in scores}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--glitch", action="store_true", help="also score with a faulty sensor")
    parser.add_argument("--change", nargs="+", metavar="NAME=VALUE", help="also detect this change of env_kwargs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(SEED)
    runs = load_arms(options.folders)
    agents = apply(lambda each: checkpoint.load(each.run.logdir).make_agent(), runs)
    everyone = [agent for by_seed in agents.values() for agent in by_seed.values()]
    factory = make_factory(everyone[0].config)
    floor = random_return(factory)

    table = [["measure", "arm", "seeds", "value", "the first against it", "p"]]
    table += table_rows(["area", "final return"], apply(lambda each: [each.area, each.returns[-1]], runs))
    table += table_rows([f"area above random ({floor:.0f})"], apply(lambda each: [each.area - floor], runs), True)
    errors = apply(open_loop_error, agents, shared_windows(everyone, factory))
    table += table_rows([f"error at {depth}" for depth in DEPTHS], errors, True)
    if options.glitch:
        table += table_rows(["return with glitches"], apply(glitched_return, agents, factory))
    if options.change:
        changed = replace(factory, kwargs=read_options(options.change))
        table += table_rows(["AUROC of uncertainty", "AUROC of surprise"], apply(detection, agents, factory, changed))
    print(*align(table), sep="\n")


if __name__ == "__main__":
    main()
