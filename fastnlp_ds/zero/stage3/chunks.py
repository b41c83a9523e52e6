"""Keeping stage 3's weights and gradients sharded while backward replays a batch chunk by chunk.

Left alone, a replay keeps every weight that it has gathered, and autograd sums a parameter's gradients of all chunks
before it hands them over. That is the whole model twice on each rank.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, Node

from fastnlp_ds import overrides
from fastnlp_ds.tensors import tensors_in

_Edge = tuple[Node, int]  # a node, and which of its results is a parameter's gradient


def gathering_of(module: nn.Module) -> Any:
    """What gathers a module's weights, if they are sharded and a pass of the engine's is running."""
    found = next((vars(p)["ds_gathering"] for p in module.parameters() if "ds_gathering" in vars(p)), None)
    return found if found and found.is_in_pass and not found.is_on_trial else None


def saving_weights_themselves() -> AbstractContextManager[None]:
    """A block within a checkpoint, in which backward gets a weight from its parameter, and not from the replay."""
    their_pack, their_unpack = torch._C._autograd._top_saved_tensors_default_hooks(False)

    def pack(tensor: torch.Tensor) -> Any:
        return tensor if "ds_gathering" in vars(tensor) else their_pack(tensor)

    def unpack(packed: Any) -> Any:
        return packed if isinstance(packed, nn.Parameter) else their_unpack(packed)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def reducing_its_gradients(gathering: Any, run: Callable[[], Any]) -> Any:
    """Run a chunk, whose backward pass will hand each parameter its gradient without waiting for other chunks."""
    start = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    with overrides.attribute(gathering, "chunk", object()):
        outputs = run()
    for accumulator, edges in _edges_to_weights(outputs, start).items():
        last = min((node for node, _ in edges), key=lambda node: node._sequence_nr())  # backward takes it last
        if (next_use := gathering.chunk_uses.get(accumulator)) is not None:
            gradient = _EarlyGradient(accumulator, next_use)
            for node, at in edges:  # a node whose hook held the node itself would never be freed
                node.register_hook(functools.partial(gradient.take, at, None if node is last else last))
            last.register_hook(gradient.hand_over)
        gathering.chunk_uses[accumulator] = last
    return outputs


def _edges_to_weights(outputs: Any, start: int) -> dict[Node, list[_Edge]]:
    """The nodes that were made since `start` and give a sharded weight a gradient, by that weight's own node."""
    found: dict[Node, list[_Edge]] = {}
    seen = set()
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(outputs) if tensor.grad_fn is not None]
    while waiting:
        node = waiting.pop()
        if node in seen or node._sequence_nr() < start:
            continue
        seen.add(node)
        for at, (earlier, _) in enumerate(node.next_functions):
            if not hasattr(earlier, "variable"):
                waiting += [] if earlier is None else [earlier]
            elif "ds_gathering" in vars(earlier.variable):
                found.setdefault(earlier, []).append((node, at))
    return found


class _EarlyGradient:
    """Takes one chunk's gradient of one weight out of the graph, and gives it to the weight in a pass of its own.

    The chunk that backward reaches last leaves its own in the graph, since the weight's hooks expect one from there.
    So does every chunk under torch.autograd.grad.

    :param next_use: the node by which the next chunk in backward's order reaches this weight.
    """

    def __init__(self, accumulator: Node, next_use: Node) -> None:
        self._accumulator = accumulator
        self._next_use = next_use
        self._sum: torch.Tensor | None = None
        self._finished_pass = -1

    def take(self, at: int, last: Node | None, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
        """A hook on each node that uses the weight. All but the `last` know that one."""
        will_run = torch._C._will_engine_execute_node
        if gradients[at] is None or torch.is_grad_enabled() or not torch.autograd._is_checkpoint_valid():
            return None
        if not will_run(self._next_use) or (last is not None and not will_run(last)):
            return None
        if self._finished_pass == torch._C._current_graph_task_id():  # the host's nodes and a card's keep no order
            return None
        self._sum = gradients[at] if self._sum is None else self._sum + gradients[at]
        return *gradients[:at], None, *gradients[at + 1 :]

    def hand_over(self, *_: Any) -> None:
        """A hook on the last node."""
        self._finished_pass = torch._C._current_graph_task_id()
        gradient = self._sum
        self._sum = None
        if gradient is not None:
            torch.autograd.backward(GradientEdge(self._accumulator, 0), gradient)
