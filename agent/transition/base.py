"""What every core offers: the seam between a core and the rest of the agent."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from steadydream.config import Config
from steadydream.fusion import is_fusing, needs_fixed_shapes
from steadydream.modes import without_autocast
from steadydream.records import Scalars

SKIPPING_DEVICES = ("cpu",)


class Step(NamedTuple):
    """The result of a core."""

    state: Tensor  # [..., state_size]
    alpha: Tensor  # [...], the nominal branch's share: 1 while the gate is shut
    uncertainty: Tensor  # [...], zeta

    @classmethod
    def ungated(cls, state: Tensor) -> "Step":
        alpha = state.new_ones(state.shape[:-1])
        return cls(state, alpha, torch.zeros_like(alpha))


class TransitionBatch(NamedTuple):
    """Steps that a core has made on real data, with the caller's way to judge a result."""

    state: Tensor  # [..., state_size], where each step began; detached
    inputs: Tensor  # [..., input_size], detached
    result: Step  # what the core made of them
    error: Callable[[Tensor], Tensor]  # the loss [...] that any other next state [..., state_size] would have had
    anchor: float  # the weight of a next state's squared distance from `result`, as `error` may not see all of it
    valid: Tensor  # [...], false where an episode began, which is no transition
    held_out: Tensor  # [...], kept from an ensemble, to calibrate it
    target: Tensor  # [..., any size], what an ensemble is to predict


Terms = tuple[Tensor, ...]  # all that a core computes from its inputs alone
Stepper = Callable[[Tensor, Tensor, Terms], Step]  # of the state, the inputs and their terms


def may_skip_rows(device: torch.device) -> bool:
    """Shapes that depend on values stall a GPU, and fit in neither a captured nor a compiled graph."""
    return device.type in SKIPPING_DEVICES and not needs_fixed_shapes()


def is_off(flag: Tensor) -> bool:
    """Whether a flag that rarely changes is known to be false, so that its work can be left out, from a tape too."""
    return flag.device.type in SKIPPING_DEVICES and not is_fusing() and not flag


class Transition(nn.Module):
    """A recurrent core. A subclass needs a constructor of `(state_size, input_size)`, and `step`."""

    has_ensemble = False
    """Whether the uncertainty of its steps is measured. If not, it is always 0."""
    loss_scales: dict[str, float] = {}  # noqa: RUF012 (each instance gets a copy)
    """The weight of each of its own losses, if that is not 1."""

    def __init__(self, state_size: int, input_size: int) -> None:
        super().__init__()
        self.state_size, self.input_size = state_size, input_size
        self.loss_scales = dict(self.loss_scales)

    @classmethod
    def from_config(cls, config: Config, latent_size: int, action_size: int) -> Self:
        """The core of an agent with these settings. Its inputs are the stochastic state, then the action."""
        return cls(config.model.state, latent_size + action_size)

    # Stepping

    def step(self, state: Tensor, *terms: Tensor) -> Tensor:
        """The next state [N, state_size]. Unless `precompute` is overridden, the one term is the inputs."""
        raise NotImplementedError("a core must define step(self, state, inputs)")

    def precompute(self, inputs: Tensor) -> Terms:
        """The part of a step that does not read the state. `scan` does it for a whole sequence at once."""
        return (inputs,)

    def bind(self, skip_rows: bool = False, filtering: bool = False) -> Stepper:
        """`step` for the current weights. Bind once for a whole sequence, and again after training.

        With `skip_rows`, states are [N, state_size], and work may be skipped for the rows that it cannot change.
        With `filtering`, the uncertainty needs no gradient.
        """
        return lambda state, inputs, terms: Step.ungated(self.step(state, *terms).to(state.dtype))

    def forward(self, state: Tensor, inputs: Tensor) -> Step:
        self._check_sizes(state, inputs)
        return self.bind()(state, inputs, self.precompute(inputs))

    def scan(self, state: Tensor, inputs: Tensor, reset: Tensor | None = None) -> Step:
        """The steps [T, B, ...] along known inputs. The state is cleared before step t where `reset[t]`."""
        self._check_sizes(state, inputs)
        if inputs.shape[1:-1] != state.shape[:-1] or not len(inputs):
            raise ValueError(
                f"inputs {list(inputs.shape)} must hold one or more steps of {list(state.shape)}, time first"
            )
        terms = [term.to(inputs.dtype).unbind() for term in self.precompute(inputs)]
        carried = None if reset is None else (~reset).unsqueeze(-1).to(state.dtype)
        steps = []
        with without_autocast(state.device.type):  # products of a few rows are fastest in float32
            advance = self.bind(skip_rows=state.dim() == 2 and may_skip_rows(state.device), filtering=True)
            for time, current in enumerate(inputs.unbind()):
                if carried is not None:
                    state = state * carried[time]
                steps.append(advance(state, current, tuple(term[time] for term in terms)))
                state = steps[-1].state
        return Step(*map(torch.stack, zip(*steps, strict=True)))

    # Training

    def own_losses(self, batch: TransitionBatch) -> Scalars:
        """Unweighted, by name. The error of `batch.result` itself is the caller's loss, not the core's."""
        return {"penalty": batch.state.new_zeros(())}

    def own_metrics(self, batch: TransitionBatch) -> Scalars:
        """Figures to log, by name."""
        return {}

    def rollout_metrics(self, alpha: Tensor, alive: Tensor) -> Scalars:
        """The same for imagined steps [H, N], of which only those that are `alive` precede a termination."""
        return {}

    def main_weights(self) -> list[nn.Parameter]:
        """Those that its accuracy rests on, and so are worth the cost of a preconditioner."""
        return list(self.parameters())

    def hold_out(self, state: Tensor, inputs: Tensor, held_out: Tensor) -> None:
        """Called after each update with its steps, so that those that were `held_out` can be kept."""

    def recalibrate(self) -> Scalars:
        """Called every few updates, and whenever the weights were replaced. Returns figures to log."""
        return {}

    # What it can say of itself

    def in_thresholds(self, uncertainty: Tensor) -> Tensor:
        """The uncertainty in units of that at which a step counts as unfamiliar."""
        return uncertainty

    def distrust(self, uncertainty: Tensor) -> Tensor:
        """What a cautious actor pays for imagined steps [H, N]: the heads' spread, as in MOPO (Yu et al., 2020).

        It is 1 where the gate starts to open.
        """
        return (self.in_thresholds(uncertainty) + 1e-6).sqrt()

    def certificate(self, state: Tensor, inputs: Tensor) -> dict[str, float]:
        """What it guarantees, and what these steps [N, ...] measure against that."""
        return {}

    def _check_sizes(self, state: Tensor, inputs: Tensor) -> None:
        if (state.shape[-1], inputs.shape[-1]) != (self.state_size, self.input_size):
            raise ValueError(
                f"expected state [..., {self.state_size}] and inputs [..., {self.input_size}], "
                f"got {list(state.shape)} and {list(inputs.shape)}"
            )


def as_tags(metrics: Scalars) -> Scalars:
    """A core's figures are logged under core/, unless they name their group."""
    return {name if "/" in name else f"core/{name}": value for name, value in metrics.items()}


def join(state: Tensor, inputs: Tensor) -> Tensor:
    """The two side by side, as a gate and the excursion branch read them."""
    return torch.cat([state, inputs], -1)
