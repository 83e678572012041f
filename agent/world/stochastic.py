"""The stochastic state: the vector's continuous entries, the places of keypoints, choices, then learned latents.

Any may be missing. The places count as further continuous entries, at the end of the vector.
"""

from typing import Any

import torch
from torch import Tensor, nn

from steadydream.config import ModelConfig
from steadydream.envs.observations import ObservationCodec
from steadydream.maths import side_by_side
from steadydream.world.entries import Choices, Continuous
from steadydream.world.latents import Categorical, Gaussian

MOST_COPIED = 128  # entries of an encoded vector that get a Gaussian latent each
Part = Continuous | Choices | Gaussian | Categorical
Prior = list[Any]  # for each part, in its own form


class Stochastic(nn.Module):
    """A posterior is one tensor: the observed entries as they are in s, then the learned latents' raw outputs."""

    order: Tensor  # the vector's entry for each of the first `direct` entries of s
    location_outputs: Tensor  # for each of those, the prior's output that gives its change or its logit

    def __init__(self, config: ModelConfig, observation: ObservationCodec) -> None:
        super().__init__()
        self.located = 2 * config.keypoints if config.latent == "typed" and observation.channels else 0
        self.direct = observation.size + self.located if config.latent == "typed" else 0
        choices = observation.choices if self.direct else []
        discrete = sorted(observation.discrete_entries) if self.direct else []
        continuous = sorted(set(range(self.direct)) - set(discrete))
        self.register_buffer("order", torch.tensor(continuous + discrete, dtype=torch.long), persistent=False)
        locations = [*range(len(continuous)), *range(2 * len(continuous), len(continuous) + self.direct)]
        self.register_buffer("location_outputs", torch.tensor(locations, dtype=torch.long), persistent=False)
        self.places = slice(len(continuous) - self.located, len(continuous))  # in s
        self._is_mixed = bool(continuous and discrete)

        self.continuous = Continuous(len(continuous)) if continuous else None
        self.choices = None
        if choices:
            self.choices = Choices([len(each.entries) for each in choices], [each.is_bit for each in choices])
        self.learned: Gaussian | Categorical | None = None
        if config.latent == "categorical":
            self.learned = Categorical(config.latents, config.classes, config.free_nats)
        elif config.latent == "gaussian" or (observation.channels and not self.located):
            copied = 0 if self.direct else min(observation.size, MOST_COPIED)
            self.learned = Gaussian(max(config.latents, copied), config.min_std, config.free_nats)

        self._parts: list[Part] = [each for each in (self.continuous, self.choices, self.learned) if each is not None]
        self._sizes = [part.size for part in self._parts]
        self._posterior_sizes = [part.posterior_size for part in self._parts]
        self._prior_sizes = [part.prior_size for part in self._parts]
        self.size, self.prior_size = sum(self._sizes), sum(self._prior_sizes)

    def from_vector(self, vector: Tensor) -> Tensor:
        """A scaled vector as the first entries of s."""
        return vector.index_select(-1, self.order) if self._is_mixed else vector

    def to_vector(self, s: Tensor) -> Tensor:
        entries = s[..., : self.direct]
        return entries.index_select(-1, self.order.argsort()) if self._is_mixed else entries

    def observe(self, posterior: Tensor, sample: bool) -> Tensor:
        """The s of a posterior."""
        return side_by_side([part.observe(own, sample) for part, own in self._each(posterior, self._posterior_sizes)])

    def mean(self, posterior: Tensor) -> Tensor:
        return side_by_side([part.mean(own) for part, own in self._each(posterior, self._posterior_sizes)])

    def prior(self, previous_s: Tensor, output: Tensor) -> Prior:
        """From the prior network's output."""
        pairs = zip(self._each(previous_s, self._sizes), self._each(output, self._prior_sizes), strict=True)
        return [part.prior(previous, own) for (part, previous), (_, own) in pairs]

    def imagine(self, prior: Prior, sample: bool) -> Tensor:
        """The s of a prior. No entry is larger than `bound`."""
        return side_by_side([part.imagine(own, sample) for part, own in zip(self._parts, prior, strict=True)])

    def kl(self, posterior: Tensor, prior: Prior) -> Tensor:
        return _add(self.kls(posterior, prior))

    def kls(self, posterior: Tensor, prior: Prior) -> list[Tensor]:
        """Of each part."""
        pairs = zip(self._each(posterior, self._posterior_sizes), prior, strict=True)
        return [part.kl(own, predicted) for (part, own), predicted in pairs]

    def loss(self, posterior: Tensor, prior: Prior) -> Tensor:
        """What trains the prior: for each part, its own form of the KL divergence."""
        pairs = zip(self._each(posterior, self._posterior_sizes), prior, strict=True)
        return _add([part.loss(own, predicted) for (part, own), predicted in pairs])

    def bound(self) -> float:
        return max(float(part.bound()) for part in self._parts)

    def _each(self, joined: Tensor, sizes: list[int]) -> list[tuple[Part, Tensor]]:
        return list(zip(self._parts, joined.split(sizes, -1) if len(sizes) > 1 else [joined], strict=True))


def _add(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
