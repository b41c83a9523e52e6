"""The gradients of what a script trains outside its model, such as a temperature with an optimizer of its own."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.tensors import checksum, nodes_behind
from fastnlp_ds.training.full_tensors.sources import runtime_of
from fastnlp_ds.training.loss.weights import Weight
from fastnlp_ds.zero.optimizer.inner_optimizer import InnerOptimizer

_GONE = 2  # in place of whether a tensor has a gradient


def _instances(objects: list[Any], *roots: type) -> list[Any]:
    """Those of some classes, found without a Python call for each."""
    kinds = list(roots)
    for kind in kinds:
        kinds += kind.__subclasses__()
    return list(compress(objects, map(set(kinds).__contains__, map(type, objects))))


class OutsideGradients:
    """Gives such tensors the `.grad` of all ranks' batches after each backward pass.

    They are those that need a gradient as an epoch begins, or that an optimizer gets later. A perturbation of the
    batch's rows keeps this rank's gradient.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._candidates = WeakIdKeyDictionary()
        self._searched_at: int | None = None  # the latest batch for which a search was considered
        self._num_rows = 0  # of the batch in hand
        self._known: list[weakref.ref[torch.Tensor]] = []  # those that have had a gradient, in one order on all ranks
        self._new: dict[torch.Tensor, torch.Tensor] = {}  # this rank's gradients of the latest pass
        self._added: dict[torch.Tensor, tuple[torch.Tensor, int]] = {}  # in this step, and the version of `.grad` then

    def search_if_due(self, batch: int | None, num_rows: int) -> None:
        """Find the candidates before an epoch's first batch, and batches 2, 4, 8 and so on. None ends an epoch."""
        self._num_rows = num_rows
        if batch is not None and (self._searched_at is None or (batch != self._searched_at and batch.bit_count() == 1)):
            self._search()
        self._searched_at = batch

    def _search(self) -> None:
        # Nothing else tells of a tensor that only a callback or a closure holds.
        objects = _instances(gc.get_objects(), torch.Tensor, torch.optim.Optimizer)
        with torch._C.DisableTorchFunction():
            found = [t for t in _instances(objects, torch.Tensor) if t.requires_grad and t.is_leaf]
            found = [t for t in found if runtime_of(t) is None]
            found = [t for t in found if isinstance(t, nn.Parameter) or t.ndim < 2 or len(t) != self._num_rows]
        optimizers = _instances(objects, torch.optim.Optimizer)
        groups = [group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
        found += [tensor for group in groups for tensor in group["params"] if runtime_of(tensor) is None]
        inners = [optimizer for optimizer in optimizers if isinstance(optimizer, InnerOptimizer)]
        masters = {master for inner in inners for master in getattr(inner, "states", ())}
        found = [
            tensor for tensor in (*found, *self._living()) if tensor not in masters and "ds_id" not in vars(tensor)
        ]
        self._candidates = WeakIdKeyDictionary()
        self._candidates.update(dict.fromkeys(found))

    def note_group(self, tensors: list[torch.Tensor]) -> None:
        """Take on the tensors that an optimizer gets during an epoch, unless they have the rows of the batch."""
        for tensor in tensors if self._searched_at is not None else ():
            if runtime_of(tensor) is None and tensor.shape[:1] != (self._num_rows,):
                self._candidates[tensor] = None

    def _living(self) -> set[torch.Tensor]:
        return {tensor for reference in self._known if (tensor := reference()) is not None}

    @property
    def candidates(self) -> list[torch.Tensor]:
        """The tensors that may get such a gradient."""
        return [tensor for tensor in self._candidates if tensor.requires_grad and runtime_of(tensor) is None]

    def reached_by(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """The candidates in a loss's graph, in its order."""
        leaves = (getattr(node, "variable", None) for node in (nodes_behind([loss]) if self._candidates else ()))
        return [leaf for leaf in leaves if leaf is not None and leaf in self._candidates]

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Surround a backward pass, whose gradients then wait for `publish`."""
        before = {tensor: tensor.grad for tensor in self.candidates}
        for tensor in before:
            tensor.grad = None
        try:
            yield
        finally:
            self._new = {tensor: tensor.grad for tensor in before if tensor.grad is not None}
            for tensor, gradient in before.items():
                tensor.grad = gradient

    @property
    def is_in_use(self) -> bool:
        """Whether any has had a gradient, on this rank at least."""
        return bool(self._new or self._known)

    def scale(self, factor: Weight) -> None:
        """Multiply the gradients of this step, unless the script has used them up."""
        for gradient in self._new.values():
            gradient.mul_(torch.as_tensor(factor).to(gradient))
        for tensor, (added, version) in self._added.items():
            if tensor.grad is not None and tensor.grad._version == version:
                change = added * (torch.as_tensor(factor).to(added) - 1)
                self._added[tensor] = added + change, tensor.grad.add_(change)._version

    def publish(self, loss: torch.Tensor, loss_scale: float) -> None:
        """Add the mean of the ranks' new gradients to `.grad`. Collective."""
        known = self._living()
        strangers = [tensor for tensor in self._new if tensor not in known]
        topic = "the averaging of the gradients of a module outside the model"
        if consistency.compare(topic, None, bool(strangers)).maxima[0]:
            order = {tensor: place for place, tensor in enumerate(self.reached_by(loss))}
            self._admit(sorted(strangers, key=lambda tensor: order.get(tensor, len(order))))
        tensors = [reference() for reference in self._known]
        own = [_GONE if tensor is None else tensor in self._new for tensor in tensors]
        found = collectives.maximum(own) if own else []
        self._known = [reference for reference, flag in zip(self._known, found, strict=True) if flag != _GONE]
        for tensor, flag in zip(tensors, found, strict=True):
            if tensor is not None and flag not in (False, _GONE):
                self._add(tensor, self._new.pop(tensor, None), loss_scale)
        self._new = {}

    def _add(self, tensor: torch.Tensor, own: torch.Tensor | None, loss_scale: float) -> None:
        job = self._job
        mean = (torch.zeros_like(tensor) if own is None else own.to_dense()).to(job.device).contiguous()
        mean = mean / (job.mesh.size * loss_scale)
        dist.all_reduce(mean, group=job.mesh.world.group)
        mean = torch.where(mean.isfinite().all(), mean, 0).to(tensor)  # the model's step is skipped too
        if own is not None and own.is_sparse:
            mean = mean.to_sparse(own.sparse_dim())
        earlier, version = self._added.get(tensor, (mean, -1))
        is_untouched = tensor.grad is not None and tensor.grad._version == version
        tensor.grad = mean.clone() if tensor.grad is None else tensor.grad.add_(mean)
        self._added[tensor] = mean + earlier if is_untouched else mean, tensor.grad._version

    def _admit(self, strangers: list[torch.Tensor]) -> None:
        """Tell which of the ranks' tensors are one: by their values, or if the script set no seed, by their order."""
        reports = collectives.gather([_describe(tensor) for tensor in strangers])
        if reports.count(reports[0]) < len(reports):
            known = self._living()
            own = [(_describe(tensor), tensor) for tensor in self.candidates if tensor not in known]
            wanted = dict.fromkeys(each for report in reports for each in report)
            matches = [[tensor for described, tensor in own if described == each] for each in wanted]
            is_unique = all(len(match) == 1 for match in matches)
            is_unseeded = not all(matches) and all(isinstance(tensor, nn.Parameter) for tensor in strangers)
            is_ambiguous, is_seeded = collectives.maximum([not is_unique, not is_unseeded])
            if not is_ambiguous:
                strangers = [match[0] for match in matches]
            elif is_seeded or len({tuple(shape for shape, _ in report) for report in reports}) > 1:
                raise RuntimeError(
                    "The ranks' losses use tensors outside the model that need a gradient, and it is not clear which "
                    "of them are the same. Make them parameters of the model, or detach them."
                )
        for tensor in strangers:
            tensor.data.copy_(collectives.from_rank_zero(tensor.data, self._job.device))
        self._known += map(weakref.ref, strangers)

    def end_step(self) -> None:
        """Note that a new accumulation begins."""
        self._added = {}


def _describe(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    return tuple(tensor.shape), int(checksum(tensor)[0])
