"""The layers that every network here is made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Dense(nn.Module):
    """Linear, LayerNorm, SiLU. LayerNorm stands in for DreamerV3's RMSNorm, which has no fused CPU kernel."""

    def __init__(self, inputs: int, units: int, norm: bool = True) -> None:
        super().__init__()
        linear = nn.Linear(inputs, units)
        self.weight, self.bias, self.norm = linear.weight, linear.bias, norm
        if norm:
            self.gain, self.shift = nn.Parameter(torch.ones(units)), nn.Parameter(torch.zeros(units))

    def forward(self, x: Tensor) -> Tensor:
        x = F.linear(x, self.weight, self.bias)
        return F.silu(torch.layer_norm(x, x.shape[-1:], self.gain, self.shift, 1e-3) if self.norm else x)


class MLP(nn.Module):
    """Hidden layers, then a linear output whose initial weights are multiplied by `scale`."""

    def __init__(
        self, inputs: int, units: int, layers: int, outputs: int, scale: float = 1.0, norm: bool = True
    ) -> None:
        super().__init__()
        self.hidden = hidden(inputs, units, layers, norm)
        self.output = nn.Linear(units if layers else inputs, outputs)
        with torch.no_grad():
            self.output.weight.mul_(scale)
            self.output.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        """The result has the weights' precision, even if the layers ran in a lower one."""
        for layer in self.hidden:
            x = layer.forward(x)  # for layers this small, calling the module costs a tenth more
        output = self.output
        return output.forward(x).to(output.bias.dtype)


def for_products(x: Tensor) -> Tensor:
    """`x` in the precision that layers run in. Autocast would convert it again for each layer that reads it."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [each for each in module.parameters() if each.requires_grad]


def hidden(inputs: int, units: int, layers: int, norm: bool = True) -> nn.Sequential:
    return nn.Sequential(*(Dense(units if index else inputs, units, norm) for index in range(layers)))
