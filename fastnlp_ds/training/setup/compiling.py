"""torch.compile for a model's repeated blocks, one by one, so that ZeRO's hooks stay outside the graphs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch._functorch import config as autograd_config
from torch.fx.experimental import _config as shapes

from fastnlp_ds import messages, overrides
from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.distributed.job import in_user_code
from fastnlp_ds.hf.caches import check_caches, without_caches
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.tensors import SavedTensor, raw, uncompiled
from fastnlp_ds.training import draws
from fastnlp_ds.training.setup.activation_checkpointing import repeated_layers
from fastnlp_ds.zero.stage3.gathering import stop_watching_parameters

_MOST_GRAPHS = 64  # of one function. Transformers' decorators share theirs among all kinds of modules


def find_blocks(model: nn.Module, accelerator: Accelerator) -> list[nn.Module]:
    """The blocks to compile. Raises if there are none, or no compiler."""
    blocks = list(dict.fromkeys(repeated_layers(model)))
    holders = dict[nn.Parameter, set[nn.Module]]()
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders.setdefault(parameter, set()).add(module)
    # Stage 3 gathers and reduces a compiled block's weights as one, so no other module may hold them.
    outside = {b: [m for p in b.parameters() for m in holders[p].difference(b.modules())] for b in blocks}
    blocks = [block for block in blocks if list(block.parameters()) and not outside[block]]
    if not blocks:
        raise ValueError(
            "compile=True compiles the layers of one class in a ModuleList or Sequential, each with weights of its "
            "own, and this model has none. Put its blocks into one, or leave compile out."
        )
    if missing := accelerator.missing_compiler():
        raise ValueError(f"compile=True needs {missing}. Install it, or leave compile out: nothing else needs it.")
    return blocks


def check_users(model: nn.Module) -> None:
    """Raise if stage 3 would meet torch.compile's wrapper, which passes DeepSpeed's attributes on to its module."""
    if paths := [path or "The model" for path, m in model.named_modules() if isinstance(m, OptimizedModule)]:
        raise ValueError(
            f"{messages.some(paths)} is wrapped by torch.compile, which cannot trace ZeRO stage 3. Leave it unwrapped, "
            f"and pass deepspeed_kwargs={{'compile': True}}, which compiles the blocks one by one."
        )


def apply(block: nn.Module, backend: str, *, shards_weights: bool) -> None:
    """Have a block compiled for training. Its class and state dict stay the same."""
    for module in block.modules():
        if isinstance(module, SpreadLayer):
            _Eager(module)
    # A graph that overwrites what it has saved cannot be run backward twice. Backward reads this too, so it stays off.
    autograd_config.donated_buffer = False
    _Compiled(block, backend, shards_weights=shards_weights)


class _Eager(overrides.Forward):
    """A forward that is left out of any graph, since a traced exchange would lose its gradient."""

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class _Compiled(overrides.Forward):
    """A block's forward, compiled for any batch size and length. Without gradients it runs as it did."""

    def __init__(self, block: nn.Module, backend: str, *, shards_weights: bool) -> None:
        super().__init__(block)
        self._compiled = torch.compile(self.__wrapped__, backend=backend, dynamic=True)
        self._shards_weights = shards_weights

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        check_caches(self.module, args, kwargs, "Run it under torch.no_grad(), or leave compile out.")
        # Each layer's place in a cache would be compiled in.
        if (
            not torch.is_grad_enabled()
            or in_user_code()
            or (given := without_caches(self.module, args, kwargs)) is None
        ):
            return self.__wrapped__(*args, **kwargs)
        with ExitStack() as stack:
            stack.enter_context(draws.unwatched())
            # Or sizes that are equal by chance would count as one.
            stack.enter_context(shapes.patch(use_duck_shape=False))  # type: ignore[attr-defined]
            # Blocks share their graphs, and one may have a hook that another lacks.
            stack.enter_context(
                torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, skip_nnmodule_hook_guards=False)
            )
            if self._shards_weights:
                stop_watching_parameters(self.module)
                stack.enter_context(_saving_no_weights(self.module))
            return self._compiled(*given[0], **given[1])


@contextmanager
def _saving_no_weights(block: nn.Module) -> Iterator[None]:
    """A graph keeps views of its weights for backward, and so what stage 3 would free. Note their places instead."""
    weights: dict[int, list[nn.Parameter]] = {}
    with raw():
        for parameter in block.parameters():
            weights.setdefault(parameter.untyped_storage().data_ptr(), []).append(parameter)
    others: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)

    def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        with raw():
            has_storage = tensor.layout is torch.strided and tensor.numel()
            address = tensor.untyped_storage().data_ptr() if has_storage else -1
            for parameter in weights.get(address, ()):
                offset = int(tensor.storage_offset() - parameter.storage_offset())
                if 0 <= offset < parameter.numel() and tensor.dtype == parameter.dtype:
                    return functools.partial(_view, parameter, tensor.shape, tensor.stride(), offset)
        return (
            functools.partial(others[1], others[0](tensor))
            if others
            else SavedTensor(tensor.detach(), tensor._version).value
        )

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        yield


def _view(parameter: nn.Parameter, shape: torch.Size, stride: tuple[int, ...], offset: int) -> torch.Tensor:
    with raw():
        return parameter.detach().as_strided(shape, stride, parameter.storage_offset() + offset)


def switch_off_users(model: nn.Module, *, warn: bool) -> list[Callable[[], Any]]:
    """Run what the user has compiled as it was written, and return the functions that undo that."""
    undo: list[Callable[[], Any]] = []
    for module in model.modules():
        own = vars(module)
        plain = dict[str, Any]()
        if isinstance(module, OptimizedModule):
            plain["forward"] = module._orig_mod.__call__
        elif original := getattr(own.get("forward"), "_torchdynamo_orig_callable", None):
            plain["forward"] = original
        plain |= {"_compiled_call_impl": None} if own.get("_compiled_call_impl") else {}
        undo += [functools.partial(own.update, {name: own[name] for name in plain})] if plain else []
        own.update(plain)
    if undo and warn:
        messages.warn(
            "The model was compiled with torch.compile, which cannot trace the gathering or splitting of weights, so "
            "it runs uncompiled. Pass deepspeed_kwargs={'compile': True}, which compiles its blocks one by one."
        )
    return undo
