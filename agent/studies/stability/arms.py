"""The study's models. All but the first and the last share two branches, so the gated ones differ in the gate alone."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from steadydream.layers import MLP
from steadydream.maths import squared_distance, weighted
from steadydream.records import Scalars
from steadydream.training.optimizer import FlatAdam
from steadydream.transition.base import Step, TransitionBatch, join
from steadydream.transition.controls import ShuffledTransition
from steadydream.transition.gated import GatedTransition

RHO, UNITS, BATCH, LR = 0.99, 64, 256, 3e-2
AGENT_LR, FILTER_EVERY = 3e-3, 50  # the agent's own learning rate; updates between refreshes of h
SETTINGS: dict[str, Any] = {"form": "spectral", "metric": "learned", "rho": RHO, "units": UNITS, "penalty": 1e-4}
ARMS = ("unconstrained", "contractive", "disagreement", "misfit", "shuffled", "excursion", "agent")

Model = Callable[[Tensor, Tensor], Step]


class Transitions(NamedTuple):
    state: Tensor
    action: Tensor
    target: Tensor
    place: Tensor  # where it lies in the rollouts [T, N] that it is from, flattened

    def pick(self, rows: Tensor | slice) -> "Transitions":
        return Transitions(*(each[rows] for each in self))


class AgentForm(nn.Module):
    """The core as the agent uses it: it moves a hidden h, from which a small network reads the state's change.

    Its own state is the plant's, followed by h. Without h, it starts an episode.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.core = GatedTransition(UNITS, size + 1, opens_on="disagreement", target_size=size, units=UNITS)
        self.readout = MLP(UNITS, UNITS, 1, size, scale=0.1)

    def forward(self, state: Tensor, action: Tensor) -> Step:
        state, h = F.pad(state, (0, self.size + UNITS - state.shape[-1])).split([self.size, UNITS], -1)
        step = self.core(h, join(state, action))
        return step._replace(state=torch.cat([state + self.readout(step.state), step.state], -1))

    @torch.no_grad()
    def filter(self, inputs: Tensor) -> Tensor:
        """The h before each step of rollouts [T, N, ...], flattened. The agent's replay caches the same."""
        start = inputs.new_zeros(inputs.shape[1], UNITS)
        return torch.cat([start[None], self.core.scan(start, inputs[:-1]).state]).flatten(0, 1)

    def losses(self, h: Tensor, data: Transitions) -> Scalars:
        inputs, change = join(data.state, data.action), data.target - data.state
        result, valid = self.core(h, inputs), torch.ones(len(h), dtype=torch.bool)

        def error(next_h: Tensor) -> Tensor:
            return squared_distance(self.readout(next_h), change)

        batch = TransitionBatch(h, inputs, result, error, anchor=1.0, valid=valid, held_out=~valid, target=change)
        return weighted({"nominal": error(result.state).mean()} | self.core.own_losses(batch), self.core.loss_scales)


class Arms(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.free = MLP(size + 1, UNITS, 2, size, scale=0.1)
        self.misfit = GatedTransition(size, 1, **SETTINGS)
        self.disagreement = GatedTransition(size, 1, opens_on="disagreement", **SETTINGS)
        self.shuffled = ShuffledTransition(size, 1, **SETTINGS)
        for other in (self.disagreement, self.shuffled):
            for name in ("branch", "metric_factor", "residual"):
                setattr(other, name, getattr(self.misfit, name))
        self.shuffled.gate = self.misfit.gate
        with torch.random.fork_rng(devices=[]):
            self.agent = AgentForm(size)

    def fit(self, data: Transitions, rollouts: Tensor, updates: int) -> Iterator[Scalars]:
        """Yields the losses of each update. `rollouts` holds the joined states and actions that `data` is from."""
        # At the full rate, the jitter of the spectral form's last layer is most of the nominal branch's error.
        slow = nn.ModuleList([self.misfit.branch.net.output])
        groups = {FlatAdam(slow, LR): LR / 10, FlatAdam(self.agent, LR): AGENT_LR}
        taken = {*slow.parameters(), *self.agent.parameters()}
        groups[FlatAdam(nn.ParameterList(each for each in self.parameters() if each not in taken), LR)] = LR
        for update in range(updates):
            if update % FILTER_EVERY == 0:
                h = self.agent.filter(rollouts)
            batch = data.pick(torch.randint(len(data.state), (BATCH,)))
            state, action, target, place = batch
            losses = self.misfit.losses(state, action, target)
            losses["unconstrained"] = squared_distance(self._unconstrained(state, action).state, target).mean()
            losses["disagreement_ensemble"] = self.disagreement.gate.error(join(state, action), target - state).mean()
            losses |= {f"agent_{name}": loss for name, loss in self.agent.losses(h[place], batch).items()}
            torch.stack(list(losses.values())).sum().backward()
            for optimizer, highest in groups.items():
                optimizer.lr.fill_(highest * min(update / 20, (1 - update / updates) ** 2))  # up, then down to zero
                optimizer.step()
            yield losses

    def calibrate(self, held_out: Transitions, rollouts: Tensor) -> None:
        state, action, target, place = held_out
        self.misfit.calibrate(state, action, target)
        self.disagreement.calibrate(state, action, target)
        self.agent.core.gate.calibrate(join(self.agent.filter(rollouts)[place], join(state, action)))

    def models(self) -> dict[str, Model]:
        """By arm, for the current weights."""
        shared, nominal = self.misfit, self.misfit.bind_nominal()

        def gated(core: GatedTransition) -> Model:
            advance = core.bind()
            return lambda state, action: advance(state, action, core.precompute(action))

        def contractive(state: Tensor, action: Tensor) -> Step:
            return Step.ungated(nominal(state, shared.precompute(action)))

        def excursion(state: Tensor, action: Tensor) -> Step:
            return _always_open(contractive(state, action).state + shared.correction(join(state, action)))

        return {
            "unconstrained": self._unconstrained,
            "contractive": contractive,
            "disagreement": gated(self.disagreement),
            "misfit": gated(self.misfit),
            "shuffled": gated(self.shuffled),
            "excursion": excursion,
            "agent": self.agent,
        }

    def costs(self) -> dict[str, tuple[int, int]]:
        """Each arm's weights, and the FLOPs of its matrix products for one step of one state."""
        core, count = self.misfit, nn.utils.parameters_to_vector
        whole, gate, residual = (len(count(each.parameters())) for each in (core, core.gate, core.residual))
        weights = dict.fromkeys(ARMS, whole) | {
            "unconstrained": len(count(self.free.parameters())),
            "contractive": whole - gate - residual,
            "excursion": whole - gate,
            "agent": len(count(self.agent.parameters())),
        }
        costs = {}
        for name, model in self.models().items():
            with FlopCounterMode(display=False) as counter:
                model(torch.zeros(1, core.state_size), torch.zeros(1, 1))
            costs[name] = weights[name], counter.get_total_flops()
        return costs

    def _unconstrained(self, state: Tensor, action: Tensor) -> Step:
        return _always_open(state + self.free(join(state, action)))


def _always_open(state: Tensor) -> Step:
    return Step.ungated(state)._replace(alpha=state.new_zeros(len(state)))
