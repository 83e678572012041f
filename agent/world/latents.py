"""The two distributions of learned latents. Each is described by a flat vector of raw network outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadydream.maths import mixed_softmax, one_hot_argmax, straight_through

LEAST_EXTENT, EXTENTS_IN_REACH = 3.0, 3


class Learned(nn.Module):
    def __init__(self, size: int, raw_size: int, free_nats: float) -> None:
        super().__init__()
        self.size, self.posterior_size, self.prior_size, self.free_nats = size, raw_size, raw_size, free_nats

    def sample(self, raw: Tensor) -> Tensor:
        raise NotImplementedError

    def mode(self, raw: Tensor) -> Tensor:
        raise NotImplementedError

    def kl(self, raw_p: Tensor, raw_q: Tensor) -> Tensor:
        raise NotImplementedError

    def observe(self, posterior: Tensor, sample: bool) -> Tensor:
        return self.sample(posterior) if sample else self.mode(posterior)

    def loss(self, posterior: Tensor, prior: Tensor) -> Tensor:
        return self.kl(posterior, prior).clamp_min(self.free_nats)


class Gaussian(Learned):
    extent: Tensor  # the largest entry of any s that was trained on

    def __init__(self, latents: int, min_std: float, free_nats: float = 0.0) -> None:
        super().__init__(latents, 2 * latents, free_nats)
        self.min_std = min_std
        self.register_buffer("extent", torch.tensor(LEAST_EXTENT))

    def mean(self, raw: Tensor) -> Tensor:
        return raw[..., : self.size]

    mode = mean

    def imagine(self, prior: Tensor, sample: bool) -> Tensor:
        bound = self.bound()
        return self.observe(prior, sample).clamp(-bound, bound)

    def bound(self) -> Tensor:
        return EXTENTS_IN_REACH * self.extent

    def sample(self, raw: Tensor) -> Tensor:
        mean, std = self._moments(raw)
        return torch.addcmul(mean, std, torch.randn_like(std))

    def kl(self, raw_p: Tensor, raw_q: Tensor) -> Tensor:
        (mean_p, std_p), (mean_q, std_q) = self._moments(raw_p), self._moments(raw_q)
        ratio = (std_p / std_q).square()
        return 0.5 * (ratio + ((mean_p - mean_q) / std_q).square() - 1 - ratio.log()).sum(-1)

    def prior(self, previous: Tensor, output: Tensor) -> Tensor:
        """The network need only learn how the mean moves."""
        return output + F.pad(previous, (0, self.size))

    @torch.no_grad()
    def start_prior(self, output: nn.Linear) -> None:
        output.bias[-self.size :] = -1

    @torch.no_grad()
    def start_as_copy(self, posterior: nn.Linear, decoder: nn.Linear | None, vector: int) -> None:
        """Begin with s as a sharp copy of the vector, which is the posterior's last input and the decoder's output."""
        posterior.bias[self.size :] = -3
        blocks = []
        if vector:
            posterior.weight.mul_(0.1)
            blocks.append(posterior.weight[: self.size, -vector:])
        if decoder:
            decoder.weight.mul_(0.1)
            blocks.append(decoder.weight[:, -self.size :])
        for block in blocks:
            block.zero_().diagonal().fill_(1)

    def _moments(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = raw.chunk(2, -1)
        return mean, F.softplus(spread.contiguous()) + self.min_std


class Categorical(Learned):
    """One-hot variables with straight-through gradients, mixed with a little uniform noise to keep the KL finite.

    The layout is [classes, variables]: a softmax along a short last axis is ten times slower on a CPU.
    """

    def __init__(self, latents: int, classes: int, free_nats: float = 0.0) -> None:
        super().__init__(latents * classes, latents * classes, free_nats)
        self.classes = classes

    def mean(self, raw: Tensor) -> Tensor:
        return self._probs(raw).flatten(-2)

    def mode(self, raw: Tensor) -> Tensor:
        return one_hot_argmax(self._probs(raw).mT).mT.flatten(-2)

    def sample(self, raw: Tensor) -> Tensor:
        probs = self._probs(raw)
        edges = probs.detach().cumsum(-2)[..., :-1, :]
        picks = (edges < torch.rand_like(probs[..., :1, :])).sum(-2, keepdim=True)
        return straight_through(torch.zeros_like(probs).scatter_(-2, picks, 1.0), probs).flatten(-2)

    def kl(self, raw_p: Tensor, raw_q: Tensor) -> Tensor:
        p, q = self._probs(raw_p), self._probs(raw_q)
        return (p * (p / q).log()).sum((-2, -1))

    def prior(self, previous: Tensor, output: Tensor) -> Tensor:
        return output

    def imagine(self, prior: Tensor, sample: bool) -> Tensor:
        return self.observe(prior, sample)

    def bound(self) -> Tensor:
        return torch.ones(())

    def _probs(self, raw: Tensor) -> Tensor:
        return mixed_softmax(raw.unflatten(-1, (self.classes, -1)), -2)
