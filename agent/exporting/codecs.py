"""The envs' codecs in torch, for batches, so that they can be part of a graph. Tests hold them to the originals."""

import numpy as np
import torch
from gymnasium import spaces
from PIL import Image
from torch import Tensor

from steadydream.envs.actions import ActionCodec
from steadydream.envs.arrays import FLOAT32_MAX
from steadydream.envs.images import IMAGE_SIDE, planes
from steadydream.envs.masks import MaskReader
from steadydream.envs.observations import ObservationCodec
from steadydream.envs.tree import Leaf, Path, assemble, categories, pick, walk

Leaves = dict[Path, Tensor]  # [B, ...] for each leaf of a space


def dtype_of(leaf: Leaf) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, leaf.dtype)).dtype


def encode_observation(codec: ObservationCodec, leaves: Leaves, like: Tensor) -> tuple[Tensor, Tensor]:
    """The vector and the images. `like` is any float tensor [B, ...]."""
    vectors = [_flatten(leaves[path], leaf) for path, leaf in codec.vectors]
    images = [_resize(leaves[path], leaf) for path, leaf, _ in codec.images]
    return torch.cat(vectors, -1) if vectors else like[:, :0], torch.cat(images, 1) if images else like[:, :0]


def check_finite(leaves: Leaves, like: Tensor) -> Tensor:
    """[B, 1]: whether each observation is finite in float32. `like` is any tensor [B, 1]."""
    is_finite = torch.ones_like(like, dtype=torch.bool)
    for value in leaves.values():
        if value.is_floating_point():
            is_finite = is_finite & (value.reshape(value.shape[0], -1).float().abs() <= FLOAT32_MAX).all(-1, True)
    return is_finite


def fill_empty_choices(codec: ActionCodec, legal: Tensor) -> Tensor:
    """As in `MaskReader.read`, a choice with no legal value takes its first."""
    parts = legal.split(codec.choices, -1)
    return torch.cat([each | ~each.any(-1, True) & (torch.arange(each.shape[-1]) == 0) for each in parts], -1)


def observed_mask(codec: ObservationCodec, reader: MaskReader, leaves: Leaves) -> Tensor:
    """[B, K], from the mask within the observation. The reader is shown the places of its entries, to order them."""
    assert reader.path is not None
    space = pick(codec.space, reader.path)
    flags = [leaves[(*reader.path, *path)] for path, _ in walk(space)]
    flags = [each.reshape(each.shape[0], -1).float() for each in flags]
    ends = 2 + np.cumsum([each.shape[1] for each in flags])
    places = assemble(space, (np.arange(end - each.shape[1], end) for each, end in zip(flags, ends, strict=True)))
    padded = torch.nn.functional.pad(torch.cat(flags, -1), (2, 0), value=1.0)  # place 1 is for what a mask leaves out
    return padded[:, torch.tensor(reader.in_order(places)).long()] > 0


def decode_action(codec: ActionCodec, action: Tensor) -> list[Tensor]:
    """For each leaf."""
    _, *choices = action.split([codec.continuous, *codec.choices], -1)
    results = []
    for leaf, part in codec.parts:
        if isinstance(leaf, spaces.Box):
            low, high = (torch.tensor(each.ravel().astype(np.float64)) for each in (leaf.low, leaf.high))
            value = action[:, part].double() * ((high - low) / 2) + (high + low) / 2
            value = (value if leaf.low.dtype.kind == "f" else value.round()).maximum(low).minimum(high)
        else:
            value = torch.stack([each.argmax(-1) for each in choices[part]], -1)
            value = value if isinstance(leaf, spaces.MultiBinary) else value + torch.tensor(categories(leaf)[1])
        results.append(value.to(dtype_of(leaf)).reshape(action.shape[0], *(leaf.shape or ())))
    return results


def _flatten(value: Tensor, leaf: Leaf) -> Tensor:
    flat = value.reshape(value.shape[0], -1)
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        counts, lowest = categories(leaf)
        values = np.concatenate([low + np.arange(count) for count, low in zip(counts, lowest, strict=True)])
        flat = flat.long()[:, torch.tensor(np.arange(len(counts)).repeat(counts))] == torch.tensor(values)
    return flat.float()


def _resize(image: Tensor, leaf: spaces.Box) -> Tensor:
    """[B, channels, 64, 64] in levels of 255. Like Pillow, it rounds after each axis."""
    channels, height, width = planes(leaf.low).shape
    levels = image.float()
    if leaf.dtype != np.uint8 or leaf.high.max() != 255:
        levels = (levels * (255 / max(float(leaf.high.max()), 1))).clamp(0, 255).round()
    if leaf.shape[-2:] != (height, width):
        levels = levels.movedim(-1, -3)
    levels = levels.reshape(image.shape[0], channels, height, width)
    for side in (width, height):
        boxes = Image.fromarray(np.eye(side, dtype=np.float32)).resize((IMAGE_SIDE, side), Image.Resampling.BOX)
        levels = (levels @ torch.tensor(np.array(boxes)) + 0.5).floor().transpose(-1, -2)
    return levels
