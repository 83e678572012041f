"""Two ways to what the model does not know: probes that leave the actor alone, and a bonus that trains it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from steadydream.behavior.actor import Actor
from steadydream.behavior.agent import Agent
from steadydream.records import Rows, State

CANDIDATES, NEIGHBOURS = 64, 8
LIMIT_ODDS = 1.5  # a third of the random continuous actions lie at a limit, where a plant moves farthest
MOST_SHORTFALL = 8  # of a probe's return below the median, in gaps from the median to the upper quartile
SLIP_SHARE = 0.2


def held_actions(actor: Actor, length: int, count: int, device: torch.device) -> Tensor:
    """Random encoded actions [length, count, A]. Each sequence holds them for a time of its own, log-uniform."""
    shape = length, count
    continuous = (LIMIT_ODDS * (2 * torch.rand(*shape, actor.continuous, device=device) - 1)).clamp(-1, 1)
    choices = [F.one_hot(torch.randint(size, shape, device=device), size).float() for size in actor.choices]
    switches = torch.rand(shape, device=device) < (2.0 * length) ** -torch.rand(count, device=device)
    since = (switches * torch.arange(length, device=device)[:, None]).cummax(0).values
    return torch.cat([continuous, *choices], -1).take_along_dim(since.unsqueeze(-1), 0)


def choose_probe(agent: Agent, state: State, candidates: Tensor, seen: Rows) -> Tensor:
    """Of the action sequences [H, N, A] from one state, that which the model expects to go farthest from the `seen`.

    One that it expects to end in disaster, beside the others, is never chosen.
    """
    world = agent.world
    features = world.rssm.predict(State(*(part.expand(candidates.shape[1], -1) for part in state)), candidates)
    reward, continues = world.outcome(features, candidates)
    alive = F.pad(continues, (0, 0, 1, 0), value=1.0).cumprod(0)
    known = world.rssm.stochastic.mean(world.encode(world.encoder.scale(seen))).flatten(0, -2)
    distances = torch.cdist(features[..., -known.shape[-1] :], known)
    novelty = (alive[:-1] * distances.topk(NEIGHBOURS, largest=False).values.mean(-1)).sum(0)
    returns = (alive[:-1] * reward).sum(0) + alive[-1] * agent.estimate_value(features[-1])
    median, upper = returns.quantile(returns.new_tensor([0.5, 0.75]))
    disaster = returns < median - MOST_SHORTFALL * (upper - median) - 1
    return candidates[:, novelty.masked_fill(disaster, -1).argmax()]


def with_slips(actor: Actor, probe: Tensor) -> Tensor:
    """The actions [H, A], with some of their discrete choices made at random.

    The model judges an untried move by its like elsewhere, so it takes a goal beside a cliff for more cliff.
    """
    slips = torch.rand(len(probe), 1, device=probe.device) < SLIP_SHARE
    discrete = torch.arange(probe.shape[1], device=probe.device) >= actor.continuous
    return torch.where(slips & discrete, held_actions(actor, 1, len(probe), probe.device)[0], probe)
