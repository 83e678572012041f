"""The nominal branch in its metric: a core that always contracts."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from steadydream.config import Config, TransitionConfig
from steadydream.records import Scalars
from steadydream.transition.base import Step, Stepper, Terms, Transition, TransitionBatch
from steadydream.transition.certificate import lipschitz_ratios
from steadydream.transition.nominal import DiagonalBranch, Map, SpectralBranch

METRIC_FLOOR = 0.01  # least eigenvalue of a learned P, so that no direction can drop out of the guarantee


class ContractiveTransition(Transition):
    """`|g(z, u) - g(y, u)|_P <= rho |z - y|_P` for all states, inputs and weights.

    `settings` are the fields of `TransitionConfig`. `layer_norm` is for the diagonal form; the other's bounds need it.
    """

    def __init__(self, state_size: int, input_size: int, *, layer_norm: bool = True, **settings: Any) -> None:
        super().__init__(state_size, input_size)
        self.config = config = TransitionConfig(**settings)
        self.branch: DiagonalBranch | SpectralBranch
        if config.form == "diagonal":
            self.branch = DiagonalBranch(state_size, input_size, config.units, config.rho, layer_norm)
        else:
            self.branch = SpectralBranch(state_size, input_size, config.units, config.rho)
        self.metric_factor = nn.Parameter(torch.eye(state_size)) if config.metric == "learned" else None
        self.loss_scales["penalty"] = config.penalty

    @classmethod
    def from_config(cls, config: Config, latent_size: int, action_size: int) -> Self:
        settings = config.transition.model_dump()
        return cls(config.model.state, latent_size + action_size, layer_norm=config.model.layer_norm, **settings)

    def precompute(self, inputs: Tensor) -> Terms:
        return self.branch.precompute(inputs)

    def step(self, state: Tensor, *terms: Tensor) -> Tensor:
        return self.bind_nominal()(state, terms)

    def bind(self, skip_rows: bool = False, filtering: bool = False) -> Stepper:
        nominal = self.bind_nominal()
        return lambda state, inputs, terms: Step.ungated(nominal(state, terms))

    def nominal(self, state: Tensor, inputs: Tensor) -> Tensor:
        """The next state by the contractive branch alone."""
        return self.bind_nominal()(state, self.precompute(inputs))

    def metric(self) -> Tensor:
        """The positive definite matrix P."""
        like = next(self.parameters())
        identity = torch.eye(self.state_size, dtype=like.dtype, device=like.device)
        if self.metric_factor is None:
            return identity
        return self.metric_factor.T @ self.metric_factor + METRIC_FLOOR * identity

    @torch.no_grad()
    def lipschitz_bound(self) -> float:
        """The certified Lipschitz constant of the nominal branch in P. At most rho."""
        if self.config.form == "diagonal":
            return self.config.rho
        return min(self.config.rho, float(self.branch.raw_bound()))  # a higher one is rescaled to rho

    @torch.no_grad()
    def growth_bound(self) -> tuple[float, float]:
        """`(c0, c1)` with `|next state|_P <= c0 + c1 |state|_P`."""
        return self.branch.offset(), self.lipschitz_bound()

    def own_losses(self, batch: TransitionBatch) -> Scalars:
        """The penalty keeps the rescaling of the spectral form mild. The bound holds without it."""
        return {"penalty": (self.branch.raw_bound() - self.config.rho).relu().square()}

    def certificate(self, state: Tensor, inputs: Tensor) -> dict[str, float]:
        measured = float(lipschitz_ratios(self.nominal, state, inputs, self.metric()).max())
        c0, c1 = self.growth_bound()
        contraction = {
            "lipschitz_bound": self.lipschitz_bound(),
            "lipschitz_measured": measured,
            "rho": self.config.rho,
        }
        return contraction | {"c0": c0, "c1": c1, "h_bound": c0 / (1 - c1)}

    def bind_nominal(self) -> Map:
        branch = self.branch.bind()
        if self.metric_factor is None:
            return branch
        # With P = root @ root.T, |z|_P is the Euclidean length of z @ root, so the branch works there.
        root = torch.linalg.cholesky_ex(self.metric()).L
        identity = torch.eye(len(root), dtype=root.dtype, device=root.device)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False)

        def step(state: Tensor, terms: Terms) -> Tensor:
            result = branch((state @ root).to(state.dtype), terms)
            return (result @ inverse).to(state.dtype)

        return step
