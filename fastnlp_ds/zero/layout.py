"""Where one parameter's weight, gradient and optimizer state lie. Whoever wants one of them asks its `Layout`.

An ordinary parameter is the same on all ranks, and only ZeRO shards it. The other kinds are spread before ZeRO sees
them: an expert (`ExpertLayout`), a slice (`SliceLayout`, and `StackedLayout` for Transformers' experts), and the rows
of a table (`TableLayout`).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.tensors import on_raw
from fastnlp_ds.zero.attributes import shape_of

if TYPE_CHECKING:
    from fastnlp_ds.zero.engine import Zero
    from fastnlp_ds.zero.optimizer.block_state import Sliceable
    from fastnlp_ds.zero.views.overlap import Overlap

OwnPart = Callable[[torch.Tensor], torch.Tensor]
_ATTRIBUTE = "ds_layout"


def layout_of(parameter: Any) -> "Layout":
    """A parameter's layout. To read or write through one, take it from `Zero.layout`."""
    return vars(parameter).get(_ATTRIBUTE) or Layout(parameter)


def merge_master_weights(master: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """The `live` weights, with the extra digits of `master` wherever that still rounds to them."""
    live = live.to(master.device)
    return torch.where(master.to(live.dtype) == live, master, live.to(master.dtype))


def is_16_bit(tensor: torch.Tensor) -> bool:
    """Whether a tensor has fewer digits than its master."""
    return tensor.dtype in (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class ExtraDigits:
    """A part of a frozen 16-bit weight in fp32. Each element counts for as long as it rounds to the model's."""

    values: torch.Tensor
    shape: torch.Size  # of the weight at stage 0
    is_share: bool  # whether they are this rank's share, on the host. After an edit they are its piece, on the device


class Layout:
    """The layout of an ordinary parameter. Whatever gives a whole tensor is collective, unless it says otherwise."""

    is_common = True  # whether it is the same on all ranks
    is_split = False  # whether this rank has only some of its values, even where ZeRO does not shard it
    is_exchanged = False  # whether only its own layer can use it, as that exchanges inputs and gradients among ranks
    has_peers_gradients = False  # whether this rank's gradient comes from other ranks' batches too
    option = ""  # the one that has cut it into slices
    is_in_engine = True  # or ZeRO holds a placeholder
    group_name: str | None = None  # DeepSpeed's for `peers` and `replicas`, if it must know of them
    overlap: "Overlap | None" = None  # the memory that it shares with other tensors in one process

    def __init__(self, parameter: nn.Parameter, peers: Peers | None = None, replicas: Peers | None = None) -> None:
        self.parameter = parameter
        self.holder = parameter  # for another rank's expert, the parameter that this rank has in its place
        self.members: tuple[nn.Parameter, ...] = (parameter,)  # those that the `peers` have in this place
        self.peers = peers or Peers()  # the ranks over which it is spread
        self.replicas = replicas or Peers.of(None)  # those among which ZeRO reduces and shards it
        self.copies = self.replicas  # those that have the same values at stage 0
        self.extra_digits: ExtraDigits | None = None
        self.zero: Zero = None  # type: ignore[assignment]

    def attach(self) -> None:
        """Make this the parameter's layout, until the engine's attributes are stripped."""
        vars(self.parameter)[_ATTRIBUTE] = self

    def bind(self, zero: "Zero") -> None:
        """Read and write in this engine, with the shape that the parameter has now."""
        self.zero = zero
        self.is_trained = self.holder in zero.sharding.pieces
        self.piece = zero.sharding.pieces.get(self.holder) or zero.sharding.frozen_piece(self.holder)
        if self.extra_digits and (self.is_trained or self.extra_digits.shape != shape_of(self.parameter)):
            self.extra_digits = None

    # From this rank's part to the whole, and back

    @property
    def shape(self) -> torch.Size:
        """The shape that the parameter has in one process."""
        return shape_of(self.parameter)

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        """What this rank would hold of a whole tensor at stage 0."""
        return whole

    def share_of(self, numel: int) -> slice:
        """This rank's elements when the replicas divide so many, as they do at stage 3."""
        count = -(-numel // self.replicas.size)
        start = min(self.replicas.rank * count, numel)
        return slice(start, min(start + count, numel))

    def own_source(self, source: "Sliceable") -> "Sliceable":
        """The same of a tensor that is read on demand, unless that is only this rank's part already."""
        return source

    def join(self, own: torch.Tensor) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Yield each member with its whole tensor, from what each rank would hold at stage 0."""
        yield self.parameter, own

    def parts_of(self, whole: torch.Tensor) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """Yield each of the model's parameters that a whole weight holds, with its values."""
        yield self.parameter, whole

    def assemble(self, values: torch.Tensor, *, is_shard: bool = True) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """The same from each rank's values for its piece. Without `is_shard`, ZeRO has not cut them."""
        shape = shape_of(self.holder)
        if is_shard and not self.zero.sharding.replicated:
            summed = torch.zeros(shape.numel(), dtype=values.dtype, device=self.zero.device)
            summed[self.piece.start : self.piece.stop] = values
            dist.all_reduce(summed, group=self.replicas.group)
            values = summed
        if values.numel() == shape.numel():  # as Adafactor's state is not
            values = values.reshape(shape)
        return self.join(values)

    @property
    def num_copies(self) -> int:
        """How many ranks hold each element of its gradient."""
        return self.copies.size if self.zero.sharding.replicated else 1

    # The weight

    def own_weight(self) -> torch.Tensor:
        """This rank's part as the model computes with it. No other rank takes part."""
        return self.zero.sharding.live(self.piece)

    def has_whole_weight(self, *, rounded: bool) -> bool:
        """Whether `whole_weight` needs no other rank. `rounded` says that the model's own digits will do."""
        sharding = self.zero.sharding
        if self.is_split or self.holder is not self.parameter or not sharding.is_gathered(self.parameter):
            return False
        is_sharded = (self.is_trained and not sharding.replicated) or sharding.shards_weights or self._lacks_digits()
        has_more_digits = is_16_bit(self.parameter) and (self.is_trained or self.extra_digits is not None)
        return rounded or not (is_sharded and has_more_digits)

    @on_raw
    def whole_weight(self, *, alone: bool = False, keep: bool = True) -> torch.Tensor:
        """A copy in fp32, with all the digits that the engine has. A rank that will not `keep` it may get less."""
        sharding = self.zero.sharding
        is_shard = sharding.is_sharded(self.holder) or (self.is_trained and not sharding.replicated)
        wide = torch.float32 if self.parameter.is_floating_point() else self.parameter.dtype
        if alone and (is_shard or self._lacks_digits()):
            return self.parameter.detach().to(wide, copy=True)
        values = self.own_weight()
        held = self.zero.layout(self.holder)
        if self.is_trained and is_16_bit(values):
            block = sharding.block_of[self.holder]
            with self.zero.state.opened(block):
                values = merge_master_weights(self.piece.of(block.master), values)
        elif held.extra_digits:
            values = held.frozen_weight()
        else:
            values = values.to(wide, copy=not is_shard)
        if alone:
            return values.view(self.parameter.shape)
        return dict(self.assemble(values, is_shard=is_shard))[self.parameter]

    @on_raw
    def set_weight(self, whole: torch.Tensor) -> None:
        """Set the weight and its master, which all ranks must do alike. It takes no exchange."""
        if self.holder is not self.parameter:
            return
        sharding = self.zero.sharding
        sharding.set_live(self.parameter, self.own(whole))
        values = self.own(whole).reshape(-1)[self.piece.start : self.piece.stop]
        block = sharding.block_of.get(self.parameter)
        if block and (block.master.numel() or sharding.on_disk(block)) and not sharding.is_own_master(block):
            with self.zero.state.opened(block, write=True):
                if is_16_bit(values):
                    values = merge_master_weights(self.piece.of(block.master), values)
                sharding.set_master(block, self.piece, values)
        elif block is None and is_16_bit(self.parameter):
            values = values.to(torch.float32, copy=True)
            self.extra_digits = ExtraDigits(values, shape_of(self.parameter), is_share=False)

    # The digits that a frozen 16-bit weight has lost, which it needs when it is thawed, saved or given back

    def keep_extra_digits(self, own: torch.Tensor, dtype: torch.dtype) -> None:
        """Keep a share of what this rank would hold at stage 0, unless it loses nothing as `dtype`."""
        self.extra_digits = None
        if dtype not in (torch.float16, torch.bfloat16) or own.dtype == dtype or not self.is_in_engine:
            return
        if not (self.is_common and torch.equal(own.to(dtype).to(own.dtype), own)):  # peers must decide alike
            values = own.reshape(-1)[self.share_of(own.numel())].to(CPU, torch.float32, copy=True)
            self.extra_digits = ExtraDigits(values, own.shape, is_share=True)

    def _lacks_digits(self) -> bool:
        """Whether other ranks have some of the extra digits of this rank's piece."""
        is_share = self.extra_digits is not None and self.extra_digits.is_share
        return is_share and self.replicas.size > 1 and not self.zero.sharding.is_sharded(self.parameter)

    def frozen_weight(self) -> torch.Tensor:
        """This rank's piece of a frozen weight: in fp32 if it has extra digits. Collective."""
        live = self.own_weight()
        if self.extra_digits is None:
            return live
        values = self.extra_digits.values.to(live.device)
        if self._lacks_digits():
            summed = torch.zeros_like(live, dtype=torch.float32)
            summed[self.share_of(len(live))] = values
            dist.all_reduce(summed, group=self.replicas.group)
            values = summed
        return merge_master_weights(values, live)

    def frozen_share(self) -> tuple[torch.Tensor, dict[str, Any] | None]:
        """This rank's share of a frozen weight that has extra digits, and its `saved_place`. It takes no exchange."""
        assert self.extra_digits is not None
        share = self.share_of(self.extra_digits.shape.numel())
        within = slice(share.start - self.piece.start, share.stop - self.piece.start)
        values = self.extra_digits.values if self.extra_digits.is_share else self.extra_digits.values[within]
        with overrides.attribute(self, "piece", replace(self.piece, start=share.start, stop=share.stop)):
            place = self.saved_place()
        return merge_master_weights(values, self.own_weight()[within]), place

    def load_frozen(self, source: "Sliceable", *, keep_edits: bool) -> None:
        """Set a frozen weight to what this rank would hold at stage 0, or with `keep_edits` only its extra digits."""
        shape = shape_of(self.parameter)
        own = source.read(0, shape.numel()).view(shape)
        self.keep_extra_digits(own, self.parameter.dtype)
        if not keep_edits:
            self.zero.sharding.set_live(self.parameter, own)

    # The gradient, once it has been reduced

    def gradient(self) -> tuple[torch.Tensor, float]:
        """This rank's part, to be edited in place, and the loss scale that is still in it."""
        return self.zero.sharding.gradient(self.piece), self.zero.gradient_scale

    def gradient_changed(self) -> None:
        """Tell the engine of such an edit."""
        self.zero.sharding.gradient_changed(self.piece)

    def store_gradient(self, values: torch.Tensor) -> None:
        """Replace this rank's part by unscaled values."""
        gradient, scale = self.gradient()
        values = values.view(gradient.shape)
        if scale != 1 or self.zero.scales_loss:  # an edit must not hide an overflow from the loss scaler
            values = torch.where(gradient.isfinite(), values.to(gradient.device) * scale, gradient)
        if values.data_ptr() != gradient.data_ptr():
            gradient.copy_(values)
        self.gradient_changed()

    def show_gradient(self, values: torch.Tensor) -> tuple[dict[nn.Parameter, torch.Tensor], OwnPart]:
        """Each member's gradient as `driver.gradients()` shows it, and a function that takes this rank's part back."""
        return dict(self.assemble(values)), self._piece_of

    def _piece_of(self, whole: torch.Tensor) -> torch.Tensor:
        return self.own(whole).reshape(-1)[self.piece.start : self.piece.stop]

    def whole_gradient(self, own: torch.Tensor | None = None) -> torch.Tensor:
        """A copy of the gradient that one process would have now, or had when this rank's part was `own`."""
        if own is None:
            gradient, scale = self.gradient()
            own = gradient.to(torch.float32, copy=True).reshape(-1).div_(scale)
        return dict(self.assemble(own.to(self.zero.device)))[self.parameter]

    def set_gradient(self, whole: torch.Tensor) -> None:
        """Replace the gradient by a tensor that is the same on all ranks."""
        self.store_gradient(self._piece_of(whole))

    def discard_gradient(self) -> None:
        """Set the gradient to zero."""
        self.zero.sharding.gradient(self.piece).zero_()
        self.gradient_changed()

    # In a checkpoint

    def saved_place(self) -> dict[str, Any] | None:
        """Where this rank's piece lies in the whole tensor, as a manifest says it, or None if it has none."""
        if self.piece.start == self.piece.stop and not (0 in self.shape and self.replicas.rank == 0):
            return None
        return {"start": self.piece.start, "stop": self.piece.stop}

    def to_save(self, weight: torch.Tensor, state: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
        """This rank's weight and optimizer state, given those that the engine has."""
        return weight, state

    def load(self, weights: dict[nn.Parameter, Any], states: dict[nn.Parameter, Any], *, keep_edits: bool) -> None:
        """Take out of the saved weights and optimizer states what is not the engine's to hold."""
