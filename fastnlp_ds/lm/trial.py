"""Finding out, on a few tokens, whether a model may be packed, share prefixes, and run its head in chunks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastnlp_ds import messages, overrides
from fastnlp_ds.authorship import users_hooks
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.randomness import generator_states
from fastnlp_ds.hf import routers
from fastnlp_ds.hf.attention import attention_run_by
from fastnlp_ds.hf.models import arguments_of, base_of, why_place_matters
from fastnlp_ds.hf.quantized import compute_dtypes
from fastnlp_ds.hf.trial import attempt, few_tokens, leaving_no_trace, rounds_coarsely
from fastnlp_ds.lm import adapters, hooks
from fastnlp_ds.lm.packing import IGNORED, Batch
from fastnlp_ds.lm.scoring import Route, of_logits, score
from fastnlp_ds.lm.shortcuts import attention
from fastnlp_ds.lm.shortcuts.head import Operation
from fastnlp_ds.tensors import tensors_in

_LENGTH = 16  # of the trial's document
_NEIGHBOUR = 7  # of those around it


def find_route(model: Any, device: torch.device, *, training: bool) -> Route:
    """Compare each shortcut with the model's own forward, and say which ones it cannot take. It leaves no trace.

    The user's hooks see none of this, unless the model cannot run without them.
    """
    with adapters.recomputing_with_hooks(model, device), routers.computed_by(model, routers.of_one_batch):
        try:
            with hooks.muted(model):
                return _try_shortcuts(model, device, training=training)
        except Exception:
            if not users_hooks(model.modules()):
                raise
        return _try_shortcuts(model, device, training=training)


def _try_shortcuts(model: Any, device: torch.device, *, training: bool) -> Route:
    ids = few_tokens(model, _LENGTH, torch.device(CPU))
    alone = Batch(ids, nn.functional.pad(ids[:, 1:], (1, 0), value=IGNORED), device)
    name = type(base_of(model)).__name__
    with leaving_no_trace(device):
        with overrides.evaluation_mode(model):
            logits, finish = _own_logits(model, ids.to(device))
            expected = of_logits(logits, alone)
            agrees = functools.partial(_agrees, expected, _tolerance(model, logits))
            if finish is not None and not agrees(lambda: score(model, alone, Route(finish=finish)).values):
                finish = None
            follows_positions = "position_ids" in arguments_of(model) and not why_place_matters(model)
            linear_finish = finish if type(model.get_output_embeddings()) is nn.Linear else None  # another may leak
            packs = follows_positions and agrees(lambda: _between_nans(model, alone, linear_finish))
            if packs and device.type != CPU:  # where attention may have a kernel, which that did not use
                packs = agrees(lambda: score(model, _with_neighbours(alone), Route(packs=True, finish=finish)).values)
            mixes_rows = not packs and not agrees(lambda: _above_nans(model, alone))
            if mixes_rows and linear_finish is None:
                finish = None
        is_usual, is_unshifted = _own_loss(model, alone, logits) if training else (False, False)
        if training and not (is_usual or is_unshifted):
            messages.warn_once(
                f"{name} adds a term of its own to the loss, so it trains on padded batches with whole logits, in more "
                f"time and memory. A term that mixes rows changes with the rows that share a micro-batch, so with the "
                f"batch size of a rank and with rebalancing."
            )
            return Route(adds_loss=True)
        can_share = packs and finish is not None and attention.is_dense(model.config)
        can_share &= not any(getattr(module, "scale_grad_by_freq", False) for module in model.modules())
        shares = can_share and agrees(lambda: _after_a_sibling(model, alone, finish))
    if not packs:
        messages.warn_once(
            f"{name} does not keep packed documents apart, as with a recurrent layer or an older kind of attention, "
            f"so its batches are padded. That is right, and takes more time and memory."
        )
    if finish is None:
        messages.warn_once(
            f"The head of {name} gives other results in chunks, so its whole logits are computed. That is right, and "
            f"takes more memory."
        )
    return Route(packs=packs, finish=finish, shares=shares, has_usual_loss=is_usual, mixes_rows=mixes_rows)


def _tolerance(model: nn.Module, logits: torch.Tensor) -> torch.Tensor:
    """What rounding may do to a log-probability."""
    types = {logits.dtype, *(parameter.dtype for parameter in model.parameters()), *compute_dtypes(model)}
    is_narrow = rounds_coarsely(types, logits.device) or torch.is_autocast_enabled(logits.device.type)
    return (0.03 if is_narrow else 5e-5) * logits.float().amax(-1).abs().max() + 5e-6


def _agrees(expected: torch.Tensor, tolerance: torch.Tensor, run: Callable[[], torch.Tensor]) -> bool:
    agreement = attempt(lambda: ((run() - expected).abs() <= tolerance).all())
    return not isinstance(agreement, str) and bool(agreement)


def _with_neighbours(alone: Batch) -> Batch:
    around = (_NEIGHBOUR, _NEIGHBOUR)
    ids = nn.functional.pad(alone.input_ids, around, value=4)
    labels = nn.functional.pad(alone.labels, around, value=IGNORED)
    return Batch(ids, labels, alone.device, [_NEIGHBOUR, _LENGTH, _NEIGHBOUR])


def _between_nans(model: Any, alone: Batch, finish: list[Operation] | None) -> torch.Tensor:
    """Score a document that is packed between two of NaN. Any leak then shows, whatever the weights and precision."""
    batch = _with_neighbours(alone)
    outside = torch.from_numpy(batch.numbers() != 1).to(alone.device)[None, :, None]
    with (
        model.get_input_embeddings().register_forward_hook(lambda _, __, out: out.masked_fill(outside, math.nan)),
        attention_run_by(model.config, _with_finite_neighbours),
    ):
        return score(model, batch, Route(packs=True, finish=finish)).values


def _above_nans(model: Any, alone: Batch) -> torch.Tensor:
    """Score a document in a padded batch whose other row is NaN."""
    labels = nn.functional.pad(alone.labels, (0, 0, 0, 1), value=IGNORED)
    is_other = torch.arange(2, device=alone.device)[:, None, None] == 1

    def spoil(_: Any, __: Any, states: torch.Tensor) -> torch.Tensor | None:
        return states.masked_fill(is_other, math.nan) if states.shape[:-1] == labels.shape else None

    with model.get_input_embeddings().register_forward_hook(spoil):
        return score(model, Batch(alone.input_ids.repeat(2, 1), labels, alone.device), Route()).values


def _with_finite_neighbours(run: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Attention with two different numbers in place of NaN. An output that depends on them is NaN again.

    Flex attention and some flash kernels multiply hidden values by zero, so NaN itself would pass their masks.
    """
    query, key, value, *rest = args
    first, second = (
        run(module, query.nan_to_num(0.0), key.nan_to_num(0.0), value.nan_to_num(number), *rest, **kwargs)[0]
        for number in (100.0, -100.0)
    )
    is_outside = query.isnan().any(-1, keepdim=True).transpose(1, 2)
    return first.masked_fill(is_outside | (first != second), math.nan), None


def _after_a_sibling(model: Any, alone: Batch, finish: list[Operation] | None) -> torch.Tensor:
    """Score a document whose first half is run as part of another, in the model's present mode."""
    device = alone.device
    ids = alone.input_ids
    sibling = nn.functional.pad(ids[:, : _LENGTH // 2], (0, _NEIGHBOUR), value=1)  # which sorts first
    labels = nn.functional.pad(alone.labels, (sibling.shape[1], 0), value=IGNORED)
    batch = Batch(torch.cat([sibling, ids], dim=1), labels, device, [sibling.shape[1], _LENGTH])
    before = generator_states(device)
    values = score(model, batch, Route(packs=True, finish=finish, shares=True)).values
    if not all(torch.equal(before[name], state) for name, state in generator_states(device).items()):
        raise ValueError("Each document needs dropout of its own.")
    return values


def _own_loss(model: Any, alone: Batch, earlier_logits: torch.Tensor) -> list[bool]:
    """Whether the model's loss is the usual one with any router's, and whether it takes the labels as shifted."""
    labels = alone.labels.to(alone.device)
    outputs = model(**alone.padded_inputs(), labels=labels, use_cache=False, return_dict=True)
    logits = (earlier_logits if outputs.logits is None else outputs.logits)[0, -_LENGTH:].float()
    plain = [nn.functional.cross_entropy(rows, labels[0, 1:]) for rows in (logits[:-1], logits[1:])]
    if routers.is_routed(base_of(model)) and outputs.aux_loss is not None:
        plain = [each + routers.coefficient_of(model) * outputs.aux_loss for each in plain]
    rounding = 4 * torch.finfo(outputs.loss.dtype).eps
    return [bool(torch.isclose(outputs.loss.float(), each, rtol=rounding, atol=0, equal_nan=True)) for each in plain]


def _own_logits(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, list[Operation] | None]:
    """The model's logits, and the operations that lead to them from its head's output, if those can be replayed."""
    module = model.get_output_embeddings() or nn.Identity()
    recorder = _Recorder()
    with module.register_forward_hook(lambda _, __, output: recorder.note(output, [])), recorder:
        logits = model(input_ids=ids, use_cache=False, return_dict=True).logits
    return logits, recorder.leading_to(logits)


class _Recorder(TorchFunctionMode):
    """Follows noted tensors through the operations that take no other tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._known: list[tuple[torch.Tensor, list[Operation] | None]] = []

    def note(self, tensor: Any, operations: list[Operation] | None) -> None:
        if isinstance(tensor, torch.Tensor):
            self._known.append((tensor, operations))

    def leading_to(self, tensor: Any) -> list[Operation] | None:
        """Tensors are known by their memory, since an engine's hooks pass on aliases."""
        if not self._known or not isinstance(tensor, torch.Tensor) or isinstance(tensor, nn.Parameter):
            return None
        same = (found for known, found in reversed(self._known) if _place(known) == _place(tensor))
        return next(same, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if args and (before := self.leading_to(args[0])) is not None and func is not torch.Tensor.detach:
            if func is torch.Tensor.__setitem__:
                self.note(args[0], None)
            elif isinstance(result, torch.Tensor):
                operation = functools.partial(_replay, func, args[1:], kwargs)
                self.note(result, None if tensors_in([args[1:], kwargs]) else [*before, operation])
        return result


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.dtype


def _replay(func: Operation, args: Any, kwargs: Any, tensor: torch.Tensor) -> torch.Tensor:
    return func(tensor, *args, **kwargs)
