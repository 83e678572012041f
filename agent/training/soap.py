"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each matrix's gradient covariances.

The model's inputs are strongly correlated, as each observation is much like the last. Adam alone is then slow to learn
from their small differences, which are what a forecast rests on.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from steadydream.training.optimizer import BETAS, FlatAdam

# A longer side is left as it is. That of the inputs gains the most from a basis.
MOST_INPUTS, MOST_OUTPUTS = 256, 64
SPEED = 1.5  # the rotated steps tolerate a higher learning rate


class Side:
    """The covariance of a stack of gradients [count, size, any] along their middle axis, and its eigenvectors."""

    def __init__(self, count: int, size: int, device: torch.device) -> None:
        self.basis = torch.eye(size, device=device).repeat(count, 1, 1)
        self.covariance = torch.zeros_like(self.basis)

    def refresh(self) -> None:
        unit = (self.covariance / self.covariance.amax((1, 2), keepdim=True)).nan_to_num(0)
        # The ramp keeps a basis in place while its matrix has had no gradient, and the eigenvalues apart.
        ramp = torch.linspace(1e-7, 2e-7, unit.shape[-1], device=unit.device).diag()
        self.basis.copy_(torch.linalg.eigh(unit + ramp).eigenvectors)


class Rotation:
    """For one matrix [outputs, inputs] within a flat tensor, or a stack of them."""

    def __init__(self, weight: Tensor) -> None:
        *_, outputs, inputs = weight.shape
        count, start = weight.numel() // (outputs * inputs), int(weight.storage_offset())
        self._place, self._shape = slice(start, start + weight.numel()), (count, outputs, inputs)
        self.left = Side(count, outputs, weight.device) if outputs <= MOST_OUTPUTS else None
        self.right = Side(count, inputs, weight.device) if inputs <= MOST_INPUTS else None
        self.sides = [side for side in (self.left, self.right) if side]

    def within(self, flat: Tensor) -> Tensor:
        return flat[self._place].view(self._shape)

    def observe(self, gradient: Tensor) -> None:
        if self.left:
            self.left.covariance.baddbmm_(gradient, gradient.mT, beta=BETAS[1])
        if self.right:
            self.right.covariance.baddbmm_(gradient.mT, gradient, beta=BETAS[1])

    def rotate(self, matrix: Tensor) -> Tensor:
        matrix = self.left.basis.mT.bmm(matrix) if self.left else matrix
        return matrix.bmm(self.right.basis) if self.right else matrix

    def rotate_back(self, matrix: Tensor) -> Tensor:
        matrix = self.left.basis.bmm(matrix) if self.left else matrix
        return matrix.bmm(self.right.basis.mT) if self.right else matrix


class FlatSoap(FlatAdam):
    """The matrices among `chosen` are preconditioned; the other weights of `module` get plain Adam."""

    def __init__(self, module: nn.Module, lr: float, chosen: Iterable[nn.Parameter]) -> None:
        super().__init__(module, lr)
        matrices = [each for each in chosen if each.requires_grad and each.dim() > 1 and each.numel()]
        self._rotations = list(map(Rotation, matrices))
        self._change = torch.zeros_like(self.weights)
        self._gradients = [each.within(self.gradient) for each in self._rotations]
        self._changes = [each.within(self._change) for each in self._rotations]

    @property
    def moments(self) -> list[Tensor]:
        sides = [side for rotation in self._rotations for side in rotation.sides]
        return [*super().moments, *(side.basis for side in sides), *(side.covariance for side in sides)]

    def refresh(self) -> None:
        """Call it after the first step, and then every few.

        Adam's second moments stay as they are: eigenvectors come sorted, so each keeps about its place.
        """
        for rotation in self._rotations:
            momentum = rotation.within(self.mean)
            unrotated = rotation.rotate_back(momentum)
            for side in rotation.sides:
                side.refresh()
            momentum.copy_(rotation.rotate(unrotated))
            if self.count == 1:  # the first step had no basis, and its large moments would linger in every direction
                gradient = momentum / (1 - BETAS[0])
                rotation.within(self.square).copy_((1 - BETAS[1]) * gradient.square())

    def _descend(self) -> None:
        for rotation, gradient in zip(self._rotations, self._gradients, strict=True):
            rotation.observe(gradient)
            gradient.copy_(rotation.rotate(gradient))
        self._adam(self._change.zero_())
        for rotation, change in zip(self._rotations, self._changes, strict=True):
            torch.mul(rotation.rotate_back(change), SPEED, out=change)
        self.weights.add_(self._change)
