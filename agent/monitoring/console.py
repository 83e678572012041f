"""What a run says on the terminal: its opening, its progress, what looks wrong, and its closing."""

import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from steadydream import settings
from steadydream.behavior.agent import Agent
from steadydream.envs.sources import needs_python
from steadydream.files import shell
from steadydream.monitoring.summary import Run
from steadydream.preflight import memory
from steadydream.preflight.plan import Plan
from steadydream.progress import progress_bar
from steadydream.storage import checkpoint
from steadydream.transition.cores import CLASS_PREFIX

PATIENCE = 2_000  # steps of each env, or half the run if that is less, before silence is worth a remark


class Progress:
    """One bar for the steps and one for offline updates, with the phase, the remaining time and the latest returns."""

    def __init__(
        self, plan: Plan, agent: Agent, steps: int, shown: bool, estimate_seconds: Callable[[], float | None]
    ) -> None:
        self.plan, self.agent, self._start, self._estimate_seconds = plan, agent, steps, estimate_seconds
        self.latest_evaluation: tuple[float, int] | None = None  # its mean return and its step
        total, self._shown = plan.config.steps, shown
        phase = "training" if steps > plan.config.prefill else "starting"
        self._bar = _open_bar(shown and total > 0, phase, steps, total, "steps")
        self._offline_bar = progress_bar(False)
        self._returns: deque[float] = deque(maxlen=5)
        self._check_at = steps + min(PATIENCE * plan.config.envs, (total - steps) / 2) if shown else float("inf")

    def update(self, phase: str, steps: int, returns: list[float]) -> None:
        self._returns.extend(returns)
        self._offline_bar.close()
        self._bar.n = min(steps, self.plan.config.steps)
        self.set_phase(phase)
        if steps >= self._check_at:
            self._check_at = float("inf")
            for remark in self._remarks(steps):
                self._bar.write(f"  note      {remark}", sys.stderr)

    def update_offline(self, done: int, total: int) -> None:
        if self._shown and self._offline_bar.disable:
            self._offline_bar = _open_bar(True, "offline", done - 1, total, "updates")
        self._offline_bar.n = done
        self.refresh()

    def set_phase(self, phase: str) -> None:
        bar = self._get_active_bar()
        if not bar.disable:
            bar.set_description_str(phase, refresh=False)
            self.refresh()

    def refresh(self) -> None:
        """Redraws the bar if that is due."""
        bar = self._get_active_bar()
        if bar.disable:
            return
        parts, seconds = [], self._estimate_seconds()
        if seconds:
            parts.append(f"{bar.format_interval(seconds)} left")
        if self.latest_evaluation:
            parts.append("eval return {:.4g} at step {}".format(*self.latest_evaluation))
        elif self._returns:
            parts.append(f"return with exploration {fmean(self._returns):.4g}")
        bar.set_postfix_str(", ".join(parts), refresh=False)
        bar.update(0)

    def close(self) -> None:
        self._offline_bar.close()
        self._bar.close()

    def _get_active_bar(self) -> "tqdm[Any]":
        return self._bar if self._offline_bar.disable else self._offline_bar

    def _remarks(self, steps: int) -> list[str]:
        config, limit, remarks = self.plan.config, self.plan.copies.time_limit, []
        if not self._returns and not (limit and limit * config.envs <= config.steps - self._start):
            waiting = (
                ", and evaluation waits for one" if config.eval_every and not self.plan.has_evaluation_copies else ""
            )
            remarks.append(
                f"no episode has ended in {steps - self._start:,} steps, so there is no return to show{waiting}. "
                "If the env never ends one, give it a time limit."
            )
        if not self.agent.world.reward_scale.count:
            remarks.append(f"no reward has been seen in {steps:,} steps. Until one is, the agent can only explore.")
        return remarks


def _open_bar(shown: bool, phase: str, initial: int, total: int, unit: str) -> "tqdm[Any]":
    layout = "{desc}: {percentage:3.0f}%|{bar}| {n}/{total} {unit} [{elapsed}{postfix}]"
    return progress_bar(shown, desc=phase, initial=initial, total=total, unit=unit, bar_format=layout)


def opening(plan: Plan, agent: Agent, folder: Path, done: int, replay_bytes: int) -> str:
    config = plan.config
    shown = {"env", "steps", "seed", "core", "horizon", "device"}
    notable = set(settings.differences(settings.build({"env": config.env}), config))
    values = settings.flatten(config.model_dump())
    others = ", ".join(f"{name}={value}" for name, value in values.items() if name in notable - shown)
    span = f"from step {done:,} to {config.steps:,}" if done else f"for {config.steps:,} steps"
    weights = sum(each.numel() for each in agent.parameters() if each.requires_grad)
    lines = [
        f"Training on {config.env} {span}: {config.core} core, horizon {config.horizon}, seed {config.seed}",
        f"  settings  {others or 'defaults'} (all are in {settings.FILE_NAME})",
        f"  size      {weights:,} weights and up to {memory.size_text(replay_bytes)} of replay, on {agent.device}",
    ]
    if plan.origin.logged:
        lines.append(f"  logs      {plan.origin.logged * config.envs:,} observations, which are now part of the run")
    if not config.steps and config.eval_episodes:
        lines.append(
            f"  evaluates on the env at the end, for {config.eval_episodes} episodes (eval.episodes 0 does not)"
        )
    elif not config.steps and plan.has_env:
        lines.append("  sends no action to the env (eval.episodes N would evaluate on it at the end)")
    if left_out := plan.spaces.observation.left_out:
        lines.append(f"  left out  {', '.join(left_out)}: the agent reads only arrays of numbers of a fixed size")
    if config.eval_every and not plan.has_evaluation_copies:
        lines.append("  evaluates on the training env, between its episodes (--eval.envs N would open N more)")
    return "\n".join([*lines, f"  folder    {folder}", f"  watch     {shell('tensorboard', '--logdir', folder)}"])


def closing(plan: Plan, run: Run) -> str:
    config, folder = plan.config, run.logdir
    remark = "" if run.updates else ". Nothing was learned: updates start after `prefill` steps."
    lines = [f"Trained for {run.steps:,} steps and {run.updates:,} updates in {run.seconds:.0f} s{remark}"]
    onwards: dict[str, object] = {"steps": max(2 * run.steps, config.steps) or 1_000}
    needs_teacher = plan.origin.taught and run.steps < config.prefill
    if run.evaluation:
        lines.append("  score     " + str(run.evaluation).replace("\n", "\n  note      "))
    if run.evaluation and (goal := config.eval.stop_at) is not None:
        reached = run.evaluation.mean_return >= goal
        lines.append(f"  goal      {goal:g} was {'reached' if reached else 'not reached'}")
        onwards |= {"eval.stop_at": None} if reached else {}
    if (best := folder / checkpoint.BEST_NAME).exists():
        lines.append(f"  best      {call(plan, 'evaluate', best)}")
    return "\n".join(
        [
            *lines,
            f"  evaluate  {call(plan, 'evaluate', folder, {'episodes': 100})}",
            f"  continue  {call(plan, 'resume', folder, onwards, needs_teacher)}",
            f"  look      {shell('tensorboard', '--logdir', folder)}",
        ]
    )


def call(plan: Plan, action: str, path: Path, options: dict[str, object] | None = None, teacher: bool = False) -> str:
    """What to type next. No command can make the env of a Python function or object, or a script's core."""
    pairs, needed = (options or {}).items(), ", teacher=..." if teacher else ""
    if needs_python(plan.config.env):
        needed += ", env=..."
    if plan.config.core.startswith(CLASS_PREFIX):
        needed += f", core={plan.core.__name__}"
    if not needed:
        return shell("steadydream", action, path) + "".join(f" --{name} {value}" for name, value in pairs)
    keywords = (f", **{ {name: value} }" if "." in name else f", {name}={value}" for name, value in pairs)
    return f"steadydream.{action}({str(path)!r}{needed}{''.join(keywords)})"
