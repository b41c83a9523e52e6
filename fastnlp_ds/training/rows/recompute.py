"""Running a chunk of rows, or a block, so that it keeps only its inputs, and runs again during backward."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from fastnlp_ds import overrides
from fastnlp_ds.authorship import OURS, is_users_hook, package_of
from fastnlp_ds.devices import malloc, randomness
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.parallel import batch_group
from fastnlp_ds.training.trial.snapshot import Snapshot
from fastnlp_ds.zero import attributes
from fastnlp_ds.zero.stage3 import chunks

_LARGEST_CHANGING_BUFFER = 2**16  # statistics are vectors; larger buffers are masks and tables, too costly to copy
_in_chunk = ContextVar("in_chunk", default=False)


def run(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    """Return `forward(*args, **kwargs)`, and keep nothing for backward but the arguments.

    Backward calls `forward` again, with the random state and autocast of the first call, and with the buffers, modes
    and frozen weights that `module` had then. Without gradients this is a plain call.

    :param forward: the module's forward, or a function that uses the module. It enters any other context that it needs
        by itself, since none of the caller's is in place during backward. It must be given no cache of keys and values.

    At stage 3 all ranks must make the same number of calls, and send a gradient into each, if only zeros. Weights and
    gradients then stay sharded. At stage 2 the ranks need not, and each holds the module's whole gradient.
    """
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    gathering = chunks.gathering_of(module)
    repeatable = _as_now(module, forward)

    def chunk(*args: Any, **kwargs: Any) -> Any:
        torch.clear_autocast_cache()  # chunks that shared a weight's cast would sum their gradients in 16 bits
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            if device.type == CPU:
                with_backward = ExitStack()
                with_backward.enter_context(malloc.returning_freed_memory())
                if torch._C._current_graph_task_id() >= 0:  # the gradients would leave the same gaps
                    torch.autograd.Variable._execution_engine.queue_callback(with_backward.close)
                else:
                    stack.push(with_backward)
            if gathering:
                stack.enter_context(chunks.saving_weights_themselves())
            return repeatable(*args, **kwargs)

    on_device = torch.empty(0, device=device)  # tells torch whose autocast to restore
    call = functools.partial(RepeatableCall(module, chunk, args, kwargs, device).run, on_device)
    return chunks.reducing_its_gradients(gathering, call) if gathering else call()


def _as_now(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` as part of a chunk, with the modes, the frozen weights and the group of ranks that there are now."""
    group = batch_group.running()
    modes = {inner: inner.training for inner in module.modules()}
    is_trained = {parameter: parameter.requires_grad for parameter in module.parameters()}

    def call(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.callback(_in_chunk.reset, _in_chunk.set(True))
            stack.enter_context(batch_group.resumed(group))
            stack.enter_context(attributes.requiring_grad(is_trained))
            for inner, mode in modes.items():
                if inner.training != mode:
                    stack.enter_context(overrides.attribute(inner, "training", mode))
            return forward(*args, **kwargs)

    return call


def is_replaying() -> bool:
    """Whether backward is running a chunk again. Its results are then dropped, and only what it saves counts."""
    return _in_chunk.get() and torch._C._current_graph_task_id() >= 0


class RepeatableCall:
    """One call of a block. Run again, it has the same inputs, buffers, hooks and random state, and leaves no trace."""

    def __init__(
        self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, device: torch.device
    ) -> None:
        self._block = block
        self._is_in_chunk = _in_chunk.get()
        self._forward = _as_now(block, forward) if self._is_in_chunk else forward
        self._device = device
        self._given: Any = args, kwargs
        self._leaves, self._structure = tree_flatten(self._given)  # the caller may go on to change a list
        self._versions = _count_edits(self._leaves)
        self._places: dict[int, int] = {}  # of the leaves that the checkpoint keeps, among its arguments
        self._random = randomness.capture(device)
        modules = list(block.modules())
        self._hooks = [_Hooks(module) for module in modules if module._forward_pre_hooks or module._forward_hooks]
        self._buffers = [
            (module._buffers, name, buffer.clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.numel() <= _LARGEST_CHANGING_BUFFER
        ]

    def run(self, *others: torch.Tensor) -> Any:
        """Make the call under a checkpoint, which also gets the `others`.

        Within a chunk it lets go of its inputs, since the chunk's replay makes them again.
        """
        numbers: dict[int, int] = {}
        tensors: list[torch.Tensor] = []
        for at, leaf in enumerate(self._leaves if self._is_in_chunk else ()):
            if type(leaf) is torch.Tensor and not leaf.is_inference():
                if id(leaf) not in numbers:  # attention takes another path if its query is its key
                    numbers[id(leaf)] = len(tensors)
                    tensors.append(leaf)
                self._places[at] = numbers[id(leaf)]
                self._leaves[at] = None
        return checkpoint(self._call, *tensors, *others, use_reentrant=False, preserve_rng_state=False)

    def _call(self, *tensors: torch.Tensor) -> Any:
        if self._given is not None:
            args, kwargs = self._given
            self._given = None
            return self._forward(*args, **kwargs)
        leaves = [tensors[self._places[at]] if at in self._places else leaf for at, leaf in enumerate(self._leaves)]
        if any(now > then for now, then in zip(_count_edits(leaves), self._versions, strict=True)):
            raise RuntimeError(
                f"An input of {type(self._block).__name__} was changed in place, so activation_checkpointing or "
                f"micro_batch_size cannot run it again. Write `h = h + block(h)` for `h += block(h)`, and begin the "
                f"block with inplace=False."
            )
        args, kwargs = tree_unflatten(leaves, self._structure)
        current = [table[name] for table, name, _ in self._buffers]
        try:
            for table, name, earlier in self._buffers:
                table[name] = earlier.clone()
            with randomness.preserved(self._device), _putting_back(self._hooks):
                randomness.restore(self._random, self._device)
                return self._forward(*args, **kwargs)
        finally:
            for (table, name, _), buffer in zip(self._buffers, current, strict=True):
                table[name] = buffer


class _Hooks:
    """The forward hooks that a module has now. peft gives some adapters their inputs by hooks that last one pass."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.before = dict(module._forward_pre_hooks)
        self.after = dict(module._forward_hooks)
        self.with_kwargs = {*module._forward_pre_hooks_with_kwargs, *module._forward_hooks_with_kwargs}


@contextmanager
def _putting_back(noted: list[_Hooks]) -> Iterator[None]:
    """Register the hooks that have gone since, for a block. Whatever the user's ones record in it is undone."""
    users = []
    with ExitStack() as stack:
        for each in noted:
            module = each.module
            for then, now, register in (
                (each.before, module._forward_pre_hooks, module.register_forward_pre_hook),
                (each.after, module._forward_hooks, module.register_forward_hook),
            ):
                for key, hook in then.items():
                    if key not in now and package_of(hook) not in (OURS, "deepspeed"):
                        stack.enter_context(register(hook, with_kwargs=key in each.with_kwargs))
                        users += [hook] if is_users_hook(hook) else []
        if users:
            stack.enter_context(Snapshot(users).undoing())
        yield


def _count_edits(leaves: list[Any]) -> list[int]:
    return [leaf._version for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_inference()]
