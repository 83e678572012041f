"""Which arrays are images, and how they become 64x64 planes of bytes."""

import numpy as np
from gymnasium import spaces
from PIL import Image

from steadydream.envs.tree import Leaf

IMAGE_SIDE = 64
LEAST_IMAGE_SIDE = 16
# Noise added to a frame may overshoot its bounds by this much of their range: in any one pixel, and on average.
MOST_OVERSHOOT, MEAN_OVERSHOOT = 0.75, 0.05


def is_image(space: Leaf) -> bool:
    """A Box with two to four axes, of which two are 16 or longer, that is uint8 or bounded by [0, 1] or [0, 255]."""
    if (
        not isinstance(space, spaces.Box)
        or not 2 <= len(space.shape) <= 4
        or sorted(space.shape)[-2] < LEAST_IMAGE_SIDE
    ):
        return False
    return space.dtype == np.uint8 or bool((space.low == 0).all() and space.high.max() in (1, 255))


def planes(image: np.ndarray) -> np.ndarray:
    """[channels, height, width]. The last axis holds channels if it is shorter than the one two before it."""
    if image.ndim > 2 and image.shape[-1] < image.shape[-3]:
        image = np.moveaxis(image, -1, -3)
    return image.reshape(-1, *image.shape[-2:])


class ImageCodec:
    """One image of an observation. It refuses values that bytes would lose, rather than leave the agent blind."""

    def __init__(self, space: spaces.Box, label: str) -> None:
        self._label, self._top = label, max(float(space.high.max()), 1)
        self._space = space
        self.channels = len(planes(space.low))
        self._has_been_bright = False  # after that, a dark frame is only a dark frame

    def encode(self, image: np.ndarray) -> list[np.ndarray]:
        if image.dtype != np.uint8 or self._top != 255:
            image = self._to_bytes(image)
        size = IMAGE_SIDE, IMAGE_SIDE
        return [np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BOX)) for plane in planes(image)]

    def decode(self, stack: np.ndarray) -> np.ndarray:
        """Planes [..., channels, 64, 64] in the space's own shape and range, by the nearest pixel."""
        space = self._space
        places = planes(np.arange(space.low.size).reshape(space.shape))  # where each pixel of a plane belongs
        rows, columns = (((np.arange(side) + 0.5) * IMAGE_SIDE / side).astype(int) for side in places.shape[1:])
        leading = stack.shape[:-3]
        levels = stack[..., rows[:, None], columns].reshape(*leading, -1)[..., places.ravel().argsort()]
        values = levels if self._top == 255 else levels * np.float32(self._top / 255)
        values = values if space.low.dtype.kind == "f" else values.round()
        return values.astype(space.dtype).reshape(*leading, *space.shape)

    def _to_bytes(self, image: np.ndarray) -> np.ndarray:
        levels = image * (255 / self._top)
        least, most = levels.min(), levels.max()
        kept = levels.clip(0, 255)
        if least < 0 or most > 255:
            overshoot = np.abs(levels - kept) / 255
            if overshoot.max() > MOST_OVERSHOOT or overshoot.mean() > MEAN_OVERSHOOT:
                raise self._misfit(image, "be clipped")
        self._has_been_bright |= bool(most > 1)
        if not self._has_been_bright and (kept % 1).any():
            raise self._misfit(image, "round to black")
        return kept.round().astype(np.uint8)

    def _misfit(self, image: np.ndarray, fate: str) -> ValueError:
        return ValueError(
            f"{self._label} holds values from {image.min():.4g} to {image.max():.4g}, but its space makes it an image "
            f"from 0 to {self._top:g}, in which they would {fate}. Give the space its true bounds, or rescale them"
        )
