"""Observations to embeddings, and features back to observations."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.config import ModelConfig
from steadydream.envs.images import IMAGE_SIDE
from steadydream.envs.observations import ObservationCodec
from steadydream.layers import MLP, hidden
from steadydream.records import Rows, Scalars
from steadydream.world.scaling import ImageStandardizer, Standardizer

KNEE = 4.0  # standard deviations. A bend within the data would make a linear plant a nonlinear one.


class Scaled(NamedTuple):
    """An observation as the networks see it: standardised."""

    vector: Tensor  # [..., V]
    image: Tensor  # [..., C, 64, 64]


def image_encoder(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """64 to 16, 8 and 4 pixels a side. Starting with 4x4 patches leaves out the costliest resolution."""
    return nn.Sequential(
        *(nn.Conv2d(inputs, width, 4, 4), nn.GroupNorm(1, width), nn.SiLU()),
        *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.GroupNorm(1, 2 * width), nn.SiLU()),
        *(nn.Conv2d(2 * width, 4 * width, 4, 2, 1), nn.GroupNorm(1, 4 * width), nn.SiLU()),
        nn.Flatten(),
        hidden(64 * width, outputs, 1),
    )


def image_decoder(inputs: int, units: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(hidden(inputs, units, 1), hidden(units, 64 * width, 1), nn.Unflatten(1, (4 * width, 4, 4))),
        *(nn.ConvTranspose2d(4 * width, 2 * width, 4, 2, 1), nn.GroupNorm(1, 2 * width), nn.SiLU()),
        *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.GroupNorm(1, width), nn.SiLU()),
        nn.ConvTranspose2d(width, outputs, 4, 4),
    )


class Encoder(nn.Module):
    """Scales both parts of an observation, and has a network for each that exists and is not typed."""

    limits: Tensor

    def __init__(self, observation: ObservationCodec, typed: bool, channels: int, config: ModelConfig) -> None:
        super().__init__()
        self.vector, self._has_image = 0 if typed else observation.size, observation.channels > 0
        if typed:
            self.standardizer = Standardizer(observation.size, KNEE, as_given=observation.discrete_entries)
        else:
            self.standardizer = Standardizer(observation.size)
        self.image_standardizer = ImageStandardizer(observation.channels, IMAGE_SIDE, IMAGE_SIDE)
        self.register_buffer("limits", torch.tensor(observation.limits()), persistent=False)
        self.parts = nn.ModuleDict()
        if self.vector:
            self.parts["vector"] = hidden(self.vector, config.units, config.encoder_layers)
        if channels:
            self.parts["image"] = image_encoder(channels, config.channels, config.units)
        self.size = config.units * len(self.parts) + self.vector

    def update_scales(self, rows: Rows) -> None:
        self.standardizer.update(rows.vector)
        if self._has_image:
            self.image_standardizer.update(rows.image)

    def reach(self) -> Tensor:
        return self.standardizer.reach(self.limits)

    def scale(self, rows: Rows) -> Scaled:
        vector = self.standardizer(rows.vector)
        return Scaled(vector, self.image_standardizer(rows.image) if self._has_image else rows.image.float())

    def forward(self, observation: Scaled) -> Tensor:
        """The embedding [..., size]. If the vector is encoded, it ends in the vector itself."""
        leading, embeddings = observation.vector.shape[:-1], []
        for name, network in self.parts.items():
            flat = getattr(observation, name).flatten(0, len(leading) - 1)
            embeddings.append(network(flat).view(*leading, -1))
        return torch.cat([*embeddings, observation.vector[..., : self.vector]], -1)


class Decoder(nn.Module):
    def __init__(self, features: int, vector: int, channels: int, config: ModelConfig) -> None:
        super().__init__()
        self.parts = nn.ModuleDict()
        if vector:
            self.parts["vector"] = MLP(features, config.units, config.decoder_layers, vector)
        if channels:
            self.parts["image"] = image_decoder(features, config.units, config.channels, channels)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """The expected value of each part of `Scaled` that it decodes."""
        flat = features.flatten(0, -2)
        return {name: network(flat).unflatten(0, features.shape[:-1]) for name, network in self.parts.items()}

    def linear_map(self) -> nn.Linear | None:
        """The vector's whole network, if that is one linear layer."""
        network = dict(self.parts).get("vector")
        return network.output if isinstance(network, MLP) and not network.hidden else None

    def losses(self, features: Tensor, observation: Scaled) -> Scalars:
        """Squared errors, summed over each part's entries."""
        rows = features.shape[:-1].numel()
        return {
            name: F.mse_loss(guess, getattr(observation, name), reduction="sum") / rows
            for name, guess in self(features).items()
        }
