"""Stage 3: ranks must run the same modules in the same order. This tells them when they do not.

Left alone, two ranks in different modules hang, or each computes with halves of both modules' weights.
"""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from . import collectives
from .launch import World
from .ordering import intercept

_END = 0
_numbers = itertools.count()


class Lockstep:
    """Until a batch's path has repeated, ranks compare every move before they make it.

    From then on a rank only checks that it is on that path, which costs no exchange. One that leaves the path cannot
    use a collective, as the others may be in a different one, so it learns where they are through the store.
    """

    def __init__(self, zero: Any, hooks: Any, root: nn.Module, world: World) -> None:
        self._world = world
        self._key = f"lockstep/{next(_numbers)}"
        self._path: list[int] = []
        self._last_path: list[int] = []
        self._settled = False
        self._place = (0, _END)  # the number of moves so far, and the last one
        self._place_a_second_ago = self._published = self._place
        self._lock = threading.Lock()
        self._moves = ["the end of a pass"]
        self._codes: dict[tuple[str, Any], int] = {}
        modules, parameters = list(root.named_modules()), list(root.named_parameters())
        for what, items in (("forward", modules), ("backward", modules), ("gradient", parameters)):
            for name, item in items:
                self._codes[what, item] = len(self._moves)
                self._moves.append(f"the {what} of {name.removeprefix('model.') or 'the model'!r}")
        intercept(hooks, "pre_sub_module_forward_function", lambda module: self._note("forward", module))
        intercept(hooks, "pre_sub_module_backward_function", lambda module: self._note("backward", module))
        if zero is not hooks:
            intercept(zero, "reduce_ready_partitions_and_remove_grads", lambda p: self._note("gradient", p))
            intercept(zero, "overlapping_partition_gradients_reduce_epilogue", self._end_of_backward)
            world.supervisor.every_second(self._publish_if_stalled)

    def _note(self, what: str, item: Any) -> None:
        self._move(self._codes.get((what, item), _END))

    def end_of_forward(self) -> None:
        self._move(_END)

    def _end_of_backward(self) -> None:
        self._move(_END)
        self._settled = self._path == self._last_path
        self._last_path, self._path = self._path, []

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation compares every move, and its path says nothing about training's."""
        saved = self._settled, self._path
        self._settled, self._path = False, []
        try:
            yield
        finally:
            self._settled, self._path = saved

    def _move(self, code: int) -> None:
        self._place = (self._place[0] + 1, code)
        at = len(self._path)
        self._path.append(code)
        if self._settled and self._last_path[at : at + 1] != [code]:
            self._wait_for_the_others(self._last_path[at] if at < len(self._last_path) else _END)
            self._settled = False
        if not self._settled:
            highest, lowest = collectives.maximum([code, -code], self._world.device)
            if highest != -lowest:
                raise self._error(-lowest, highest)

    def _wait_for_the_others(self, usual: int) -> None:
        store, (count, code) = self._world.supervisor.store, self._place
        deadline = time.monotonic() + self._world.supervisor.timeout
        self._publish()
        waiting = {f"{self._key}/{rank}" for rank in range(self._world.size)}
        while waiting and time.monotonic() < deadline:
            for key in [key for key in waiting if store.check([key])]:
                other_count, other_code = map(int, store.get(key).split())
                if other_count > count or (other_count == count and other_code != code):
                    raise self._error(code, other_code if other_count == count else usual)
                if other_count == count:
                    waiting.remove(key)
            time.sleep(0.001 if waiting else 0)

    def _publish_if_stalled(self) -> None:
        if self._place == self._place_a_second_ago != self._published:
            self._publish()
        self._place_a_second_ago = self._place

    def _publish(self) -> None:
        with self._lock:  # or an older place could overwrite a newer
            self._published = self._place
            self._world.supervisor.store.set(f"{self._key}/{self._world.rank}", "{} {}".format(*self._published))

    def _error(self, one: int, another: int) -> RuntimeError:
        return RuntimeError(
            f"The ranks took different paths through the model: one reached {self._moves[one]} while another reached "
            f"{self._moves[another]}. ZeRO stage 3 gathers each module's weights on all ranks at once, so it cannot "
            f"follow a branch or a loop that depends on the data (generation needs synced_gpus=True). Use strategy "
            f"'deepspeed_stage_2', or name the module that holds the branch in the config: "
            f"{{'zero_optimization': {{'leaf_module': {{'classes': ['MyBlock']}}}}}}."
        )
