"""An image read as the places of a few learned features (Finn et al., 2016), which then join the vector's entries.

A place moves smoothly with what it follows, even by a fraction of a pixel, so its changes are speeds. The code of a
plain autoencoder winds too much for that. Only the losses here train them: the model's would favour still places.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.config import ModelConfig
from steadydream.envs.images import IMAGE_SIDE
from steadydream.layers import MLP
from steadydream.maths import masked_mean
from steadydream.records import Rows, Scalars

PATCH = 4  # pixels a side
SKETCH_SIDE = 32  # of the decoded image
FRAMES, SEQUENCES = 3, 16  # of each batch, that the losses read
NOISE = 0.03  # on what is decoded, in the places' spread
LEAST_SPREAD = 1e-3  # in half sides of the image
LEAST_SHARE = 0.3  # a place's unit is at least this share of the overall spread, so an idle one stays small
FARTHEST = 8.0  # units


class Keypoints(nn.Module):
    grid: Tensor  # [patches, 2]
    shift: Tensor
    scale: Tensor

    def __init__(self, channels: int, action_size: int, config: ModelConfig) -> None:
        super().__init__()
        self.size, self._channels = 2 * config.keypoints, channels
        self.heat = nn.Sequential(
            nn.Conv2d(channels, config.channels, PATCH, PATCH),
            nn.SiLU(),
            nn.Conv2d(config.channels, config.keypoints, 3, padding=1),
        )
        units = 8 * config.channels
        self.decoder = MLP(self.size, units, 2, channels * SKETCH_SIDE**2)
        self.motion = MLP(2 * (self.size + action_size), units, 2, self.size)
        side = torch.linspace(-1, 1, IMAGE_SIDE // PATCH, device="cpu")
        self.register_buffer("grid", torch.cartesian_prod(side, side), persistent=False)
        self.register_buffer("shift", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(self.size))

    @torch.no_grad()
    def forward(self, image: Tensor) -> Tensor:
        """The standardised places [..., size] in scaled images."""
        return ((self._places(image) - self.shift) / self.scale).clamp(-FARTHEST, FARTHEST)

    def decode(self, code: Tensor) -> Tensor:
        """The scaled images that such places suggest. They are blurred."""
        places = code * self.scale / _overall(self.scale)
        sketch = self.decoder(places).view(-1, self._channels, SKETCH_SIDE, SKETCH_SIDE)
        return F.interpolate(sketch, IMAGE_SIDE, mode="bilinear").unflatten(0, code.shape[:-1])

    @torch.no_grad()
    def restandardise(self, code: Tensor, rate: float) -> None:
        """Move the units towards those of the latest results, [T, B, size]."""
        spread, mean = torch.std_mean(code * self.scale, (0, 1), correction=0)
        self.shift.add_(mean, alpha=rate)
        self.scale.lerp_(spread.maximum(LEAST_SHARE * _overall(spread)), rate)

    def losses(self, image: Tensor, rows: Rows) -> Scalars:
        """The places must show the image, and their next change must follow from their last. All are [T, B, ...]."""
        image, action, first = (each[:FRAMES, :SEQUENCES] for each in (image, rows.action, rows.first))
        places = self._places(image)
        places = places - places.mean((0, 1))
        places = places / _overall(places)
        sketch = F.avg_pool2d(image.flatten(0, 1), IMAGE_SIDE // SKETCH_SIDE).flatten(1)
        guess = self.decoder(places.flatten(0, 1) + NOISE * torch.randn_like(places).flatten(0, 1))
        goes_on = ~first[1:].any(0)
        changes = places.diff(dim=0) * goes_on[:, None]
        earlier, later = changes / _overall(changes)
        expected = earlier + self.motion(torch.cat([places[1], earlier, action[1], action[2]], -1))
        return {
            "sketch": (guess - sketch).square().mean(),
            "motion": masked_mean((expected - later).square().mean(-1), goes_on),
        }

    def _places(self, image: Tensor) -> Tensor:
        heat = self.heat(image.flatten(0, -4))
        chances = heat.flatten(2).float().softmax(-1)
        with torch.autocast(image.device.type, enabled=False):  # bfloat16 would round a slow motion away
            return (chances @ self.grid).view(*image.shape[:-3], self.size)


def _overall(x: Tensor) -> Tensor:
    """The root mean square, which is never 0."""
    return (x.square().mean() + LEAST_SPREAD**2).sqrt()
