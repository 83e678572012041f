"""Tries a user's core on made-up steps, so that a mistake in it is named before a run starts."""

import copy
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from steadydream.config import Config
from steadydream.errors import UsageError, explain
from steadydream.modes import default_modes, forked_random, seeded
from steadydream.transition.base import Step, Transition, TransitionBatch
from steadydream.transition.contractive import ContractiveTransition
from steadydream.transition.cores import Core
from steadydream.transition.gated import GatedTransition

LENGTH, ROWS = 3, 5  # of the made-up sequences
CPU = torch.device("cpu")


class BrokenContract(Exception):
    pass


@default_modes()
def check_contract(
    kind: Core, config: Config, latent_size: int, action_size: int, taken: Collection[str], bfloat16: bool
) -> None:
    """`taken` holds the names of the caller's own losses."""
    with seeded(CPU, 0):
        with _trying(kind, "the constructor"):
            core, twin = (kind.from_config(config, latent_size, action_size) for _ in range(2))
            _check_attributes(core, config.model.state, latent_size + action_size)
        with _trying(kind, "copy.deepcopy"):
            copy.deepcopy(core)
        state, inputs = torch.rand(ROWS, core.state_size), torch.randn(LENGTH, ROWS, core.input_size)
        with _trying(kind, "step"):
            _check_step(core, state, inputs[0])
            _check_memory(core.eval(), twin.eval(), state, inputs[0])
        with _trying(kind, "scan"):
            _check_scan(core, state, inputs)
        with _trying(kind, "its losses and metrics"):
            _check_training(core.train(), state, inputs, latent_size, taken)
        with _trying(kind, "certificate"):
            values = core.certificate(state, inputs[0]).values()
            _require(all(isinstance(each, int | float) for each in values), "certificate must hold Python floats")
        if bfloat16:
            with _trying(kind, "bfloat16 (--precision float32 avoids that)"), torch.autocast("cpu", torch.bfloat16):
                core(state, inputs[0])
                core.scan(state, inputs, _resets())


@contextmanager
def _trying(kind: Core, part: str) -> Iterator[None]:
    try:
        yield
    except BrokenContract as error:
        raise UsageError(f"the core {kind.__name__} cannot be used: {error}") from None
    except Exception as error:  # the user's own code may raise anything
        raise UsageError(f"the core {kind.__name__} failed in {part}: {explain(error)}") from error


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise BrokenContract(otherwise)


def _check_attributes(core: Transition, state_size: int, input_size: int) -> None:
    sizes = getattr(core, "state_size", None), getattr(core, "input_size", None)
    _require(
        sizes == (state_size, input_size),
        f"its constructor must call super().__init__(state_size, input_size) with {state_size} and {input_size}",
    )
    _require(type(core).step is not Transition.step, "it must define step(self, state, inputs)")
    _require(type(core).forward is Transition.forward, "the agent does not call its forward. Put that work in step")
    for name, hook in {"losses": "own_losses", "metrics": "own_metrics"}.items():
        _require(name not in vars(type(core)), f"the agent does not call its {name}. Define {hook}(self, batch)")
    if isinstance(core, ContractiveTransition):
        for name in ("step", "nominal", "excursion"):
            _require(
                getattr(type(core), name, None) in (None, getattr(GatedTransition, name)),
                f"the agent does not call the {name} of this kind of core. Override bind_nominal, correction or alpha",
            )
    members = [*core.named_children(), *core.named_parameters(recurse=False), *core.named_buffers(recurse=False)]
    for name, _ in members:
        _require(not hasattr(type(core), name), f"self.{name} is hidden by a method of that name. Rename it")
    for name, weight in core.named_parameters():
        _require(not nn.parameter.is_lazy(weight), f"{name} is lazy. Give its size in the constructor")
        _require(weight.dtype == torch.float32, f"{name} is {weight.dtype}, and weights must be float32")


def _check_step(core: Transition, state: Tensor, inputs: Tensor) -> None:
    for rows in (ROWS, 1):  # the agent acts on one
        given = state[:rows].clone(), inputs[:rows].clone().requires_grad_().clone()
        terms = core.precompute(given[1])
        _require(isinstance(terms, tuple | list), "precompute must return a tuple of tensors")
        result = core.step(given[0], *terms)
        _require(isinstance(result, Tensor), f"step must return one tensor, not a {type(result).__name__}")
        shape = [rows, core.state_size]
        _require(list(result.shape) == shape, f"step must return the state's shape, {shape}, not {list(result.shape)}")
        _require(result.isfinite().all(), "step returns NaN or an infinite value")
        unchanged = torch.equal(given[0], state[:rows]) and torch.equal(given[1], inputs[:rows])
        _require(unchanged, "step changes its arguments in place")
        reaches = result.requires_grad and torch.autograd.grad(result.sum(), given[1], allow_unused=True)[0] is not None
        _require(reaches, "no gradient passes from the result of step to its inputs")
    _require(core(0 * state, 0 * inputs).state.isfinite().all(), "step is not finite at zero, where episodes start")


def _check_memory(core: Transition, twin: Transition, state: Tensor, inputs: Tensor) -> None:
    """All that a step depends on must be in its own row of the arguments, or in what a checkpoint saves."""

    def result(core: Transition, state: Tensor = state, inputs: Tensor = inputs) -> Tensor:
        with forked_random(CPU):
            return core(state, inputs).state

    first = result(core)
    _require(_close(first, result(core)), "step remembers earlier calls. All of its memory must be in the state")
    others = (torch.arange(ROWS) > 0).unsqueeze(-1)
    moved = result(core, state + others, inputs + others)
    _require(_close(first[0], moved[0]), "step mixes the rows of a batch, which belong to different episodes")
    twin.load_state_dict(core.state_dict())
    _require(
        _close(first, result(twin)),
        "it holds random values that a checkpoint would lose. Make each an nn.Parameter, use register_buffer, "
        "or put a list of layers in an nn.ModuleList",
    )


def _check_scan(core: Transition, state: Tensor, inputs: Tensor) -> None:
    reset = _resets()
    with forked_random(CPU):
        own = core.scan(state, inputs, reset)
    with forked_random(CPU):
        stepped = Transition.scan(core, state, inputs, reset)
    _require(isinstance(own, Step), "scan must return a steadydream.Step, such as Step.ungated(states)")
    _require(
        _close(own.state, stepped.state), "scan does not agree with a loop over step that clears the state at resets"
    )
    _require(own.state.requires_grad == stepped.state.requires_grad, "no gradient passes through scan")
    _require(
        _close(own.uncertainty, stepped.uncertainty), "its scan leaves out the ensemble. Define it in a base class"
    )


def _check_training(core: Transition, state: Tensor, inputs: Tensor, target_size: int, taken: Collection[str]) -> None:
    result, valid = core.scan(state, inputs, _resets()), torch.ones(LENGTH, ROWS, dtype=torch.bool)
    batch = TransitionBatch(
        state=torch.cat([state[None], result.state[:-1]]).detach(),
        inputs=inputs,
        result=result,
        error=lambda guess: guess.square().sum(-1),
        anchor=1.0,
        valid=valid,
        held_out=~valid,
        target=torch.randn(LENGTH, ROWS, target_size),
    )
    losses = core.own_losses(batch)
    for hook, values in {"own_losses": losses, "own_metrics": core.own_metrics(batch)}.items():
        _require(isinstance(values, dict), f"{hook} must return a dict of names and tensors")
        for name, value in values.items():
            _require(re.fullmatch(r"(gate/)?\w+", str(name)), f"{hook} has {name!r}, but a name must be one word")
            is_scalar = isinstance(value, Tensor) and value.is_floating_point() and not value.dim()
            _require(is_scalar, f"{name} of {hook} must be a float tensor of one number, such as a mean")
    for name, loss in losses.items():
        _require(name not in taken, f"the agent has a loss named {name} already")
        _require(loss.isfinite(), f"its loss {name} is {loss.item()}")
        _require(loss.requires_grad or not loss, f"its loss {name} has no gradient. Only batch.result carries one")
    advice = "If you override own_losses, include super().own_losses(batch)"
    for name in core.loss_scales:
        _require(name in losses, f"loss_scales has {name!r}, which own_losses does not return. {advice}")
    sum(losses.values(), result.state.sum()).backward()
    for name, weight in core.named_parameters():
        _require(weight.grad is not None or not weight.requires_grad, f"no step and no loss trains {name}. {advice}")


def _resets() -> Tensor:
    return torch.eye(LENGTH, ROWS, dtype=torch.bool)


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), atol=1e-4)
