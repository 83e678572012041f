"""The gated contractive transition."""

import math
from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from steadydream.config import Config
from steadydream.layers import MLP, for_products
from steadydream.maths import fast_tanh, masked_mean, squared_distance, weighted
from steadydream.modes import without_autocast
from steadydream.records import Scalars
from steadydream.transition.base import Step, Stepper, Terms, TransitionBatch, join
from steadydream.transition.calibration import HeldOutPool
from steadydream.transition.contractive import ContractiveTransition
from steadydream.transition.gate import Gate
from steadydream.transition.with_ensemble import WithEnsemble


class GatedTransition(WithEnsemble, ContractiveTransition):
    """`alpha * nominal + (1 - alpha) * excursion`, where alpha falls below 1 when an ensemble is uncertain.

    Train it on the sum of `losses`, and call `calibrate` on transitions that the heads were not trained on.
    Until then the gate is shut. `settings` are the fields of `TransitionConfig`.

    With `opens_on="misfit"` the gate opens where a transition is unfamiliar or the nominal branch gets it wrong; with
    `"disagreement"`, only where it is unfamiliar. The heads of the second kind may instead predict something else, of
    `target_size` entries, which you then train through `own_losses` or `gate.error`.
    """

    def __init__(
        self,
        state_size: int,
        input_size: int,
        *,
        opens_on: Literal["misfit", "disagreement"] = "misfit",
        target_size: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(state_size, input_size, **settings)
        if opens_on not in ("misfit", "disagreement"):
            raise ValueError(f"opens_on is {opens_on!r}, but it should be 'misfit' or 'disagreement'")
        joined_size = state_size + input_size
        self.residual = MLP(joined_size, 2 * self.config.units, 1, state_size, scale=0.0)
        self.gate = Gate(joined_size, target_size or state_size, self.config, misfit=opens_on == "misfit")

    @classmethod
    def from_config(cls, config: Config, latent_size: int, action_size: int) -> Self:
        # Instability returns through s, so contraction in h is never the wrong model: only novelty need open the gate.
        sizes, settings = (config.model.state, latent_size + action_size), config.transition.model_dump()
        core = cls(
            *sizes, opens_on="disagreement", target_size=latent_size, layer_norm=config.model.layer_norm, **settings
        )
        core.pool = HeldOutPool(core.gate.input_size)
        return core

    def bind(self, skip_rows: bool = False, filtering: bool = False) -> Stepper:
        nominal = self.bind_nominal()
        measure = torch.no_grad()(self.gate.uncertainty) if filtering else self.gate.uncertainty

        def step(state: Tensor, inputs: Tensor, terms: Terms) -> Step:
            joined = for_products(join(state, inputs))
            uncertainty = measure(joined)
            alpha, result = self.alpha(uncertainty), nominal(state, terms)
            # The excursion is the nominal plus a correction, so the blend needs the nominal only once.
            if not skip_rows:
                return Step(result + self._blended_correction(joined, alpha), alpha, uncertainty)
            open_rows = (alpha < 1).nonzero()
            if len(open_rows):
                rows = open_rows[:, 0]
                with without_autocast("cpu"):  # bfloat16 would build and keep a kernel for every number of rows
                    correction = self._blended_correction(joined.index_select(0, rows).to(state.dtype), alpha[rows])
                result = result.index_add(0, rows, correction)
            return Step(result, alpha, uncertainty)

        return step

    def alpha(self, uncertainty: Tensor) -> Tensor:
        """The nominal branch's share of each step."""
        return self.gate.alpha(uncertainty)

    def excursion(self, state: Tensor, inputs: Tensor) -> Tensor:
        """The next state by the flexible branch alone."""
        return self.nominal(state, inputs) + self.correction(join(state, inputs))

    def correction(self, joined: Tensor) -> Tensor:
        """What the excursion branch adds to the nominal one, for a state and its inputs side by side."""
        return self.config.reach * fast_tanh(self.residual(joined))

    def own_losses(self, batch: TransitionBatch) -> Scalars:
        """The excursion branch's one-step error, beside the heads' and the penalty."""
        correction = self.correction(join(batch.state, batch.inputs))
        blended_in = (1 - batch.result.alpha).unsqueeze(-1) * correction.detach()
        gap = correction - blended_in  # from the result to the excursion
        loss = masked_mean(batch.error(batch.result.state.detach() + gap), batch.valid)
        if batch.anchor:  # or it drifts where the error does not look, and that holds the gate open
            loss = loss + batch.anchor * gap.square().sum(-1).mean()
        return {"excursion": loss} | super().own_losses(batch)

    def main_weights(self) -> list[nn.Parameter]:
        return list(self.branch.parameters())

    def losses(
        self,
        state: Tensor,
        inputs: Tensor,
        target: Tensor,
        held_out: Tensor | None = None,
        error: Callable[[Tensor, Tensor], Tensor] = squared_distance,
    ) -> Scalars:
        """For a one-step model: the errors of both branches and of the heads, and the penalty, to be summed.

        `target` is the next state, and `error(prediction, target)` the branches' loss on each row. The heads do not
        train where `held_out` is true.
        """
        self._check_target(state, target)
        valid = state.new_ones(state.shape[:-1], dtype=torch.bool)
        held_out = ~valid if held_out is None else held_out
        if (held_out.dtype, held_out.shape) != (valid.dtype, valid.shape):
            raise ValueError(
                f"expected held_out as booleans {list(valid.shape)}, got {held_out.dtype} {list(held_out.shape)}"
            )
        nominal = self.nominal(state, inputs)
        nominal_error = error(nominal, target)
        if nominal_error.shape != valid.shape:
            raise ValueError(
                f"error must give one loss for each row, {list(valid.shape)}, not {list(nominal_error.shape)}"
            )
        batch = TransitionBatch(
            state=state.detach(),
            inputs=inputs.detach(),
            result=Step.ungated(nominal),
            error=lambda guess: error(guess, target.detach()),
            anchor=0.0,
            valid=valid,
            held_out=held_out,
            target=target - (nominal if self.gate.misfit else state),
        )
        return weighted({"nominal": nominal_error.mean()} | self.own_losses(batch), self.loss_scales)

    @torch.no_grad()
    def growth_bound(self) -> tuple[float, float]:
        """It holds for both branches, and so for any blend."""
        c0, c1 = super().growth_bound()
        stretch = math.sqrt(torch.linalg.eigvalsh(self.metric())[-1])
        return c0 + stretch * self.config.reach * math.sqrt(self.state_size), c1

    @torch.no_grad()
    def calibrate(self, state: Tensor, inputs: Tensor, target: Tensor) -> None:
        """Set the gate's threshold from these held-out transitions."""
        self._check_target(state, target)
        if not state.numel():
            raise ValueError("calibrate needs at least one transition")
        miss = target - self.nominal(state, inputs) if self.gate.misfit else None
        self.gate.calibrate(join(state, inputs), miss)

    def _blended_correction(self, joined: Tensor, alpha: Tensor) -> Tensor:
        return (1 - alpha).unsqueeze(-1) * self.correction(joined)

    @staticmethod
    def _check_target(state: Tensor, target: Tensor) -> None:
        if target.shape != state.shape:
            raise ValueError(f"expected target {list(state.shape)}, got {list(target.shape)}")
