"""`Policy.act` as one function of tensors, and its file."""

import logging
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from steadydream.behavior.agent import Agent
from steadydream.envs.masks import MaskReader
from steadydream.envs.tree import Leaf, Path, walk
from steadydream.errors import RunError, UsageError, explain
from steadydream.exporting.codecs import (
    check_finite,
    decode_action,
    dtype_of,
    encode_observation,
    fill_empty_choices,
    observed_mask,
)
from steadydream.fusion import fixed_shapes
from steadydream.records import Rows, State


class PolicyGraph(nn.Module):
    """From the observation's leaves, the state and any mask, to the action's leaves and the next state.

    A state holds the model's, then the last action and for how many steps it has been sent. An observation with a
    non-finite value is skipped: the model's state stays, and the action follows from that state.
    """

    def __init__(self, agent: Agent, masks_observed: bool | None = False) -> None:
        """`masks_observed` is the checkpoint's. If it is None, the mask input is optional."""
        super().__init__()
        self.agent, (observation, action) = agent.requires_grad_(False), agent.spaces
        self.leaves = {path: leaf for path, leaf in walk(observation.space) if isinstance(leaf, Leaf)}
        self.masks = MaskReader(observation.space, action, agent.config.action_masks is not False)
        needs_mask = agent.world.mask_head is not None or bool(masks_observed)
        self.takes_mask = self.masks.enabled and self.masks.path is None and (needs_mask or masks_observed is None)
        self.is_mask_optional = self.takes_mask and not needs_mask
        self.sizes = [*(each.shape[-1] for each in agent.world.rssm.initial(1)), action.size, 1]

    def examples(self) -> dict[str, Tensor]:
        """The inputs by name, for a batch of two."""
        inputs = {
            _name("observation", path): torch.zeros(2, *(leaf.shape or ()), dtype=dtype_of(leaf))
            for path, leaf in self.leaves.items()
        }
        mask = {"mask": torch.ones(2, len(self.masks.all_legal), dtype=torch.int8)} if self.takes_mask else {}
        return inputs | {"state": torch.zeros(2, sum(self.sizes))} | mask

    def output_names(self) -> list[str]:
        return [*(_name("action", path) for path, _ in walk(self.agent.spaces.action.space)), "next_state"]

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        agent, (observation, codec), repeat = self.agent, self.agent.spaces, self.agent.config.action_repeat
        leaves, memory = dict(zip(self.leaves, inputs, strict=False)), inputs[len(self.leaves)]
        *before, last, held = memory.split(self.sizes, -1)
        legal = inputs[-1].float() > 0 if self.takes_mask else None
        if self.masks.enabled and self.masks.path is not None:
            legal = observed_mask(observation, self.masks, leaves)
        if legal is not None:
            legal = fill_empty_choices(codec, legal)
        vector, image = encode_observation(observation, leaves, memory)
        first, is_finite = held[:, 0] == 0, check_finite(leaves, held)
        state = agent.perceive(State(*before), Rows(vector, image, last, held, first, first, first), False).state
        state = State(*(torch.where(is_finite, new, old) for new, old in zip(state, before, strict=True)))
        action = agent.actor(state.features(), False, legal).action
        after = torch.cat([*state, action, torch.where(is_finite, 1.0, held)], -1)
        if repeat > 1:
            goes_on = (held > 0) & (held < repeat)
            if legal is not None:
                goes_on = goes_on & ((last[:, codec.continuous :] * ~legal).sum(-1, keepdim=True) == 0)
            after = torch.where(goes_on, torch.cat([*before, last, held + 1], -1), after)
            action = after.split(self.sizes, -1)[-2]
        after = torch.where(is_finite | (held > 0), after, memory)
        return *decode_action(codec, action), after


def to_onnx(agent: Agent, masks_observed: bool | None = False) -> bytes:
    if not find_spec("onnxscript"):
        raise UsageError("export needs the onnx extra: pip install 'steadydream[onnx]'")
    graph = PolicyGraph(agent, masks_observed).eval()
    inputs, log = graph.examples(), logging.getLogger("torch.onnx")
    batch, level = torch.export.Dim("batch"), log.level
    log.setLevel(logging.ERROR)  # it remarks on libraries that we do not use
    try:
        with fixed_shapes(), warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                graph,
                (list(inputs.values()),),
                input_names=list(inputs),
                output_names=graph.output_names(),
                dynamic_shapes=([{0: batch} for _ in inputs],),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:  # a user's own core may do what ONNX cannot
        raise RunError(f"the policy cannot be exported: {explain(error.__cause__ or error)}") from error
    finally:
        log.setLevel(level)
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # these hold stack traces, with the paths of this machine
        del node.metadata_props[:]
    if graph.is_mask_optional:
        _make_mask_optional(model.graph, len(graph.masks.all_legal))
    return bytes(model.SerializeToString())


def _make_mask_optional(graph: Any, size: int) -> None:
    """Give the last input ONNX's optional type. If it is omitted, all `size` values are legal."""
    from onnx import TensorProto, helper

    def make_branch(*nodes: Any) -> Any:
        output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.INT8, None)
        return helper.make_graph(nodes, output.name, [], [output])

    for node in graph.node:
        node.input[:] = ["mask_or_ones" if name == "mask" else name for name in node.input]
    graph.input[-1].type.CopyFrom(helper.make_optional_type_proto(graph.input[-1].type))
    one = helper.make_tensor("one", TensorProto.INT8, [1], [1])
    branches = {
        "then_branch": make_branch(helper.make_node("OptionalGetElement", ["mask"], ["given_mask"])),
        "else_branch": make_branch(
            helper.make_node("Shape", ["state"], ["mask_rows"], end=1),
            helper.make_node("Constant", [], ["mask_columns"], value_ints=[size]),
            helper.make_node("Concat", ["mask_rows", "mask_columns"], ["mask_shape"], axis=0),
            helper.make_node("ConstantOfShape", ["mask_shape"], ["default_mask"], value=one),
        ),
    }
    graph.node.insert(0, helper.make_node("If", ["has_mask"], ["mask_or_ones"], **branches))
    graph.node.insert(0, helper.make_node("OptionalHasElement", ["mask"], ["has_mask"]))


def _name(role: str, path: Path) -> str:
    return ".".join([role, *map(str, path)])
