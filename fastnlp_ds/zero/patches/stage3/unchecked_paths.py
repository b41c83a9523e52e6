"""Stage 3 does not check that all ranks run the same modules in the same order.

Two ranks in different modules hang, or each computes with halves of both modules' weights.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from deepspeed.runtime.zero import parameter_offload
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.distributed import consistency
from fastnlp_ds.distributed.job import Job

_END = 0


def announce_named_weights() -> None:
    """DeepSpeed also gathers a weight as soon as a pass names it outside its module. Have that checked too."""

    def announce(_: nn.Module, parameter: nn.Parameter) -> None:
        if gathering := vars(parameter).get("ds_gathering"):
            gathering.announce(parameter)

    overrides.call_before(parameter_offload, "register_external_parameter", announce)


class Lockstep:
    """Raises when the ranks' paths differ. Until a path has repeated, they compare every move before they make it.

    From then on a rank only checks that it is on that path, which costs no exchange. One that leaves the path cannot
    use a collective, as the others may be in a different one, so it learns where they are through the store.
    """

    def __init__(self, zero: Any, hooks: Any, root: nn.Module, job: Job) -> None:
        self._job = job
        self._key = f"lockstep/{next(job.numbers)}"
        self._path: list[int] = []
        self._last_path: list[int] = []
        self._settled = False
        self._place = (0, _END)  # the number of moves so far, and the last one
        self._place_a_second_ago = self._published = self._place
        self._lock = threading.Lock()
        self._moves = ["the end of a pass"]
        self._codes: dict[tuple[str, Any], int] = {}
        modules = list(root.named_modules())
        parameters = list(root.named_parameters())
        for what, items in (
            ("forward", modules),
            ("backward", modules),
            ("gradient", parameters),
            ("gathering", parameters),
        ):
            for name, item in items:
                self._codes[what, item] = len(self._moves)
                self._moves.append(f"the {what} of {name.removeprefix('model.') or 'the model'!r}")
        overrides.call_before(hooks, "pre_sub_module_forward_function", partial(self._note, "forward"))
        overrides.call_before(hooks, "pre_sub_module_backward_function", partial(self._note, "backward"))
        if zero is not hooks:
            overrides.call_before(zero, "reduce_ready_partitions_and_remove_grads", partial(self._note, "gradient"))
            overrides.call_before(zero, "overlapping_partition_gradients_reduce_epilogue", self._end_of_backward)
        job.supervisor.every_second(self._publish_if_stalled)

    def _note(self, what: str, item: Any) -> None:
        self._move(self._codes.get((what, item), _END))

    def note_gathering(self, parameter: nn.Parameter) -> None:
        """Check that every rank is about to gather this weight, outside its module."""
        self._note("gathering", parameter)

    def end_of_forward(self) -> None:
        """Check that every rank has finished its forward pass."""
        self._move(_END)

    def _end_of_backward(self) -> None:
        self._move(_END)
        self._settled = self._path == self._last_path
        self._last_path = self._path
        self._path = []

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Compare every move in a block, and keep its path apart from training's."""
        saved = self._settled, self._path
        self._settled = False
        self._path = []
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
        if not self._settled and (codes := consistency.compare("a pass through the model", code).differing):
            raise self._error(min(codes), max(codes))

    def _wait_for_the_others(self, usual: int) -> None:
        store = self._job.supervisor.store
        count, code = self._place
        deadline = time.monotonic() + self._job.supervisor.timeout
        self._publish()
        waiting = {f"{self._key}/{rank}" for rank in range(self._job.mesh.size)}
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
            self._job.supervisor.store.set(f"{self._key}/{self._job.mesh.rank}", "{} {}".format(*self._published))

    def _error(self, one: int, another: int) -> RuntimeError:
        return RuntimeError(
            f"The ranks took different paths through the model: one reached {self._moves[one]} while another reached "
            f"{self._moves[another]}. ZeRO stage 3 gathers each module's weights on all ranks at once, so it cannot "
            f"follow a branch or a loop that depends on the data (generation needs synced_gpus=True). Use strategy "
            f"'deepspeed_stage_2', or name the module that holds the branch in the config: "
            f"{{'zero_optimization': {{'leaf_module': {{'classes': ['MyBlock']}}}}}}."
        )
