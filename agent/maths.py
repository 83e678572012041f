"""Pure functions shared by the world model and the behaviour. Those of an update read no value on the host."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

UNIFORM_MIX = 0.01


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


def fast_tanh(x: Tensor) -> Tensor:
    """On some CPUs torch's own tanh takes nine times as long as its sigmoid."""
    return (2 * x).sigmoid() * 2 - 1


def mixed_softmax(logits: Tensor, dim: int = -1, share: float = UNIFORM_MIX) -> Tensor:
    """Probabilities with a `share` of the uniform distribution mixed in, so that none is zero."""
    return logits.softmax(dim) * (1 - share) + share / logits.shape[dim]


def gumbel_like(x: Tensor) -> Tensor:
    """Noise that turns the argmax of log-probabilities into a sample."""
    return -(-torch.rand_like(x).clamp_min(1e-20).log()).log()


def one_hot_argmax(scores: Tensor) -> Tensor:
    return torch.zeros_like(scores).scatter_(-1, scores.argmax(-1, keepdim=True), 1.0)


def side_by_side(parts: list[Tensor]) -> Tensor:
    """torch would copy even a single part."""
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def straight_through(value: Tensor, carrier: Tensor) -> Tensor:
    """`value`, with the gradient of `carrier`."""
    return value + (carrier - carrier.detach()) if carrier.requires_grad else value


def bounded(x: Tensor, limits: Tensor) -> Tensor:
    """`x` within `limits`, [2], with its own gradient: past a limit, better must still look better."""
    return straight_through(x.detach().clamp(*limits), x)


class ClipRows(torch.autograd.Function):
    """The identity on [N, A], but no row's gradient is longer than `most` times a typical row's.

    Otherwise a few rollouts near a cliff, or through a chaotic stretch, would drown what all the others teach.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, most: float) -> Tensor:
        ctx.most = most
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,) = gradients
        lengths = gradient.norm(dim=-1, keepdim=True)
        typical = masked_mean(lengths.sqrt(), lengths > 0).square()
        return gradient * (ctx.most * typical / lengths.clamp_min(1e-30)).clamp_max(1), None


def squared_distance(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).square().sum(-1)


def weighted(losses: Mapping[str, Tensor], scales: Mapping[str, float]) -> dict[str, Tensor]:
    """Each loss times its scale, which is 1 unless it is named."""
    return {name: scales[name] * loss if scales.get(name, 1) != 1 else loss for name, loss in losses.items()}


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean of x where mask is true, and 0 if it is nowhere true. A mask may also hold weights."""
    return (x * mask).sum() / mask.sum().clamp_min(1)


def masked_percentile(x: Tensor, mask: Tensor, percentile: float) -> Tensor:
    """The least entry with `percentile` percent of the masked entries at or below it; infinite if there are none."""
    ordered = x.masked_fill(~mask, torch.inf).flatten().sort().values
    rank = (mask.sum() * percentile / 100).ceil().long().clamp_min(1) - 1
    return ordered.gather(0, rank[None])[0]


def quartiles(x: Tensor, weights: Tensor) -> Tensor:
    """[3]. Each entry counts as much as its weight, which may be a mask."""
    ordered, order = x.flatten().sort()
    totals = weights.flatten().float()[order].cumsum(0)
    marks = totals[-1] * torch.arange(1, 4, device=x.device) / 4
    return ordered[torch.searchsorted(totals[:-1], marks, right=True)]


def least_squares(
    inputs: Tensor, targets: Tensor, columns: Tensor | None = None, ridge: float = 1e-7
) -> tuple[Tensor, Tensor]:
    """For inputs [N, K]: weights [K] that are 0 outside the mask `columns`, and the root mean square miss."""
    columns = torch.ones(inputs.shape[1], dtype=torch.bool) if columns is None else columns
    x, weights = inputs[:, columns], inputs.new_zeros(len(columns))
    weights[columns] = torch.linalg.solve(x.T @ x + ridge * len(x) * torch.eye(x.shape[1]), x.T @ targets)
    return weights, (inputs @ weights - targets).square().mean().sqrt()
