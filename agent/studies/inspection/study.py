"""`inspect`: how far a trained agent's imagination can be trusted, measured on fresh episodes."""

import sys
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import matplotlib
import torch
from matplotlib.ticker import LogFormatter

from steadydream.behavior.agent import Agent
from steadydream.envs.generators import EVALUATION_SEEDS, derive_seed
from steadydream.envs.sources import EnvSource
from steadydream.envs.stream import TimeStep
from steadydream.errors import RunError, UsageError
from steadydream.evaluation.diagnostics import TRUSTED_ERROR, diagnose
from steadydream.evaluation.episodes import play
from steadydream.modes import forked_random, threads
from steadydream.monitoring import media
from steadydream.preflight.plan import plan_playing
from steadydream.records import to_rows
from steadydream.storage import checkpoint
from steadydream.storage.checkpoint import Checkpoint
from steadydream.storage.replay import Replay
from steadydream.studies.inspection import sensitivity
from steadydream.studies.inspection.findings import Inspection
from steadydream.studies.inspection.sensitivity import Sensitivity
from steadydream.studies.shared.pages import STYLE, write_page
from steadydream.transition.cores import CoreSource

PAGE_NAME = "inspect.html"
DECISIONS, IMAGE_DECISIONS = 2_000, 500
LEAST_DECISIONS = 50


def inspect(
    path: str | Path, *, env: EnvSource | None = None, core: CoreSource | None = None, steps: int | None = None
) -> Inspection:
    """Measure a run's model on episodes that it never saw, and write inspect.html beside its checkpoint.

    The env makes no more than `steps` steps.
    """
    saved, place = checkpoint.load(path), Path(path).expanduser()
    decisions, push_decisions = _share_out(saved, steps)
    with (
        plan_playing(saved.config, saved.spaces, env, core, {}) as plan,
        threads(saved.config.threads),
        forked_random(torch.device("cpu")),
    ):
        config, agent = plan.config, saved.make_agent(plan.core)
        torch.manual_seed(config.seed)
        [stream] = plan.copies.open(1, config.action_repeat, processes=False)
        stream.restart(derive_seed(config.seed, EVALUATION_SEEDS))
        time_steps = list(islice(play(agent, stream, sample=True), decisions))
        replay, open_real = _filter(agent, time_steps)
        diagnosis = diagnose(agent, replay)
        push, push_steps = sensitivity.measure(agent, stream, config.seed, push_decisions)
    assert diagnosis
    inspection = Inspection(
        page=None,
        env=config.env,
        core=config.core,
        horizon=config.horizon,
        trusted_horizon=len(list(takewhile(lambda error: error < TRUSTED_ERROR, diagnosis.error))),
        open_loop_error=diagnosis.error,
        gate_open_real=open_real if diagnosis.gate_open else None,
        gate_open=diagnosis.gate_open,
        certificate=diagnosis.certificate or None,
        decisions=decisions,
        bounds=_bounds(agent),
        sensitivity=push,
        steps=sum(each.steps for each in time_steps) + push_steps,
    )
    with matplotlib.rc_context(STYLE):
        images = dict(media.diagnosis_images(agent, diagnosis)) | ({"push": _draw_push(push)} if push else {})
    context = {"inspection": inspection, "steps": saved.steps, "decisions": len(replay), "limit": TRUSTED_ERROR}
    page = (place if place.is_dir() else place.parent) / PAGE_NAME
    try:
        write_page(page, "inspection.html", images, context)
    except RunError:
        return inspection
    return replace(inspection, page=page)


def _share_out(saved: Checkpoint, steps: int | None) -> tuple[int, int]:
    """The decisions for fresh experience, and the most for following pushes."""
    usual = IMAGE_DECISIONS if saved.spaces.observation.channels else DECISIONS
    if steps is None:
        return usual, sys.maxsize
    least = LEAST_DECISIONS * saved.config.action_repeat
    if not isinstance(steps, int) or steps < least:
        raise UsageError(
            f"steps is {steps!r}, but it should be a whole number, {least} or more ({LEAST_DECISIONS} decisions)"
        )
    total = steps // saved.config.action_repeat
    experience = min(usual, total // 2)
    return experience, total - experience


def _bounds(agent: Agent) -> dict[str, Any]:
    codec, reach = agent.spaces.observation, agent.world.encoder.reach().T.tolist()
    ranges = {name: reach[entry] for entry, name in enumerate(codec.names()) if entry not in codec.discrete_entries}
    return agent.world.rssm.bounds() | {"observation": ranges}


@torch.no_grad()
def _filter(agent: Agent, time_steps: list[TimeStep]) -> tuple[Replay, float]:
    """A replay of them, and the share of their steps on which the gate opens."""
    episodes, count = to_rows(time_steps, agent.device), len(time_steps)
    rows = episodes.at((slice(None), None))  # of one env
    replay = Replay(count, 1, agent.spaces, agent.world.rssm.memory_size, agent.device)
    observed = agent.world.observe(agent.world.rssm.initial(1), rows)
    replay.restore(rows, 0)
    replay.refresh(replay.slots(0, count), observed.state.memory())
    return replay, float((observed.alpha[~rows.first] < 1).float().mean())


def _draw_push(push: Sensitivity) -> bytes:
    figure = media.new_figure(7, 3)
    axes, depths = figure.subplots(), range(1, len(push.real_gap) + 1)
    axes.set_yscale("log", nonpositive="mask")  # a gap is 0 during a dead time
    axes.plot(depths, push.real_gap, ".-", color="black", label="real")
    axes.plot(depths, push.dreamt_gap, ".--", color="tab:orange", label="dreamt")
    axes.set(xlabel="Decisions since the push", ylabel="Gap to the unpushed twin")
    axes.yaxis.set_major_formatter("{x:g}")  # the usual labels are maths, which is switched off
    axes.yaxis.set_minor_formatter(LogFormatter())
    axes.legend()
    return media.png(figure)
