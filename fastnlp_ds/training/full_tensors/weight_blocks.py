"""`driver.weights()`: a block in which the model has its whole weights."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from fastNLP.envs import FASTNLP_NO_SYNC

from fastnlp_ds import overrides
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.calls import Part
from fastnlp_ds.training.full_tensors.sources import Key, Kind, key_of, runtime_of
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.layout import layout_of

_END = "the end of a block with whole weights"


@contextmanager
def users_block(runtime: Runtime, parameters: Iterable[Any] | None, *, write: bool) -> Iterator[None]:
    """`whole_model` for the script, which may enter it on rank 0 alone."""
    chosen = None if parameters is None else list(dict.fromkeys(parameters))
    everything = list(runtime.model.parameters())
    if strangers := sum(runtime_of(p) is not runtime for p in set(chosen or ()).difference(everything)):
        raise ValueError(f"{strangers} of these are no parameters of the driver's model.")
    was_alone = collectives.alone()
    needs_others = _needs_gathering(runtime, chosen) or (write and not was_alone)

    def part() -> Part:
        numbers = None if chosen is None else [key_of(Kind.WEIGHT, parameter).number for parameter in chosen]
        return Part(lend_weights, runtime, (numbers, write))

    with ExitStack() as stack:
        if needs_others:
            stack.enter_context(runtime.calls.entered("driver.weights()", runtime, part))
        stack.enter_context(whole_model(runtime, chosen, write=write))
        if was_alone:
            stack.enter_context(overrides.variable(FASTNLP_NO_SYNC, "2"))
        yield


def lend_weights(runtime: Runtime, numbers: list[int] | None = None, write: bool = False) -> None:
    """Do another rank's part of a block that rank 0 has entered alone."""
    find = runtime.access.sources.find
    with whole_model(
        runtime, None if numbers is None else [find(Key(Kind.WEIGHT, n))[0] for n in numbers], write=write
    ):
        pass


def _needs_layers(runtime: Runtime, chosen: list[Any] | None) -> bool:
    wanted = runtime.model.parameters() if chosen is None else chosen
    return not runtime.layers.is_whole and any(layout_of(parameter).is_exchanged for parameter in wanted)


def _needs_gathering(runtime: Runtime, chosen: list[Any] | None) -> bool:
    return not runtime.sharding.is_whole or bool(runtime.sliced_by) or _needs_layers(runtime, chosen)


def whole_model(
    runtime: Runtime, chosen: list[Any] | None = None, *, write: bool = False
) -> AbstractContextManager[None]:
    """Give the model these weights whole for a block, or all, with experts and rows. Collective.

    Edits are kept. With `write` rank 0's count, and otherwise all ranks must make the same.
    """
    if runtime.sliced_by:
        return _as_user_code(runtime, list(runtime.model.parameters()) if chosen is None else chosen, write=write)
    return gathered(runtime, chosen, write=write)


@contextmanager
def gathered(runtime: Runtime, chosen: list[Any] | None = None, *, write: bool = False) -> Iterator[None]:
    """The same for the driver's own passes. Stacked experts then compute with a whole copy, and stay slices."""
    access = runtime.access
    sharding = runtime.sharding
    wanted = list(runtime.model.parameters()) if chosen is None else chosen
    needs_layers = _needs_layers(runtime, chosen)
    is_collective = (write or needs_layers or not sharding.is_whole) and not collectives.alone()
    with ExitStack() as stack:
        with access.paused("the gathering of weights" if is_collective else None):
            if not sharding.is_whole:
                stack.enter_context(sharding.gathered(chosen))
            if needs_layers:
                stack.enter_context(runtime.layers.whole(write=write))
        try:
            yield
            if is_collective:
                access.calls.wait_at(_END)
            if write and access.in_user_code:
                access.keep_edits_of(0, wanted)
            elif write and is_collective:
                runtime.state.take_rank_zeros(wanted)
        except BaseException:
            with access.paused(None):
                stack.close()
            raise
        with access.paused(_END if is_collective else None):
            stack.close()
            if is_collective and not runtime.fault:
                runtime.check_edits()


@contextmanager
def _as_user_code(runtime: Runtime, wanted: list[Any], *, write: bool) -> Iterator[None]:
    """Slices stay as they are, and read whole as in a callback. All are fetched first, for any rank to use alone."""
    access = runtime.access
    with access.paused("the gathering of weights"):
        pass
    with access.user_code(runtime):
        with access.meetings.in_session():
            held = [access.wholes.get(key_of(Kind.WEIGHT, p), may_move=True) for p in wanted if runtime_of(p)]
        yield
        if not collectives.alone():
            access.calls.wait_at(_END)
        if write:
            access.keep_edits_of(0, wanted)
        del held
    with access.paused(_END):
        pass
