"""Scoring a policy on fresh episodes, and filming it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from steadydream.acting import Repeated
from steadydream.behavior.agent import Agent
from steadydream.envs.copies import AnyStream, advance
from steadydream.envs.generators import EVALUATION_SEEDS, derive_seed
from steadydream.envs.info import InfoMeans
from steadydream.envs.stream import TimeStep
from steadydream.modes import forked_random
from steadydream.records import State, to_rows

MOST_SHOWN = 8  # of the means of `info`


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]
    cut_off: int
    """How many episodes were stopped at `eval.max_steps`."""
    info: dict[str, float] = field(default_factory=dict)
    """The mean of each number in the env's `info`."""
    terminations: int | None = None
    """How many episodes terminated. None, as is `discount`, in a summary that was stored without it."""
    discount: float | None = None
    """Per decision, as the agent was trained."""
    full_length_return: float | None = None
    """Set if terminating early raised the return: an estimate of the return of an episode that reaches its limit."""
    continuation_value: float | None = None
    """Set with it: the discounted value of continuing. A terminal reward above this makes the agent terminate."""

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    def as_dict(self) -> dict[str, Any]:
        return {"mean_return": self.mean_return, "std_return": float(np.std(self.returns)), **vars(self)}

    def __str__(self) -> str:
        score = f"mean return {self.mean_return:.5g} (std {np.std(self.returns):.3g})"
        parts = [f"{score} over {len(self.returns)} fresh episodes"]
        parts.append(f"mean length {np.mean(self.lengths):,.0f}")
        if self.terminations is not None:
            parts[-1] += f", {self.terminations / len(self.returns):.0%} terminated, discount {self.discount:.4g}"
        if self.cut_off:
            parts.append(f"{self.cut_off} cut off after {max(self.lengths):,} steps (eval.max_steps)")
        if self.info:
            names = sorted(self.info, key=lambda name: "success" not in name.lower())
            means = [f"{name} {self.info[name]:.4g}" for name in names[:MOST_SHOWN]]
            parts.append(", ".join(means + ["..."] * (len(names) > MOST_SHOWN)))
        if self.full_length_return is None:
            return "; ".join(parts)
        return (
            f"{'; '.join(parts)}\nTerminating early raised this return: at the same reward per step, a full-length "
            f"episode would return about {self.full_length_return:,.5g}. That is expected if termination is the goal. "
            f"If it is a failure, its reward must be below {self.continuation_value:,.3g} at this discount, "
            "or the agent seeks it."
        )


def run_episodes(
    agent: Agent,
    streams: Sequence[AnyStream],
    seed: int,
    poll: Callable[[], None] = lambda: None,
    time_limit: int | None = None,
) -> Evaluation:
    """Takes the likeliest actions. Episode i starts the same for a given seed, whatever the policy.

    `time_limit` is the env's, in steps, if it declares one.
    """
    episodes, limit = agent.config.eval_episodes, agent.config.eval.max_steps
    returns, lengths, cut_off, info = [0.0] * episodes, [0] * episodes, 0, InfoMeans()
    terminal_steps: dict[int, TimeStep] = {}  # by episode
    waiting = iter(range(episodes))
    playing: dict[int, int] = {}  # stream to episode

    def start_next(index: int) -> None:
        playing.pop(index, None)
        if (episode := next(waiting, None)) is not None:
            playing[index] = episode
            streams[index].restart(derive_seed(seed, EVALUATION_SEEDS, episode))

    for index in range(len(streams)):
        start_next(index)
    state, actions = agent.world.rssm.initial(len(playing)), np.zeros((len(playing), 0))
    latest: dict[int, TimeStep] = {}
    act = Repeated(partial(agent.act, sample=False), agent)
    with forked_random(agent.device):
        while playing:
            poll()
            latest.update(zip(playing, advance(streams, {index: actions[index] for index in playing}), strict=True))
            state, chosen, _ = act(state, to_rows(list(latest.values()), agent.device))
            actions = chosen.cpu().numpy().copy()
            for index, episode in list(playing.items()):
                time_step = latest[index]
                returns[episode] += time_step.reward
                lengths[episode] += time_step.steps
                over = time_step.last or lengths[episode] >= limit
                info.add(index, time_step.info, over)
                if time_step.terminal:
                    terminal_steps[episode] = time_step
                if over:
                    cut_off += not time_step.last
                    start_next(index)
    discount = agent.config.behavior.discount or round(float(agent.compute_discount()), 7)
    evaluation = Evaluation(returns, lengths, cut_off, info.take(), len(terminal_steps), discount)
    return _assess_terminations(evaluation, terminal_steps, min(time_limit or limit, limit), agent.config.action_repeat)


def _assess_terminations(
    evaluation: Evaluation, terminal_steps: dict[int, TimeStep], full_length: int, action_repeat: int
) -> Evaluation:
    """Compare the terminated episodes with episodes of `full_length` steps at the mean nonterminal reward."""
    step_count = sum(evaluation.lengths) - sum(each.steps for each in terminal_steps.values())
    early = [episode for episode in terminal_steps if evaluation.lengths[episode] < full_length]
    if not (early and step_count and evaluation.discount):
        return evaluation
    step_reward = (sum(evaluation.returns) - sum(each.reward for each in terminal_steps.values())) / step_count
    if step_reward >= 0 or np.mean([evaluation.returns[episode] for episode in early]) <= step_reward * full_length:
        return evaluation
    continuation_value = step_reward * action_repeat / (1 - evaluation.discount)
    return replace(evaluation, full_length_return=step_reward * full_length, continuation_value=continuation_value)


def play(
    agent: Agent, stream: AnyStream, sample: bool, position: tuple[State, np.ndarray] | None = None
) -> Iterator[TimeStep]:
    """Episode after episode in one env. To go on with one that has begun, give its state and next action."""
    state, action = position or (agent.world.rssm.initial(1), np.zeros(0))
    while True:
        yield (time_step := stream.advance(action))
        state, actions, _ = agent.act(state, to_rows([time_step], agent.device), sample)
        action = actions[0].cpu().numpy()


def play_out(agent: Agent, stream: AnyStream, time_steps: Iterator[TimeStep], poll: Callable[[], None]) -> None:
    """To the end of the episode, or for `eval.max_steps`."""
    steps = 0
    while not stream.ended and steps < agent.config.eval.max_steps and (time_step := next(time_steps, None)):
        poll()
        steps += time_step.steps


def first_episode(agent: Agent, stream: AnyStream, seed: int) -> Iterator[TimeStep]:
    """Play that starts as an evaluation does."""
    stream.restart(derive_seed(seed, EVALUATION_SEEDS, 0))
    return play(agent, stream, sample=False)


def film(stream: AnyStream, time_steps: Iterator[TimeStep], decisions: int, stride: int = 1) -> Iterator[np.ndarray]:
    """Every `stride`-th frame of the start of an episode."""
    stream.require_frames()
    for index, time_step in enumerate(islice(time_steps, decisions)):
        if index % stride == 0:
            yield stream.frame()
        if time_step.last:
            return
