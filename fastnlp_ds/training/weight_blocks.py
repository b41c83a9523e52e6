"""`driver.weights()`: a block in which the model has its whole weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..distributed import collectives
from .access.sources import Kind, key_of, runtime_of
from .runtime import Runtime


@contextmanager
def whole_model(runtime: Runtime, parameters: Iterable[Any] | None = None, *, write: bool = False) -> Iterator[None]:
    """Give the model these weights whole for a block, or all, with experts and rows. Collective.

    Edits are kept. With `write` rank 0's count, and otherwise all ranks must make the same.
    """
    access, layout = runtime.access, runtime.zero.layout
    chosen = None if parameters is None else list(dict.fromkeys(parameters))
    wanted = list(runtime.model.parameters()) if chosen is None else chosen
    if strangers := sum(runtime_of(p) is not runtime for p in set(wanted).difference(runtime.model.parameters())):
        raise ValueError(f"{strangers} of these are no parameters of the driver's model.")
    needs_layers = not runtime.layers.is_whole and any(map(runtime.layers.is_spread, wanted))
    is_collective = (write or needs_layers or not layout.is_whole) and not collectives.alone()
    if layout.slices:
        yield from _as_user_code(runtime, wanted, write=write)
        return
    with ExitStack() as stack:
        with access.paused("the gathering of weights" if is_collective else None):
            if not layout.is_whole:
                stack.enter_context(layout.gathered(chosen))
            if needs_layers:
                stack.enter_context(runtime.layers.whole(write=write))
        try:
            yield
            if write and access.in_user_code:
                access.keep_edits_of(0, wanted)
            elif write and is_collective:
                runtime.zero.state.take_rank_zeros(p for p in wanted if p not in runtime.layers.tables)
        except BaseException:
            with access.paused(None):
                stack.close()
            raise
        with access.paused("the end of a block with whole weights" if is_collective else None):
            stack.close()
            if is_collective and not runtime.fault:
                runtime.check_edits()


def _as_user_code(runtime: Runtime, wanted: list[Any], *, write: bool) -> Iterator[None]:
    """Slices stay as they are, and read whole as in a callback. All are fetched first, for any rank to use alone."""
    access = runtime.access
    with access.paused("the gathering of weights"):
        pass
    with access.user_code(runtime):
        with access.meetings.in_session():
            held = [access.wholes.get(key_of(Kind.WEIGHT, p), may_move=True) for p in wanted if runtime_of(p)]
        yield
        if write:
            access.keep_edits_of(0, wanted)
        del held
    with access.paused("the end of a block with whole weights"):
        pass
