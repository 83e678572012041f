"""Bounds that hold for any weights, and the measurements to hold against them."""

from collections.abc import Callable

import torch
from torch import Tensor

from steadydream.maths import straight_through

SQUARINGS = 8


def spectral_bound(matrix: Tensor) -> Tensor:
    """An upper bound on the largest singular value, too high by a factor of at most rank ** (1 / 1024).

    Power iteration would approach from below and so certify nothing. This takes the Frobenius norm of a
    high power of the Gram matrix, which is never less than that power's largest eigenvalue.
    """
    precision = torch.finfo(matrix.dtype)
    with torch.autocast(matrix.device.type, enabled=False):
        scale = torch.linalg.vector_norm(matrix.detach()).clamp_min(precision.eps)
        unit = matrix / scale
        first = unit @ unit.T if len(unit) < len(unit.T) else unit.T @ unit
        gram, sizes = first.detach(), []
        for _ in range(SQUARINGS):
            sizes.append(torch.linalg.vector_norm(gram).clamp_min(precision.eps))
            gram = gram / sizes[-1]
            gram = gram @ gram
    sizes.append(torch.linalg.vector_norm(gram).clamp_min(precision.eps))
    roots = torch.logspace(1, len(sizes), len(sizes), base=0.5, dtype=matrix.dtype, device=matrix.device)
    bound = (torch.stack(sizes) ** roots).prod() * (1 + 16 * precision.eps)
    # The last power picks out the top singular direction, so the gradient need not pass through every squaring.
    along_top = ((gram * first).sum() / gram.trace().clamp_min(precision.eps)).clamp_min(precision.eps).sqrt()
    return scale * straight_through(bound, along_top)


def lipschitz_ratios(
    step: Callable[[Tensor, Tensor], Tensor], state: Tensor, inputs: Tensor, metric: Tensor, iterations: int = 10
) -> Tensor:
    """For each row, how much `step` stretches a small gap in its worst direction, by power iteration from below."""
    root = torch.linalg.cholesky(metric)
    inverse = torch.linalg.inv(root)
    with torch.enable_grad():
        point = (state @ root).detach().requires_grad_()
        result = step(point @ inverse, inputs) @ root
        probe = torch.zeros_like(result, requires_grad=True)
        (pulled,) = torch.autograd.grad((result * probe).sum(), point, create_graph=True)  # linear in the probe
        direction = torch.randn_like(point)
        for _ in range(iterations):
            direction = torch.nn.functional.normalize(direction, dim=-1)
            (pushed,) = torch.autograd.grad((pulled * direction).sum(), probe, retain_graph=True)
            (direction,) = torch.autograd.grad((result * pushed).sum(), point, retain_graph=True)
    return pushed.norm(dim=-1)
