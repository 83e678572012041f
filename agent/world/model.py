"""The world model's parts and losses, put together."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.config import Config
from steadydream.envs.spaces import Spaces
from steadydream.fusion import fusable
from steadydream.layers import MLP
from steadydream.maths import bounded, masked_mean
from steadydream.records import Batch, Rows, Scalars, State
from steadydream.transition.base import is_off
from steadydream.transition.cores import Core
from steadydream.world.heads import RewardHead, TraceHead
from steadydream.world.history import History
from steadydream.world.keypoints import Keypoints
from steadydream.world.latents import Gaussian
from steadydream.world.linear import MOST_ENTRIES, LinearPlant
from steadydream.world.observations import Decoder, Encoder, Scaled
from steadydream.world.rssm import RSSM, Observed
from steadydream.world.scaling import RewardScale
from steadydream.world.stochastic import Stochastic

DRIFT_RATE = 0.02  # at which the units of keypoints follow each batch


class WorldModel(nn.Module):
    has_ended: Tensor  # whether any episode has terminated

    def __init__(self, config: Config, spaces: Spaces, core: Core) -> None:
        super().__init__()
        model, observation = config.model, spaces.observation
        action_size, mask_size = spaces.action.size, sum(spaces.action.choices)
        stochastic = Stochastic(model, observation)
        history = History(stochastic, action_size, model.history, model.history_decay)
        self.feature_size = model.state + history.size + stochastic.size
        encoded_channels = 0 if stochastic.located else observation.channels
        self.encoder = Encoder(observation, stochastic.direct > 0, encoded_channels, model)
        self.keypoints = Keypoints(observation.channels, action_size, model) if stochastic.located else None
        vector, learned = self.encoder.vector, stochastic.learned
        self.decoder = Decoder(self.feature_size, vector, encoded_channels, model)
        self.posterior = MLP(self.encoder.size, model.units, 0, learned.posterior_size) if learned else None
        if self.posterior and isinstance(learned, Gaussian):
            learned.start_as_copy(self.posterior.output, self.decoder.linear_map(), vector)
        plant = None
        is_plain = history.size and not (stochastic.choices or observation.channels or mask_size)
        if model.linear_plant and is_plain and history.width <= MOST_ENTRIES:
            plant = LinearPlant(history, stochastic.size)
        self.rssm = RSSM(model, core.from_config(config, stochastic.size, action_size), stochastic, history, plant)
        self._relative = model.readout == "relative"
        self.reward_scale = RewardScale(power=0.5 if self._relative else 2)
        self.reward_head = RewardHead(self.feature_size, action_size, model)
        self.continue_head = MLP(self.feature_size, model.units, 1, 1)
        self.register_buffer("has_ended", torch.tensor(False))
        self.trace_head = TraceHead(model.state, vector, history) if vector else None
        masked = config.action_masks and mask_size
        self.mask_head = MLP(self.feature_size, model.units, 1, mask_size) if masked else None

    @torch.inference_mode()  # it runs at every step, and its many small operations are cheaper so
    def update_scales(self, rows: Rows) -> None:
        self.encoder.update_scales(rows)
        self.reward_scale.update(rows.reward, rows.terminal)
        self.has_ended |= rows.terminal.any()

    @torch.no_grad()
    def prepare(self, rows: Rows) -> None:
        """Before the first update, with the experience [T, B] so far."""
        scaled = self.encoder.scale(rows)
        if self.keypoints:
            self.keypoints.restandardise(self.keypoints(scaled.image), rate=1)
        if (continuous := self.rssm.stochastic.continuous) and not rows.first[1:].all():
            continuous.fit_changes(self._entries(scaled)[..., : continuous.size].diff(dim=0)[~rows.first[1:]])

    @torch.no_grad()
    def bound_entries(self) -> None:
        """Keep the room that imagination has for the vector in step with the data, and with its scale."""
        stochastic = self.rssm.stochastic
        if continuous := stochastic.continuous:
            standardizer, own = self.encoder.standardizer, slice(stochastic.places.start)
            figures = torch.cat([standardizer(self.encoder.reach()), standardizer.units()[None]])
            low, high, unit = stochastic.from_vector(F.pad(figures, (0, stochastic.located)))[:, own]
            continuous.low[own], continuous.high[own], continuous.unit[own] = low, high, unit

    @torch.no_grad()
    def follow_learning(self, s: Tensor, first: Tensor) -> None:
        """What is learned drifts. Keep its bounds and units in step with the latest states, [T, B]."""
        stochastic = self.rssm.stochastic
        if isinstance(learned := stochastic.learned, Gaussian):
            learned.extent.clamp_(min=s[..., -learned.size :].abs().max())
        if self.keypoints and stochastic.continuous:
            places = s[..., stochastic.places]
            self.keypoints.restandardise(places, DRIFT_RATE)
            changes = places.diff(dim=0) * ~first[1:, :, None]
            stochastic.continuous.follow_changes(stochastic.places, changes, DRIFT_RATE)

    def main_weights(self) -> list[nn.Parameter]:
        """Those that are worth the cost of a preconditioner."""
        return [*self.rssm.main_weights(), *(self.reward_head.parameters() if self._relative else [])]

    def encode(self, observation: Scaled) -> Tensor:
        """The posterior."""
        if not self.posterior:
            return self._entries(observation)
        learned = self.posterior(self.encoder.forward(observation))
        return torch.cat([self._entries(observation), learned], -1) if self.rssm.stochastic.direct else learned

    def decode(self, features: Tensor) -> dict[str, Tensor]:
        """Each part of `Scaled` that exists."""
        stochastic, parts = self.rssm.stochastic, self.decoder(features)
        if stochastic.direct:
            entries = stochastic.to_vector(features[..., -stochastic.size :])
            vector, places = entries.tensor_split([stochastic.direct - stochastic.located], -1)
            if vector.numel():
                parts["vector"] = vector
            if self.keypoints:
                parts["image"] = self.keypoints.decode(places)
        elif "vector" in parts:
            parts["vector"] = parts["vector"].clamp(*self.encoder.standardizer(self.encoder.reach()))
        return parts

    def observe(self, state: State, rows: Rows, sample: bool = True) -> Observed:
        return self.rssm.observe(state, self.encode(self.encoder.scale(rows)), rows.action, rows.first, sample)

    def observe_from(self, memory: Tensor, rows: Rows, scaled: Scaled) -> Observed:
        """Filter all rows but the first, at which the state had this memory. `scaled` holds their observations."""
        posterior = self.encode(scaled)
        h, history = memory.tensor_split([self.rssm.core.state_size], -1)
        start = State(h, history, self.rssm.stochastic.observe(posterior[0], sample=True))
        return self.rssm.observe(start, posterior[1:], rows.action[1:], rows.first[1:])

    def outcome(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The expected reward for arriving in a state, within the range of those seen; and the chance of going on."""
        rewards = self.reward_head(features, action)
        if (plant := self.rssm.plant) and not is_off(plant.gives_reward):
            going_on = plant.reward(features, self.reward_scale.typical(), otherwise=rewards[..., 0])
            rewards = torch.stack([going_on, rewards[..., 1]], -1)
        rewards = bounded(rewards, self.reward_scale(self.reward_scale.ranges))
        going_on, at_the_end = rewards.unbind(-1)
        if is_off(self.has_ended):
            return going_on, torch.ones_like(going_on)
        continues = torch.where(self.has_ended, self.continue_head(features).squeeze(-1).sigmoid(), 1.0)
        return torch.lerp(at_the_end, going_on, continues), continues

    def legal(self, features: Tensor, sample: bool) -> Tensor | None:
        """The predicted action mask, or a draw of it. None if the env has no masks."""
        if not self.mask_head:
            return None
        chance = self.mask_head(features.detach()).sigmoid()
        return chance > (torch.rand_like(chance) if sample else 0.5)

    def losses(self, batch: Batch) -> tuple[Observed, Scalars, Scalars]:
        """The filtered sequences, which start at the batch's second row; the unweighted losses; figures to log."""
        scaled = self.encoder.scale(batch.rows)
        observed = self.observe_from(batch.memory, batch.rows, scaled)
        targets = Scaled(scaled.vector[1:], scaled.image[1:])
        losses, metrics = self._head_losses(observed, targets, batch._replace(rows=batch.rows.at(slice(1, None))))
        if self.keypoints:
            losses |= self.keypoints.losses(scaled.image, batch.rows)
        return observed, losses, metrics

    def _entries(self, observation: Scaled) -> Tensor:
        """The part of s that is typed."""
        vector = observation.vector
        if self.keypoints:
            vector = torch.cat([vector, self.keypoints(observation.image)], -1)
        return self.rssm.stochastic.from_vector(vector)

    @fusable
    def _head_losses(self, observed: Observed, scaled: Scaled, batch: Batch) -> tuple[Scalars, Scalars]:
        """What may be left to chance is weighted, or the replay's focus would make rare outcomes look likely."""
        features, rows = observed.state.features(), batch.rows
        losses, metrics = self.rssm.losses(observed, batch)
        losses |= self.decoder.losses(features, scaled) | self.rssm.ridge(self.encoder.standardizer.count)
        # A crash is a jump that imagination blurs. The heads must know an ending as it will look to them there.
        dreamt = self.rssm.redraw(observed).features()
        paid_for = torch.where(rows.terminal.unsqueeze(-1), dreamt, features)
        reward_weight = batch.weight * self.rssm.get_training_mask(batch)
        losses["reward"] = (reward_weight * self.reward_head.loss(paid_for, rows, self.reward_scale)).mean()
        logits = self.continue_head(dreamt).squeeze(-1)
        losses["continue"] = F.binary_cross_entropy_with_logits(logits, (~rows.terminal).float(), batch.weight)
        if self.mask_head:  # no action follows a terminal state, so its mask means nothing
            errors = F.binary_cross_entropy_with_logits(self.mask_head(features), rows.legal.float(), reduction="none")
            losses["mask"] = masked_mean(errors.sum(-1), ~rows.terminal)
        if self.trace_head:
            losses["memory"] = self.trace_head.loss(observed.state.h, scaled.vector, rows.first)
        return losses, metrics
