"""What an ensemble adds to a core: an uncertainty, with its loss, its calibration and its figures."""

from typing import Self

import torch
from torch import Tensor, nn

from steadydream.config import Config
from steadydream.maths import masked_mean
from steadydream.records import Scalars
from steadydream.transition.base import Step, Stepper, Transition, TransitionBatch, join
from steadydream.transition.calibration import HeldOutPool
from steadydream.transition.gate import Gate


class WithEnsemble(Transition):
    """`class Mine(WithEnsemble, Core)` steps as `Core` does, and reports a gate's alpha without obeying it."""

    has_ensemble = True
    gate: Gate
    pool: HeldOutPool  # only in an agent, which calibrates as it goes

    @classmethod
    def from_config(cls, config: Config, latent_size: int, action_size: int) -> Self:
        gate = Gate(config.model.state + latent_size + action_size, latent_size, config.transition)
        core = super().from_config(config, latent_size, action_size)
        if hasattr(core, "gate") or hasattr(core, "pool"):
            raise ValueError("WithEnsemble needs the attributes gate and pool, so give yours other names")
        core.gate, core.pool = gate, HeldOutPool(gate.input_size)
        return core

    def bind(self, skip_rows: bool = False, filtering: bool = False) -> Stepper:
        advance = super().bind(skip_rows, filtering)
        return lambda state, inputs, terms: self._watch(state, inputs, advance(state, inputs, terms).state)

    def scan(self, state: Tensor, inputs: Tensor, reset: Tensor | None = None) -> Step:
        inner = super().scan
        steps = inner(state, inputs, reset)
        if getattr(inner, "__func__", None) is Transition.scan:  # it went through `bind`
            return steps
        previous = torch.cat([state[None], steps.state[:-1]])
        return self._watch(previous if reset is None else previous * ~reset.unsqueeze(-1), inputs, steps.state)

    def own_losses(self, batch: TransitionBatch) -> Scalars:
        error = self.gate.error(join(batch.state, batch.inputs), batch.target)
        return super().own_losses(batch) | {"ensemble": masked_mean(error, batch.valid & ~batch.held_out)}

    def own_metrics(self, batch: TransitionBatch) -> Scalars:
        zeta = {"gate/zeta": masked_mean(batch.result.uncertainty, batch.valid)}
        return super().own_metrics(batch) | zeta | _opening("real", batch.result.alpha, batch.valid)

    def rollout_metrics(self, alpha: Tensor, alive: Tensor) -> Scalars:
        return _opening("imagined", alpha, alive)

    def main_weights(self) -> list[nn.Parameter]:
        heads = set(self.gate.parameters())
        return [each for each in super().main_weights() if each not in heads]

    def hold_out(self, state: Tensor, inputs: Tensor, held_out: Tensor) -> None:
        super().hold_out(state, inputs, held_out)
        self.pool.add(join(state, inputs), held_out)

    def recalibrate(self) -> Scalars:
        self.pool.calibrate(self.gate)
        return super().recalibrate() | {"gate/threshold": self.gate.threshold}

    def in_thresholds(self, uncertainty: Tensor) -> Tensor:
        return uncertainty / self.gate.threshold

    def _watch(self, state: Tensor, inputs: Tensor, result: Tensor) -> Step:
        uncertainty = self.gate.uncertainty(join(state, inputs))
        return Step(result, self.gate.alpha(uncertainty), uncertainty)


def _opening(kind: str, alpha: Tensor, mask: Tensor) -> Scalars:
    return {f"gate/alpha_{kind}": masked_mean(alpha, mask), f"gate/open_{kind}": masked_mean((alpha < 1).float(), mask)}
