"""The gate: an ensemble's uncertainty, its threshold, and the alpha that follows from them."""

import torch
from torch import Tensor, nn

from steadydream.config import TransitionConfig
from steadydream.maths import masked_percentile
from steadydream.transition.ensemble import Ensemble

MISFIT_PERCENTILE = 65  # at the median, a plant that contracts opens the gate on a sixth of its steps


class Gate(nn.Module):
    """Each method takes `joined`: a state and its inputs, side by side.

    By default the uncertainty is the heads' disagreement, and the threshold is a percentile of it.
    With `misfit`, the heads are to guess what the nominal branch misses. The uncertainty is then their mean square,
    which is their disagreement plus the squared miss that they agree on. The threshold is their own typical
    error: a miss smaller than that is not worth correcting.
    """

    threshold: Tensor

    def __init__(self, inputs: int, outputs: int, config: TransitionConfig, misfit: bool = False) -> None:
        super().__init__()
        self.config, self.misfit, self.input_size = config, misfit, inputs
        self.ensemble = Ensemble(inputs, max(1, config.units // 2), outputs, config.heads)
        self.register_buffer("threshold", torch.tensor(torch.inf))

    def uncertainty(self, joined: Tensor) -> Tensor:
        return self.ensemble.spread(joined, joined.new_zeros(1) if self.misfit else None)

    def alpha(self, uncertainty: Tensor) -> Tensor:
        """Exactly 1 up to the threshold; then its logarithm falls by beta for each further threshold."""
        excess = (uncertainty.detach() / self.threshold - 1).clamp_min(0)
        return (excess * -self.config.beta).exp()

    def error(self, joined: Tensor, target: Tensor) -> Tensor:
        """The heads' loss on each row. It trains the heads and nothing else."""
        return self.ensemble.spread(joined.detach(), target.detach())

    @torch.no_grad()
    def calibrate(self, joined: Tensor, target: Tensor | None = None, mask: Tensor | None = None) -> None:
        """Set the threshold from held-out rows, those where `mask` is true. Only a misfit gate takes a target."""
        values = self.ensemble.spread(joined, target)
        mask = values.isfinite() if mask is None else values.isfinite() & mask
        threshold = masked_percentile(values, mask, MISFIT_PERCENTILE if self.misfit else self.config.percentile)
        self.threshold.copy_(threshold.clamp_min(torch.finfo(threshold.dtype).tiny))
