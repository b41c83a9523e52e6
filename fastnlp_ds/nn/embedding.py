"""An embedding table that is split over the ranks by row."""

import copy
import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.nn import rows
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.nn.lookup import Lookup
from fastnlp_ds.nn.spread import WHOLE_FIX, SpreadLayer, refuse_unlinked

EDITED = (
    "The weight of a ShardedEmbedding was changed while it held no rows, and that is lost. To initialise it, pass "
    "std=... or use from_pretrained. Under a Trainer, read it in `with trainer.driver.weights():`, and pass "
    "write=True to edit it."
)


class TableWeight(nn.Parameter):
    """This rank's rows. Until they are made, and while a Trainer holds them, it is one row of NaN."""

    @property
    def data(self) -> torch.Tensor:
        """The values. Unlike torch's `.data` it counts edits, so that one of the row of NaN is noticed."""
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        vars(torch._C.TensorBase)["data"].__set__(self, values)


class ShardedEmbedding(SpreadLayer):
    """nn.Embedding for a table larger than a device. Of N ranks, rank i mod N holds row i, and all must call it.

    The rows are made at first use, so it can be built before the ranks start. A seed gives one table at any N.

    :param std: of the normal distribution that the rows are drawn from.
    :param capacity: exchange buffers of this many distinct ids per peer, whatever the batch. When one overflows, all
        ranks use exact sizes for that call. By default they always do.
    :param hot_ids: frequent ids, whose rows every rank keeps a copy of.
    """

    _spreads = "rows"
    _output_like: torch.Tensor | None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        std: float = 1.0,
        capacity: int | None = None,
        hot_ids: Iterable[int] | torch.Tensor = (),
    ) -> None:
        super().__init__()
        sizes = {"num_embeddings": num_embeddings, "embedding_dim": embedding_dim, "capacity": capacity}
        for name, size in sizes.items():
            if not (size is None and name == "capacity") and not (hasattr(size, "__index__") and size and size > 0):
                raise ValueError(f"{name} must be a positive integer, not {size!r}.")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx={padding_idx} is not among the {num_embeddings} rows.")
        hot = torch.as_tensor(hot_ids if torch.is_tensor(hot_ids) else list(hot_ids), device=CPU).long().unique()
        if len(odd := hot[(hot < 0) | (hot >= num_embeddings)]):
            raise ValueError(f"hot_ids holds {int(odd[0])}, and the rows are 0 to {num_embeddings - 1}.")
        self.num_embeddings = int(num_embeddings)
        self.embedding_dim = int(embedding_dim)
        self.std = std
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.weight: nn.Parameter = TableWeight(torch.full((1, embedding_dim), torch.nan))
        self._first_version = self.weight._version
        self.register_buffer("_output_like", None, persistent=False)  # a buffer, so that it follows `.float()`
        self._lookup = Lookup(self.num_embeddings, self.padding_idx, capacity and int(capacity), hot)
        self._source: int | torch.Tensor = int(torch.randint(2**31, (), device=CPU))  # a seed, or the whole table
        self._peers: Peers | None = None  # among which the rows are split, once they are made
        self._alone = False
        self._trained_rows: tuple[torch.Tensor, torch.dtype] | None = None  # a Trainer's fp32 rows, and its precision

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.weight.__class__ = TableWeight
        self._first_version = self.weight._version

    @classmethod
    def from_pretrained(
        cls, weight: torch.Tensor, *, freeze: bool = False, padding_idx: int | None = None, **options: Any
    ) -> "ShardedEmbedding":
        """Build a table from whole weights, which may be memory-mapped. It trains by default."""
        weight = torch.as_tensor(weight)
        if weight.dim() != 2 or not weight.is_floating_point():
            raise ValueError(f"weight must be floating-point [rows, width], not {weight.dtype} {list(weight.shape)}.")
        layer = cls(len(weight), weight.shape[1], padding_idx, **options).to(weight.dtype)
        layer.requires_grad_(not freeze)
        layer._source = weight.detach()
        return layer

    @property
    def sent_bytes(self) -> int:
        """The bytes of ids, rows and gradients that this rank has sent to others."""
        return self._lookup.sent_bytes

    @property
    def num_fallbacks(self) -> int:
        """How many calls overflowed `capacity`."""
        return self._lookup.num_fallbacks

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Look ids up. Every rank must call it."""
        _refuse_ddp(self.weight)
        own, peers = self._own_rows()
        if not self._trained_rows:
            refuse_unlinked(
                peers,
                "This ShardedEmbedding is no part of the Trainer's model, so the ranks would wait for each other in "
                "it. Make a teacher a frozen submodule of the model, or give it an nn.Embedding.",
            )
        dtype = self._trained_rows[1] if self._trained_rows else own.dtype
        found = self._announced(dtype, lambda: self._lookup(ids, self.weight, own, dtype, peers))
        found = found if self._output_like is None else found.to(self._output_like.dtype)
        return found.to(ids.device) if own.device.type == CPU else found

    def _serve(self, dtype: torch.dtype, variant: int) -> None:
        own, peers = self._own_rows()
        self._lookup(own.new_empty(0, dtype=torch.int64), self.weight, own, dtype, peers)

    def full_weight(self) -> torch.Tensor:
        """A copy of the whole table on the host. Every rank must call it."""
        if self._link:
            self._link.refuse_alone()
        own, peers = self._own_rows()
        return rows.gather(own, self.num_embeddings, peers)

    def _own_rows(self) -> tuple[torch.Tensor, Peers]:
        if self._trained_rows and self._peers:
            return self._trained_rows[0], self._peers
        peers = Peers() if self._alone else Peers.of(None)
        if peers != self._peers:
            with torch.inference_mode(False):
                own = self._own_part(self._reader(), peers, self.weight.device, self.weight.dtype)
            self.weight.data = own
            self.weight.grad = None
            self._peers = peers
            self._source = 0
            _follow_in_optimizers()
        return self.weight, peers

    def _check_untouched(self) -> None:
        if self.weight.is_meta:
            raise ValueError(
                "This ShardedEmbedding was built on the meta device, as inside Transformers' from_pretrained. Load the "
                "model with nn.Embedding, and then put ShardedEmbedding.from_pretrained(its weight) in its place."
            )
        if self._peers is None and (self.weight._version != self._first_version or not self.weight.isnan().all()):
            raise ValueError(EDITED)

    def _reader(self) -> rows.RowSource:
        """Of the whole table."""
        self._check_untouched()
        if self._peers and self._peers.size > 1:
            raise RuntimeError(
                f"This table is split over {self._peers.size} ranks, which are no longer the ones running. Take its "
                f"full_weight() while they run, and build another with from_pretrained."
            )
        source = self.weight if self._peers else self._source
        if isinstance(source, int):
            return functools.partial(self._draw, torch.Generator().manual_seed(source))
        return lambda low, high: source[low:high]

    def _own_part(self, read: rows.RowSource, peers: Peers, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        count = len(range(peers.rank, self.num_embeddings, peers.size))
        own = torch.empty(count, self.embedding_dim, dtype=dtype, device=device)
        rows.fill(own, self.num_embeddings, peers, read)
        return own

    def _draw(self, generator: torch.Generator, low: int, high: int) -> torch.Tensor:
        drawn = torch.empty(high - low, self.embedding_dim, dtype=torch.float32, device=CPU)
        drawn.normal_(std=self.std, generator=generator)
        if self.padding_idx is not None and low <= self.padding_idx < high:
            drawn[self.padding_idx - low] = 0
        return drawn

    def _join_trainer(self, own: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Give a Trainer the rows. What ZeRO then sees of this layer is a single row, with a gradient of zero."""
        self._peers = Peers.of(None)
        self._source = 0
        self.weight.__class__ = nn.Parameter  # an engine edits it through `.data`
        self._trained_rows = (own, dtype)
        self._alone = False
        self._lookup.holding = True
        self.weight.data = self.weight.new_full((1, self.embedding_dim), torch.nan)
        self.weight.grad = None
        return own

    def _leave_trainer(self) -> None:
        assert self._trained_rows is not None
        self.weight.__class__ = TableWeight
        self.weight.data = self._trained_rows[0].to(CPU)
        self._trained_rows = None
        self._lookup.holding = False

    @contextmanager
    def _whole(self, *, write: bool) -> Iterator[None]:
        """For a while, a table on the host that needs no other rank."""
        lent = self._trained_rows
        peers = self._peers
        link = self._link
        placeholder = self._parameters["weight"]
        assert lent and peers and placeholder is not None
        whole = self._parameters["weight"] = TableWeight(self.full_weight(), placeholder.requires_grad)
        self._trained_rows = None
        self._peers = Peers()
        self._link = None
        self._alone = True
        self._lookup.holding = False
        like = self._output_like
        self._output_like = torch.empty(0, dtype=lent[1])
        version = whole._version
        try:
            yield
        finally:
            self._output_like = like
            self._trained_rows = lent
            self._peers = peers
            self._link = link
            self._alone = False
            self._lookup.holding = True
            self._parameters["weight"] = placeholder
        if write or whole._version != version:
            rows.fill(lent[0], self.num_embeddings, peers, lambda low, high: whole[low:high])

    def _as_whole(self) -> dict[str, Any]:
        """The attributes in which a copy differs whose `weight` is the whole table."""
        lookup = copy.copy(self._lookup)
        lookup.holding = False
        return {"_trained_rows": None, "_peers": Peers(), "_alone": True, "_lookup": lookup}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        own, peers = self._own_rows()
        if self._trained_rows and keep_vars:
            destination[f"{prefix}weight"] = self.weight
        elif self._link and (whole := self._link.read_whole(self.weight)) is not None:
            destination[f"{prefix}weight"] = whole
        elif peers.size > 1:
            raise RuntimeError(
                f"This ShardedEmbedding is spread over the ranks, so state_dict() would hold only this rank's part. "
                f"{WHOLE_FIX if self._trained_rows else 'On every rank, take its full_weight().'}"
            )
        else:
            destination[f"{prefix}weight"] = own if keep_vars else own.detach()

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        _: Any,
        __: bool,
        missing: list[str],
        odd: list[str],
        errors: list[str],
    ) -> None:
        """It takes a whole `weight`, or this rank's rows, as files that users have stored hold them."""
        world = Peers.of(None)
        whole_key = f"{prefix}weight"
        own_key = f"{prefix}weight_rank{world.rank}_of_{world.size}"
        odd += [key for key in state if key.startswith(prefix) and key not in (whole_key, own_key)]
        shape = (self.num_embeddings, self.embedding_dim)
        if whole_key in state and state[whole_key].shape != shape:
            errors.append(f"size mismatch for {whole_key}: {tuple(state[whole_key].shape)}, and the table is {shape}.")
        elif whole_key in state and self._peers is None:
            self._source = state[whole_key].detach().clone()
        elif whole_key in state:
            own, peers = self._own_rows()
            rows.fill(own, self.num_embeddings, peers, lambda low, high: state[whole_key][low:high])
        elif own_key in state:
            self._own_rows()[0].detach().copy_(state[own_key])
        else:
            missing.append(whole_key)


def _refuse_ddp(weight: nn.Parameter) -> None:
    wrapper = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if wrapper is not None and any(weight is other for other in wrapper._module_parameters):
        raise RuntimeError(
            "DistributedDataParallel would average rows of a ShardedEmbedding that have nothing to do with each "
            "other. Pass the Trainer deepspeed_kwargs, or wrap only the rest of the model."
        )


@functools.cache
def _follow_in_optimizers() -> None:
    """Adagrad sizes its state when it is built, which may be before the rows are made."""

    def resize(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not isinstance(optimizer, torch.optim.Adagrad):
            return
        for weight, state in optimizer.state.items():
            if isinstance(weight, TableWeight) and len(state.get("sum", ())) == 1 != len(weight):
                state["sum"] = state["sum"].to(weight).repeat(len(weight), 1)

    register_optimizer_step_pre_hook(resize)
