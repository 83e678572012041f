"""Figures and GIFs of a run, as encoded images."""

import io
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from einops import rearrange
from PIL import Image

from steadydream.behavior.agent import Agent
from steadydream.evaluation.diagnostics import TRUSTED_ERROR, Diagnosis

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_PANELS, LONGEST_SIDE = 8, 320


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import; and pyplot, with its windows and globals, is not needed

    return Figure(figsize=(width, height), layout="constrained")


def png(figure: "Figure", dpi: int = 100) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def gif(frames: Iterable[np.ndarray], milliseconds: int = 40) -> bytes:
    images = []
    for frame in frames:
        image = Image.fromarray(frame).convert("RGB")
        images.append(
            image.reduce(math.ceil(max(image.size) / LONGEST_SIDE)).quantize(method=Image.Quantize.FASTOCTREE)
        )
    buffer = io.BytesIO()
    images[0].save(
        buffer, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0, optimize=False
    )
    return buffer.getvalue()


def diagnosis_images(agent: Agent, diagnosis: Diagnosis) -> Iterator[tuple[str, bytes]]:
    """TensorBoard tags with their images."""
    if not diagnosis.error:
        return
    yield "open_loop/by_depth", _by_depth(diagnosis)
    if "vector" in diagnosis.real:
        yield "dream/vector", _vector_dream(agent, diagnosis)
    if "image" in diagnosis.real:
        yield "dream/image", _image_dream(agent, diagnosis)


def _by_depth(diagnosis: Diagnosis) -> bytes:
    curves = {
        "Open-loop error / variance": diagnosis.error,
        "Share of rollouts with the gate open": diagnosis.gate_open,
    }
    curves = {title: curve for title, curve in curves.items() if curve}
    figure = new_figure(4 * len(curves), 3)
    for axes, (title, curve) in zip(figure.subplots(1, len(curves), squeeze=False).flat, curves.items(), strict=True):
        axes.plot(range(1, len(curve) + 1), curve, ".-")
        axes.set(title=title, xlabel="Imagined steps", ylim=(0, None))
    errors = figure.axes[0]
    errors.set_yscale("symlog", linthresh=TRUSTED_ERROR)
    errors.set_ylim(0, 1.5 * max(1, errors.get_ylim()[1]))
    errors.yaxis.set_major_formatter("{x:g}")
    errors.axhline(TRUSTED_ERROR, color="gray", linestyle="--", label="trusted below this")
    errors.legend()
    return png(figure)


def _vector_dream(agent: Agent, diagnosis: Diagnosis) -> bytes:
    real, imagined = (
        agent.world.encoder.standardizer.invert(side["vector"]).cpu() for side in (diagnosis.real, diagnosis.imagined)
    )
    names, depths = agent.spaces.observation.names()[:MOST_PANELS], range(1, len(real) + 1)
    figure = new_figure(7, 0.8 + 1.2 * len(names))
    panels = figure.subplots(len(names), 1, sharex=True, squeeze=False)[:, 0]
    for index, (axes, name) in enumerate(zip(panels, names, strict=True)):
        axes.plot(depths, real[:, index], ".-", color="black", label="real")
        axes.plot(depths, imagined[:, index], ".--", color="tab:orange", label="dreamt from the same actions")
        axes.set_ylabel(name, parse_math=False, fontsize=8)
    panels[-1].set_xlabel("Steps since the last observation")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return png(figure)


def _image_dream(agent: Agent, diagnosis: Diagnosis) -> bytes:
    """Real on the left, dreamt on the right; the last three channels, or the last one."""
    pair = agent.world.encoder.image_standardizer.invert(
        torch.stack([diagnosis.real["image"], diagnosis.imagined["image"]])
    )
    pair = pair[:, :, -3:] if pair.shape[2] % 3 == 0 else pair[:, :, -1:].expand(-1, -1, 3, -1, -1)
    frames = rearrange(pair, "side t c y x -> t y (side x) c").cpu().numpy()
    return gif(frames.repeat(2, 1).repeat(2, 2), milliseconds=100)
