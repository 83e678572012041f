"""Cores as a user would write them."""

import torch
from torch import nn

from steadydream import Transition, WithEnsemble


class Minimal(Transition):
    def __init__(self, state_size, input_size):
        super().__init__(state_size, input_size)
        self.cell = nn.GRUCell(input_size, state_size)

    def step(self, state, inputs):
        return self.cell(inputs, state)


class CuriousMinimal(WithEnsemble, Minimal):
    pass


class Reservoir(Transition):
    """A frozen weight, a constructor that needs real values, dropout, an attribute named gate, and its own figures."""

    loss_scales = {"size": 0.25}  # noqa: RUF012

    def __init__(self, state_size, input_size):
        super().__init__(state_size, input_size)
        matrix = torch.randn(state_size, state_size)
        self.fixed = nn.Parameter(0.9 * matrix / torch.linalg.eigvals(matrix).abs().max().item(), requires_grad=False)
        self.gate = nn.Sequential(nn.Dropout(0.5), nn.Linear(input_size, state_size))

    def step(self, state, inputs):
        return (state @ self.fixed + self.gate(inputs)).tanh()

    def own_losses(self, batch):
        return {"size": batch.result.state.square().mean()}

    def own_metrics(self, batch):
        return {"size": batch.result.state.square().mean()}

    def certificate(self, state, inputs):
        return {"radius": 0.9}
