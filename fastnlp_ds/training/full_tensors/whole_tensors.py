"""The whole tensors that the user's code has seen: noticing edits, agreeing on them, and refreshing aliases."""

import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

import torch

from fastnlp_ds import messages
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.tensors import checksum, is_aliased
from fastnlp_ds.training.full_tensors.sources import Key, Kind, Sources

_DRAWS = re.compile(r"rand|bernoulli|multinomial|^(log_)?normal|uniform_|poisson|exponential_|cauchy_")
_IDLE_BYTES = 2**26  # of tensors that are kept only in case they are read again
_SHARE_OF_CARD = 0.1  # that must stay free, or a tensor is kept on the host
_ROUNDING = 2**-22  # by which two ranks' results of one edit may differ, as a share of the largest value


@dataclass(eq=False)
class Whole:
    """A weight or gradient. The user's code gets aliases of `values`, so their storage tells whether it keeps one."""

    values: torch.Tensor | None
    mark: tuple[int, torch.Tensor] | None = None  # its version and checksum when it was as the engine has it
    is_assigned: bool = False
    is_stale: bool = False

    def __post_init__(self) -> None:
        self.values = None if self.values is None else self.values.data  # a view's base would count as the user's

    def mark_unedited(self) -> None:
        """Note that the engine has these values."""
        self.mark = None if self.values is None else (self.values._version, checksum(self.values))
        self.is_assigned = self.is_stale = False

    def is_edited(self) -> bool:
        """Whether it was written to, even with the values that it had."""
        if self.is_assigned or self.values is None or self.mark is None:
            return self.is_assigned
        return self.values._version != self.mark[0] or not torch.equal(checksum(self.values), self.mark[1])

    def is_kept(self) -> bool:
        """Whether the user's code holds a tensor on the same memory."""
        return self.values is not None and is_aliased(self.values)


class WholeTensors:
    """Fetches tensors as they are touched. One stays while it is edited or the user holds it, as `.data` would."""

    def __init__(self, job: Job, sources: Sources, ask: Callable[[int], torch.Tensor | None]) -> None:
        self._job = job
        self._sources = sources
        self._ask = ask
        self._held: dict[Key, Whole] = {}
        self._unchecked_bytes = 0
        self._edited = set[Key]()
        self._had_room = True
        self._has_drawn = False  # whether the user's code has drawn random numbers, which differ between ranks

    def note_call(self, name: str) -> None:
        """Note a torch function that the user's code calls, in case it draws random numbers."""
        if not self._has_drawn and _DRAWS.search(name):
            self._has_drawn = True

    def forget_draws(self) -> None:
        """Note a step, after which earlier draws no longer excuse edits that differ between the ranks."""
        self._has_drawn = False

    def __bool__(self) -> bool:
        return bool(self._held)

    def get(self, key: Key, *, may_move: bool = False) -> torch.Tensor | None:
        """An alias of the tensor. If it `may_move` and the card is nearly full, it is kept on the host."""
        if key in self._held and self._held[key].is_stale:
            self._refresh(key)
        if key not in self._held:
            if self._unchecked_bytes > _IDLE_BYTES:
                self.drop_idle()
            values = self._fetch(key)
            self._held[key] = Whole(values if values is None or not may_move or self.has_room() else values.to(CPU))
            self._held[key].mark_unedited()
            self._unchecked_bytes += 0 if values is None else values.nbytes
        values = self._held[key].values
        return None if values is None else values.detach()

    def _fetch(self, key: Key) -> torch.Tensor | None:
        return self._sources.read(key, alone=True) if self._sources.can_read_alone(key) else self._ask(key.request)

    def has_room(self) -> bool:
        """Whether the card can keep more whole tensors."""
        accelerator = self._job.accelerator
        if accelerator.on_cpu or self._unchecked_bytes:  # the card is asked once for each lot
            return accelerator.on_cpu or self._had_room
        free = accelerator.free_bytes(1)
        self._had_room = free > _SHARE_OF_CARD * (free + accelerator.peak_bytes())
        return self._had_room

    def assign(self, key: Key, values: torch.Tensor | None) -> None:
        """Put another tensor in its place. Aliases of the old one keep their values."""
        self._held[key] = Whole(values, is_assigned=True)

    def adopt(self, key: Key, values: torch.Tensor) -> None:
        """Have memory that was a weight's, and that the user still holds, follow the weight."""
        whole = self._held[key] = Whole(values)
        whole.mark_unedited()
        whole.is_stale = True

    def kept_weights(self, runtime: object) -> dict[Key, torch.Tensor]:
        """The weights of a runtime that the user holds as the engine has them."""
        held = {key: w.values for key, w in self._held.items() if not w.is_stale and w.values is not None}
        return {k: v for k, v in held.items() if k.kind is Kind.WEIGHT and self._sources.find(k)[1] is runtime}

    def is_alias(self, key: Key | None, tensor: torch.Tensor) -> bool:
        """Whether a tensor that was handed out for this key still stands for it."""
        values = self._held[key].values if key in self._held else None
        return values is not None and values.data_ptr() == tensor.data_ptr()

    def edited(self) -> dict[Key, torch.Tensor | None]:
        """The tensors that wait to be written back."""
        for key in [key for key in self._held if self._sources.find(key)[1] is None]:
            del self._held[key]
        self._edited &= self._held.keys()
        self._edited.update(key for key, whole in self._held.items() if key not in self._edited and whole.is_edited())
        return {key: self._held[key].values for key in self._edited}

    def drop_idle(self) -> None:
        """Free those that are neither edited nor kept."""
        for key, whole in list(self._held.items()):
            if key in self._edited or whole.is_kept():
                continue
            if whole.is_edited():
                self._edited.add(key)
            else:
                del self._held[key]
        self._unchecked_bytes = 0

    def forget(self, keys: Iterable[Key]) -> None:
        """Let go of these, with their edits. Aliases keep their values."""
        for key in keys:
            self._held.pop(key, None)
            self._edited.discard(key)

    def expire(self, kinds: Container[Kind]) -> None:
        """Note that the engine has changed all tensors of these kinds."""
        for key, whole in self._held.items():
            whole.is_stale |= key.kind in kinds

    def refresh(self, runtime: object) -> None:
        """Bring the tensors of a runtime that the user has kept up to date, in place."""
        for key in [key for key, w in self._held.items() if w.is_stale and self._sources.find(key)[1] is runtime]:
            self._refresh(key)

    def _refresh(self, key: Key) -> None:
        whole = self._held[key]
        if key in self._edited or whole.is_edited():
            whole.is_stale = False
        elif whole.values is not None and whole.is_kept() and (values := self._fetch(key)) is not None:
            whole.values.data.copy_(values)
            whole.mark_unedited()
        else:
            self.forget([key])

    def write_back(self) -> None:
        """Store the edits, which must be the same on all ranks. Collective."""
        edits = self.edited()
        sums = {key: None if values is None else checksum(values).tolist() for key, values in edits.items()}
        reports, has_drawn = zip(*collectives.gather((sums, self._has_drawn)), strict=True)
        agreed: dict[Key, torch.Tensor | None] = {}
        try:
            for key in sorted({key for report in reports for key in report}):
                if any(key not in report for report in reports):
                    self._check_unchanged(key, edits)
                elif all(report[key] == reports[0][key] for report in reports):
                    agreed[key] = edits[key]
                else:
                    agreed[key] = self._rank_zeros(key, edits[key], [r[key] for r in reports], any(has_drawn))
        except RuntimeError:
            self.forget(edits)
            raise
        self._sources.write(agreed)
        for key in edits:
            self._held[key].mark_unedited()
        self._edited.clear()

    def _check_unchanged(self, key: Key, edits: dict[Key, torch.Tensor | None]) -> None:
        """One rank alone may edit a tensor if it puts the values back."""
        stored = self._sources.read(key)
        changed = collectives.gather(key in edits and not _is_close(edits[key], stored, 0))
        if any(changed):
            raise RuntimeError(
                f"Rank {changed.index(True)} edited {self._sources.describe(key)}, and not every rank did. Make the "
                f"edit on every rank, or for a weight under `with trainer.driver.weights(write=True):` on all."
            )

    def _rank_zeros(self, key: Key, own: torch.Tensor | None, sums: list[object], has_drawn: bool) -> torch.Tensor:
        """Edits may differ by rounding or by random draws. Rank 0's then holds."""
        if own is not None and None not in sums:
            first = collectives.from_rank_zero(own.to(torch.float32, copy=True), self._job.device)
            is_close = all(collectives.gather(_is_close(own, first, _ROUNDING)))
            if has_drawn and not is_close:
                messages.warn_once(
                    "A callback draws random numbers, and its edits differ between the ranks, so rank 0's are used. "
                    "That is wrong if they also depend on a rank's batch."
                )
            if has_drawn or is_close:
                return own.data.copy_(first)
        raise RuntimeError(
            f"The ranks gave {self._sources.describe(key)} different values. An edit must not depend on the rank, its "
            f"batch, its loss or torch.autograd.grad. Use `.grad`, which is that of all ranks' batches, or combine "
            f"the ranks' values with trainer.driver.all_gather."
        )

    def take_edits_of(self, source: int, numbers: Container[int]) -> None:
        """Give all ranks what one rank has in these weights, if any rank has edited them. Collective."""
        own = [key for key in self.edited() if key.kind is Kind.WEIGHT and key.number in numbers]
        for key in sorted({key for keys in collectives.gather(own) for key in keys}):
            stored = self._sources.read(key) if not all(collectives.gather(key in self._held)) else None
            whole = self._held.setdefault(key, Whole(stored))
            assert whole.values is not None
            values = collectives.from_rank_zero(whole.values.to(self._job.device, copy=True), self._job.device, source)
            whole.values.data.copy_(values)
            whole.is_assigned = True


def _is_close(one: torch.Tensor | None, other: torch.Tensor | None, share: float) -> bool:
    if one is None or other is None or not other.numel():
        return (one is None) == (other is None)
    bound = share * other.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(one.to(other), other, rtol=0, atol=bound, equal_nan=True)
