"""The recurrent state-space model: the core moves h, with (s, action) as its inputs; s is then drawn given h,
with a linear term in the core's inputs and the history.

The posterior reads the observation alone. So a whole sequence's s is known at once, most of the core runs outside the
loop over time, and nothing feeds h back into itself while filtering but the core.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.config import ModelConfig
from steadydream.layers import MLP
from steadydream.maths import masked_mean
from steadydream.records import Batch, Scalars, State
from steadydream.transition.base import Step, Stepper, Transition, TransitionBatch, as_tags, is_off, may_skip_rows
from steadydream.world.history import History
from steadydream.world.latents import Gaussian
from steadydream.world.linear import LinearPlant
from steadydream.world.stochastic import Prior, Stochastic

SHARP_ANCHOR = 30.0  # a sharp model's errors are in small units. With less, an open gate derails rollouts with contact.
TRACE_DECAY = 0.03  # relative weight decay on the fading sums of discrete observations
RIDGE_FROM, RIDGE_FULL = 1_200, 3_000  # rows of experience


class Observed(NamedTuple):
    """A filtered sequence, [T, B, ...]."""

    state: State
    posterior: Tensor
    previous_h: Tensor  # from which the core made `state.h`; detached
    previous_history: Tensor
    inputs: Tensor  # the core's: the previous s, then the action
    alpha: Tensor
    uncertainty: Tensor


class RSSM(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        core: Transition,
        stochastic: Stochastic,
        history: History,
        plant: LinearPlant | None = None,
    ) -> None:
        super().__init__()
        self.core, self.stochastic, self.history, self.plant = core, stochastic, history, plant
        self.memory_size, outputs = config.state + history.size, stochastic.prior_size
        self.prior_net = MLP(config.state, config.units, config.prior_layers, outputs, 0.1, config.layer_norm)
        if isinstance(stochastic.learned, Gaussian):
            stochastic.learned.start_prior(self.prior_net.output)
        regressors = history.size + core.input_size
        self.autoregression = nn.Parameter(torch.zeros(stochastic.direct, regressors)) if history.size else None

    def initial(self, batch: int) -> State:
        sizes = self.core.state_size, self.history.size, self.stochastic.size
        return State(*(self.prior_net.output.bias.new_zeros(batch, size) for size in sizes))

    def bounds(self) -> dict[str, float]:
        """On the size of each entry in imagination, for any weights, actions and depth. That of h is the core's."""
        s_bound = self.stochastic.bound()
        return {"s": s_bound, "history": self.history.bound(s_bound)}

    def make_weight_decay_mask(self) -> Tensor:
        """1 for each feature that is memory, but 0 if it alone shows an image's motion, and less for event traces."""
        mask = torch.zeros(self.memory_size + self.stochastic.size)
        if not self.stochastic.learned:
            mask[: self.memory_size].fill_(1)
        if self.history.size and (choices := self.stochastic.choices):
            mask[self.memory_size - choices.size : self.memory_size].fill_(TRACE_DECAY)  # in the fading sum
        if self.stochastic.located:
            h, history = mask[: self.core.state_size], mask[self.core.state_size : self.memory_size]
            (self.history.changes(history)[:, self.stochastic.places] if self.history.size else h).zero_()
        return mask

    def main_weights(self) -> list[nn.Parameter]:
        return [*self.core.main_weights(), *self.prior_net.parameters(), *self.parameters(recurse=False)]

    def linear_term(self, previous_history: Tensor, inputs: Tensor) -> Tensor | None:
        if self.autoregression is None:
            return None
        return F.linear(torch.cat([previous_history, inputs], -1), self.autoregression).to(inputs.dtype)

    def ridge(self, rows_seen: Tensor) -> Scalars:
        """The penalty on the linear term's weights on past changes, if it has any.

        Real changes obey exact laws, such as that a position moves by its speed, so large weights on their differences
        fit the next step best. A dream keeps no such law, and those weights amplify its errors. The penalty waits
        until data is plenty: from the start, it keeps some runs from solving CartPole. Keypoints are spared, as
        nothing else holds their speeds.
        """
        if self.autoregression is None or not (entries := self.stochastic.places.start):
            return {}
        share = ((rows_seen - RIDGE_FROM) / (RIDGE_FULL - RIDGE_FROM)).clamp(0, 1).float()
        return {"ridge": share * self.history.changes(self.autoregression)[..., :entries].square().sum()}

    def prior_output(self, h: Tensor, linear_term: Tensor | None) -> Tensor:
        output = self.prior_net(h)
        return output if linear_term is None else output.index_add(-1, self.stochastic.location_outputs, linear_term)

    def prior(self, h: Tensor, previous_s: Tensor, previous_history: Tensor, inputs: Tensor) -> Prior:
        """The distribution of s."""
        output = self.prior_output(h, self.linear_term(previous_history, inputs))
        if self.plant and not is_off(self.plant.gives_dynamics):
            output = self.plant.prior_output(previous_history, inputs, otherwise=output)
        return self.stochastic.prior(previous_s, output)

    def observe(self, state: State, posterior: Tensor, action: Tensor, first: Tensor, sample: bool = True) -> Observed:
        """Filter [T, B] time steps. `action[t]` led to `posterior[t]`; the state is cleared where `first[t]`."""
        s = self.stochastic.observe(posterior, sample)
        carried = (~first).unsqueeze(-1).to(s.dtype)
        previous_s = _shifted(state.s, s)
        inputs = torch.cat([previous_s, action], -1) * carried
        h, alpha, uncertainty = self.core.scan(state.h, inputs, first)
        history = self.history.scan(state.history, previous_s, action, s, carried)
        previous_h, previous_history = _shifted(state.h, h.detach()), _shifted(state.history, history)
        before = previous_h * carried, previous_history * carried, inputs
        return Observed(State(h, history, s), posterior, *before, alpha, uncertainty)

    def observe_one(self, state: State, posterior: Tensor, action: Tensor, first: Tensor, sample: bool) -> Observed:
        """The same for [B] time steps with no time axis, whose upkeep would add a tenth to the cost of acting."""
        s = self.stochastic.observe(posterior, sample)
        history = self.history.push(state.history, state.s, action, s)
        before = [state.h, state.history, torch.cat([state.s, action], -1)]
        skip_rows = may_skip_rows(s.device)
        if not skip_rows or first.any():
            history, *before = (each * ~first.unsqueeze(-1) for each in (history, *before))
        previous_h, previous_history, inputs = before
        advance = self.core.bind(skip_rows)
        h, alpha, uncertainty = advance(previous_h, inputs, self.core.precompute(inputs))
        return Observed(State(h, history, s), posterior, previous_h, previous_history, inputs, alpha, uncertainty)

    def imagine_one(self, advance: Stepper, state: State, action: Tensor, sample: bool = True) -> tuple[State, Step]:
        """One imagined step of [N] states. `advance` is the bound core."""
        step, prior = self.predict_prior(advance, state, action)
        return self.make_next_state(state, action, step.state, self.stochastic.imagine(prior, sample)), step

    def predict_prior(self, advance: Stepper, state: State, action: Tensor) -> tuple[Step, Prior]:
        inputs = torch.cat([state.s, action], -1)
        step = advance(state.h, inputs, self.core.precompute(inputs))
        return step, self.prior(step.state, state.s, state.history, inputs)

    def make_next_state(self, state: State, action: Tensor, h: Tensor, s: Tensor) -> State:
        return State(h, self.history.push(state.history, state.s, action, s), s)

    def get_previous_state(self, observed: Observed) -> State:
        """The state before each of `observed.state`. It is zero before the first of an episode."""
        return State(observed.previous_h, observed.previous_history, observed.inputs[..., : self.stochastic.size])

    def predict(self, state: State, actions: Tensor, sample: bool = False) -> Tensor:
        """The features [H, N, F] after each of these actions: the likeliest, or a draw."""
        advance, features = self.core.bind(), []
        for action in actions:
            state, _ = self.imagine_one(advance, state, action, sample)
            features.append(state.features())
        return torch.stack(features)

    def surprise(self, observed: Observed) -> Tensor:
        """What each observation told that the model had not predicted, in nats."""
        return self.stochastic.kl(observed.posterior, self.prior_of(observed))

    def redraw(self, observed: Observed) -> State:
        """The filtered states, but with their continuous entries as the model would have imagined them."""
        (h, _, s), continuous = observed.state, self.stochastic.continuous
        if not continuous:
            return observed.state
        with torch.no_grad():
            drawn = continuous.imagine(self.prior_of(observed)[0], sample=True)
            s = torch.cat([drawn, s[..., continuous.size :]], -1)
            previous_s, action = observed.inputs.tensor_split([self.stochastic.size], -1)
            return State(h, self.history.push(observed.previous_history, previous_s, action, s), s)

    def losses(self, observed: Observed, batch: Batch) -> tuple[Scalars, Scalars]:
        """The balanced KL and the core's own losses; then figures to log. A reset is no transition, and is left out."""
        stochastic, h, inputs = self.stochastic, observed.state.h, observed.inputs
        target, previous_s = observed.posterior.detach(), inputs[..., : stochastic.size]
        valid = ~batch.rows.first & self.get_training_mask(batch)
        if stochastic.continuous:  # one glitch would outweigh all the errors of a sharp model
            valid &= stochastic.continuous.is_in_reach(observed.state.s) & stochastic.continuous.is_in_reach(previous_s)
        linear_term = self.linear_term(observed.previous_history, inputs)
        prior = stochastic.prior(previous_s, self.prior_output(h, linear_term))
        losses = {"dynamics": masked_mean(batch.weight * stochastic.loss(target, prior), valid)}
        if learned := stochastic.learned:
            representation = learned.loss(observed.posterior[..., stochastic.direct :], prior[-1].detach())
            losses["representation"] = masked_mean(representation, valid)

        def error(other_h: Tensor) -> Tensor:
            other = stochastic.prior(previous_s.detach(), self.prior_output(other_h, linear_term))
            return batch.weight * stochastic.loss(target, other)

        steps = TransitionBatch(
            state=observed.previous_h,
            inputs=inputs.detach(),
            result=Step(h, observed.alpha, observed.uncertainty),
            error=error,
            anchor=SHARP_ANCHOR if stochastic.continuous else 1.0,
            valid=valid,
            held_out=batch.held_out,
            target=stochastic.mean(target) - previous_s.detach(),
        )
        losses |= self.core.own_losses(steps)
        with torch.no_grad():
            metrics = {"model/kl": masked_mean(stochastic.kl(target, prior), valid)}
        return losses, metrics | as_tags(self.core.own_metrics(steps))

    def get_training_mask(self, batch: Batch) -> Tensor:
        """[T, B]: false at the rows that are reserved for scoring the networks against the linear plant."""
        if not self.plant:
            return torch.ones_like(batch.held_out)
        return ~(batch.held_out & self.plant.is_candidate) | batch.rows.terminal

    def prior_of(self, observed: Observed) -> Prior:
        previous_s = observed.inputs[..., : self.stochastic.size]
        return self.prior(observed.state.h, previous_s, observed.previous_history, observed.inputs)


def _shifted(start: Tensor, sequence: Tensor) -> Tensor:
    """What came before each of its time steps."""
    return torch.cat([start[None], sequence[:-1]])
