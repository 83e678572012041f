"""How far the model's imagination can be trusted, measured on replayed sequences."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadydream.behavior.agent import Agent
from steadydream.modes import default_modes
from steadydream.storage.replay import Replay

CONTEXT, DEPTH = 5, 50
LEAST_VARIANCE = 0.01  # of standardised observations; a policy may hold them all but still
LEAST_SHARE = 1 / 16  # of the sequences; the error of fewer is mostly chance
LOGGED_DEPTHS = (1, 5, 15, 50)
TRUSTED_ERROR = 0.1  # of the observation's variance


class Diagnosis(NamedTuple):
    """Curves start at depth 1. The error's curve ends where too few of the sampled episodes go on."""

    error: list[float]
    gate_open: list[float]
    certificate: dict[str, float]
    real: dict[str, Tensor]  # one sequence's scaled observations, by part
    imagined: dict[str, Tensor]  # the same, predicted from its actions alone

    def scalars(self) -> dict[str, float]:
        """Figures to log."""
        errors = {f"open_loop/error_{at:02d}": self.error[at - 1] for at in LOGGED_DEPTHS if at <= len(self.error)}
        return errors | {f"gate/{name}": value for name, value in self.certificate.items() if "lipschitz" in name}


@default_modes()
@torch.no_grad()
def diagnose(agent: Agent, replay: Replay) -> Diagnosis | None:
    depth = min(DEPTH, len(replay) - CONTEXT)
    if depth < 1:
        return None
    world = agent.world
    batch = replay.sample(8 if agent.spaces.observation.channels else 128, CONTEXT + depth - 1)
    context, future = batch.rows.at(slice(CONTEXT)), batch.rows.at(slice(CONTEXT, None))
    observed = world.observe_from(batch.memory, context, world.encoder.scale(context))
    start = observed.state.at(-1)

    imagined = world.decode(world.rssm.predict(start, future.action))
    scaled = world.encoder.scale(future)
    real = {part: getattr(scaled, part) for part in imagined}
    errors = torch.stack([_relative_error(agent, part, imagined[part], real[part]) for part in imagined]).mean(0)
    same_episode = future.first.cumsum(0) == 0
    length = int((same_episode.float().mean(1) >= LEAST_SHARE).sum())
    error = ((errors * same_episode).sum(1) / same_episode.sum(1))[:length].tolist()

    certificate = agent.core.certificate(observed.previous_h[-1], observed.inputs[-1])
    if certificate:
        certificate["s_bound"] = world.rssm.bounds()["s"]
    gate_open = []
    if agent.core.has_ensemble:
        gate_open = (agent.imagine(start, DEPTH).alpha < 1).float().mean(1).tolist()
    longest = int(same_episode.sum(0).argmax())
    return Diagnosis(
        error,
        gate_open,
        certificate,
        real={part: values[:length, longest] for part, values in real.items()},
        imagined={part: values[:length, longest] for part, values in imagined.items()},
    )


def _relative_error(agent: Agent, part: str, imagined: Tensor, real: Tensor) -> Tensor:
    """[T, B]. Always guessing the average of these observations would score 1."""
    if part == "vector":
        imagined, real = map(agent.world.encoder.standardizer.standardise_rest, (imagined, real))
    variance = real.var((0, 1), correction=0).mean().clamp_min(LEAST_VARIANCE)
    return (imagined - real).square().flatten(2).mean(-1) / variance
