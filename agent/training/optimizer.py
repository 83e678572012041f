"""Adam on flat copies of the weights. With a hundred small tensors, a loop over them costs more than the arithmetic."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from steadydream.layers import trainable

MAX_GRADIENT_NORM = 100.0
BETAS = 0.9, 0.99
ALIGNMENT = 16  # entries; kernels are fastest on aligned tensors


def flatten(weights: Iterable[nn.Parameter]) -> Tensor:
    """One tensor of which all the weights become views. The same goes for its `grad`, if they are trained."""
    weights = list(weights)
    sizes = [math.ceil(each.numel() / ALIGNMENT) * ALIGNMENT for each in weights]
    flat = weights[0].detach().new_zeros(sum(sizes))
    flat.grad = torch.zeros_like(flat) if weights[0].requires_grad else None
    for each, part in zip(weights, flat.split(sizes), strict=True):
        each.data = part[: each.numel()].view_as(each).copy_(each.detach())
        if flat.grad is not None:
            each.grad = flat.grad.as_strided(each.shape, each.stride(), part.storage_offset())
    return flat


class FlatAdam:
    """torch's functional Adam, since its class would import the compiler: a second of every start."""

    def __init__(self, module: nn.Module, lr: float) -> None:
        self.weights = flatten(trainable(module))
        self.lr = self.weights.new_full((), lr)  # a tensor, so that a recorded update follows its schedule
        assert self.weights.grad is not None
        self.gradient = self.weights.grad
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.count = self.weights.new_zeros(())

    @property
    def moments(self) -> list[Tensor]:
        """All that must be saved."""
        return [self.mean, self.square, self.count]

    def step(self) -> Tensor:
        """Clip the gradient, apply it and clear it. Returns its norm before clipping."""
        norm = torch.linalg.vector_norm(self.gradient)
        self.gradient.mul_((MAX_GRADIENT_NORM / norm).clamp_max(1))
        self._descend()
        self.gradient.zero_()
        return norm

    def refresh(self) -> None:
        """Work for every few steps, which a CUDA graph cannot hold. Adam has none."""

    def _descend(self) -> None:
        self._adam(self.weights)

    def _adam(self, target: Tensor) -> None:
        adam(
            params=[target],
            grads=[self.gradient],
            exp_avgs=[self.mean],
            exp_avg_sqs=[self.square],
            max_exp_avg_sqs=[],
            state_steps=[self.count],
            fused=True,
            capturable=self.weights.is_cuda,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=self.lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
