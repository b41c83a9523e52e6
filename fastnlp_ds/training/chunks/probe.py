"""Trying a module on a few rows of its own arguments, within a pass: what they cost, and whether it can be cut."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fastnlp_ds.authorship import is_users
from fastnlp_ds.distributed.failure import interception
from fastnlp_ds.tensors import is_raw, nodes_behind, tensors_in
from fastnlp_ds.training.chunks.calls import Call
from fastnlp_ds.training.chunks.costs import Cost, Size
from fastnlp_ds.training.chunks.logits import is_head
from fastnlp_ds.training.chunks.meter import Meter, lengths_in
from fastnlp_ds.training.error_hints import is_out_of_memory
from fastnlp_ds.training.rows import plans
from fastnlp_ds.training.rows.budget import Allowance
from fastnlp_ds.training.rows.plans import Dims, Plan
from fastnlp_ds.training.trial import fixed_draws
from fastnlp_ds.training.trial.sandbox import Sandbox, saving_nothing
from fastnlp_ds.training.trial.snapshot import Change, Snapshot
from fastnlp_ds.training.trial.state import differ
from fastnlp_ds.training.trial.writes import KeepingWeights
from fastnlp_ds.training.trial.zero_weights import NoZeroWeights
from fastnlp_ds.zero.attributes import is_module_mark
from fastnlp_ds.zero.parameters import name_of

MIXES_ROWS = "its outputs for a row depend on the other rows"
COMPUTES_LOSS = "it computes a loss"
GIVES_LOGITS = "it gives logits"  # whose head is put off instead
KEEPS_STATE = "it keeps state from its rows"
NOT_BY_ROWS = "it cannot run on some of its rows"
_BYTES_FOR_A_PAIR = 8
_EXTREMES = (0.0, 0.999)  # of a decision
_READING = {"item", "tolist", "__int__", "__index__", "_pack_padded_sequence", "max", "amax"}
_RUNS = ((0, 1, 2, 3), (0,), (1, 2), (3,))  # a whole, and its parts


@dataclass(frozen=True)
class Backbone:
    """A module that can be cut, for one form of arguments. It `decides` if it draws single numbers."""

    plan: Plan
    decides: bool
    goes_by_data: bool = False  # whether the user's code in it reads numbers, such as the longest row's length


@dataclass
class _Run:
    outputs: Any = None
    refusal: str | None = None
    state: Any = None
    num_decisions: int = 0
    reads_numbers: bool = False


def cost_of(call: Call, allowance: Allowance) -> Cost | None:
    """What a call keeps and needs, or None if it cannot run on two rows. Collective among ranks that keep step."""
    for size, dims in plans.guesses(call.tensors):
        meter = Meter(lengths_in(call.tensors))
        tensors = _rows(call, dims, _varied_rows(call, dims, size)[:2])
        run = _run(call, tensors, allowance, meter, keeps_dropout=True)
        if not allowance.maximum([run.refusal == NOT_BY_ROWS])[0]:
            # Without gradients torch has a fused layer, which keeps each head's weights and which no mode gets to see.
            heads = [m.num_heads for m in call.module.modules() if isinstance(m, torch.nn.MultiheadAttention)]
            if heads and not torch.is_grad_enabled():
                rows = Size.of(tensors)
                meter.total.add("paired", _BYTES_FOR_A_PAIR * max(heads) * rows.tokens * rows.length)
            return meter.total.cost(Size.of(tensors))
    return None


def backbone_of(call: Call, allowance: Allowance) -> Backbone | str:
    """How a call can be cut, or why it cannot. Collective among ranks that keep step."""
    refusals = []
    for size, dims in plans.guesses(call.tensors):
        rows = _varied_rows(call, dims, size)
        found = _compare(call, dims, rows, allowance)
        if allowance.maximum([isinstance(found, Backbone) and found.decides])[0]:  # one of its branches may mix rows
            branches = [_compare(call, dims, rows, allowance, decision) for decision in _EXTREMES]
            found = next((each for each in branches if isinstance(each, str)), found)
        if not allowance.maximum([isinstance(found, str)])[0]:
            return found
        refusals.append(found if isinstance(found, str) else MIXES_ROWS)
    return next(iter(refusals), NOT_BY_ROWS)


def _compare(
    call: Call, dims: Dims, rows: list[int], allowance: Allowance, decision: float | None = None
) -> Backbone | str:
    runs = []
    for places in _RUNS:
        runs.append(_run(call, _rows(call, dims, [rows[at] for at in places]), allowance, Meter(()), decision=decision))
        if allowance.maximum([runs[-1].refusal is not None])[0]:
            return runs[-1].refusal or MIXES_ROWS
    whole, *parts = runs
    if any(differ(whole.state, part.state) for part in parts):
        return KEEPS_STATE
    precision = allowance.budget.runtime.precision
    is_coarse = torch.is_autocast_enabled(call.device.type) or precision.is_coarse(call.device)
    try:
        outputs = [part.outputs for part in parts]
        plan = plans.compared(call.module, dims, len(rows), whole.outputs, outputs, is_coarse=is_coarse)
    except (IndexError, RuntimeError):  # their shapes do not match
        plan = None
    if plan is None and any(tensor.is_floating_point() and not tensor.ndim for tensor in tensors_in(whole.outputs)):
        return COMPUTES_LOSS
    if plan is None and plans.form_of(whole.outputs) is None and not torch.is_grad_enabled():
        return "it returns a cache, or more than tensors and numbers"
    widths = {module.out_features for module in call.module.modules() if is_head(module) and torch.is_grad_enabled()}
    if any(tensor.ndim > 2 and tensor.shape[-1] in widths for tensor in tensors_in(whole.outputs)):
        return GIVES_LOGITS
    decides = all(run.num_decisions == whole.num_decisions > 0 for run in runs)
    return Backbone(plan, decides, whole.reads_numbers and not decides) if plan else MIXES_ROWS


def _varied_rows(call: Call, dims: Dims, size: int) -> list[int]:
    """Four rows, from the one that seems to have the least padding to the one with the most. They may repeat."""
    order = list(range(size))
    for tensor, dim in zip(call.tensors, dims, strict=True):
        if dim is not None and tensor.numel() and not tensor.is_floating_point():
            rows = tensor.movedim(dim, 0).reshape(size, -1).cpu()
            is_lengths = rows.shape[1] == 1
            fullness = rows[:, 0] if is_lengths else (rows[:, 1:] != rows[:, :-1]).sum(1)
            order = fullness.long().argsort(descending=True, stable=True).tolist()
            break
    return [order[(size - 1) * number // 3] for number in range(4)]


def _rows(call: Call, dims: Dims, rows: list[int]) -> list[torch.Tensor]:
    return [
        tensor if dim is None else torch.cat([tensor.narrow(dim, row, 1) for row in rows], dim)
        for tensor, dim in zip(call.tensors, dims, strict=True)
    ]


def _run(
    call: Call,
    tensors: Sequence[torch.Tensor],
    allowance: Allowance,
    meter: Meter,
    *,
    keeps_dropout: bool = False,
    decision: float | None = None,
) -> _Run:
    """Make a call so that it leaves no trace."""
    modules = list(call.module.modules())
    sandbox = Sandbox(set(), keeps_dropout=keeps_dropout)
    sandbox.in_layer = sandbox.forbids_exchanges = True
    sandbox.decision = decision
    weights = KeepingWeights()
    reads = _Reads()
    has_users_code = any(is_users(type(module)) for module in modules)
    is_strict = has_users_code and not keeps_dropout
    before = Snapshot([*modules, SimpleNamespace(given=call.tensors)])  # those without rows are not copied
    versions = _versions_of(tensors)
    run = _Run()
    with allowance.budget.unseen(), before.undoing():
        if not keeps_dropout:
            fixed_draws.switch_off_dropout(modules)
        unchanged = Snapshot(modules)
        sandbox.snapshots += [before, unchanged]
        drawn = _host_draws()
        try:
            with NoZeroWeights() if is_strict else nullcontext(), reads, _watched(sandbox, weights, meter):
                run.outputs = call.run(tensors)
            has_drawn = is_strict and drawn != _host_draws()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            run.refusal = "it calls torch.distributed" if sandbox.found.calls_distributed else NOT_BY_ROWS
            return run
        changes = [change for change in unchanged.changes() if not is_module_mark(str(change.name))]
    run.state = [change.value for change in changes]
    run.num_decisions = sandbox.found.num_decisions
    run.reads_numbers = has_users_code and reads.has_any
    if has_drawn:
        run.refusal = "it draws from Python's or NumPy's generator"
    elif is_strict and _has_users_backward(run.outputs, tensors):
        run.refusal = "it has a backward of its own"
    elif weights.left_out or not all(map(_is_set_anew, changes)):
        run.refusal = KEEPS_STATE
    elif versions != _versions_of(tensors):
        run.refusal = "it changes its arguments in place"
    else:
        run.refusal = next((why.replace("the step", "it") for why in sandbox.found.mixing), None)
    return run


def _has_users_backward(outputs: Any, inputs: Sequence[torch.Tensor]) -> bool:
    """Such an autograd.Function could mix the rows' gradients."""
    own = nodes_behind(tensors_in(outputs)).keys() - nodes_behind(inputs).keys()
    return any(hasattr(node, "_forward_cls") and is_users(node._forward_cls) for node in own)


def _host_draws() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _Reads(TorchFunctionMode):
    """Notes whether integers are reduced or read on the host."""

    has_any = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in _READING and not is_raw():
            self.has_any |= any(not tensor.is_floating_point() for tensor in tensors_in(args))
        return func(*args, **kwargs or {})


@contextmanager
def _watched(sandbox: Sandbox, weights: KeepingWeights, meter: Meter) -> Iterator[None]:
    with ExitStack() as stack:
        for block in (
            sandbox,
            weights,
            interception.watching(sandbox.note_exchange),
            saving_nothing(meter.keep),
            meter,
        ):
            stack.enter_context(block)
        yield


def _versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _is_set_anew(change: Change) -> bool:
    """Whether a change is only of a module's attribute, such as a counter or a table, which each chunk can make."""
    is_attribute = not change.in_place and vars(change.root).get(change.name) is change.value
    return is_attribute and not any(tensor.grad_fn for tensor in tensors_in(change.value))
