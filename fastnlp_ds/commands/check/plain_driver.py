"""fastNLP's driver for one device, with stand-ins for what a script may ask of `deepspeed_kwargs` and of our driver."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from fastNLP import TorchSingleDriver

from fastnlp_ds.commands.check.record import Setup
from fastnlp_ds.data import batches
from fastnlp_ds.data.sharding import loaders
from fastnlp_ds.hf import quantized
from fastnlp_ds.nn import ShardedEmbedding
from fastnlp_ds.tensors import moved


class PlainDriver(TorchSingleDriver):  # type: ignore[misc]
    """Trains in fp32. A config's optimizer, scheduler and clipping are applied as a script would apply them.

    :param predictions: what `predict` has returned on the ranks, call by call.
    """

    def __init__(self, model: torch.nn.Module, setup: Setup, predictions: Iterator[Any], **kwargs: Any) -> None:
        for layer in quantized.layers_of(model).values():
            if layer.weight.bnb_quantized:
                quantized.store_as(layer.weight, torch.uint8)  # as an engine has it, so that it is not cast
        torch.nn.Module.float(model)  # a quantised model of Transformers refuses its own `float`
        super().__init__(model, setup.device, torch_kwargs={"set_grad_to_none": setup.set_grad_to_none}, **kwargs)
        self.config = setup.config
        self._max_norm = setup.max_norm
        self._predictions = predictions
        self._schedulers: list[Any] = []
        self._tables = [module for module in model.modules() if isinstance(module, ShardedEmbedding)]

    def setup(self) -> None:
        super().setup()
        for table in self._tables:
            table.state_dict()  # which makes its rows

    def set_optimizers(self, optimizers: Any = None) -> None:
        if {"optimizer", "scheduler"} & self.config.keys():
            from fastnlp_ds.config import schedule

            super().set_optimizers(optimizers or schedule.new_optimizers(self.config["optimizer"], self.model))
            if section := self.config.get("scheduler"):
                self._schedulers = [schedule.new_scheduler(section, optimizer) for optimizer in self.optimizers]
        else:
            super().set_optimizers(optimizers)

    def step(self) -> None:
        """Clip and step, unless a gradient is not finite. Rows of a ShardedEmbedding that were not used stay."""
        parameters = [p for each in self.optimizers for group in each.param_groups for p in group["params"]]
        if not all(p.grad.sum().isfinite() for p in parameters if p.grad is not None):
            return
        if self._max_norm:
            torch.nn.utils.clip_grad_norm_(parameters, self._max_norm)
        with self._keeping_unused_rows():
            super().step()
        for scheduler in self._schedulers:
            scheduler.step()

    @contextmanager
    def _keeping_unused_rows(self) -> Iterator[None]:
        weights = [table.weight for table in self._tables if table.weight.grad is not None]
        before = {weight: {key: rows.clone() for key, rows in self._rows_of(weight).items()} for weight in weights}
        yield
        for weight, kept in before.items():
            assert weight.grad is not None
            is_used = weight.grad.any(1, keepdim=True)
            for key, rows in self._rows_of(weight).items():
                torch.where(is_used, rows, kept.get(key, rows.new_zeros(())), out=rows)

    def _rows_of(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """A table's rows, and its optimizer's state for them."""
        state = {key: value for optimizer in self.optimizers for key, value in optimizer.state.get(weight, {}).items()}
        return {"weight": weight.detach()} | {key: v for key, v in state.items() if getattr(v, "ndim", 0) == 2}

    def check_dataloader_legality(self, dataloader: Any) -> None:
        """The ranks have checked it, and take one without a length."""

    def set_dist_repro_dataloader(self, dataloader: Any, dist: Any = None, reproducible: bool = False) -> Any:
        return loaders.unsplit(dataloader)

    def move_data_to_device(self, batch: Any) -> Any:
        return moved(batch, self.data_device) if batches.is_other_mapping(batch) else super().move_data_to_device(batch)

    def model_call(self, batch: Any, fn: Any, signature_fn: Any) -> Any:
        by_name = batches.is_other_mapping(batch) and not batches.is_wanted_whole(batch, signature_fn or fn)
        return super().model_call(dict(batch) if by_name else batch, fn, signature_fn)

    def weights(self, parameters: Any = None, *, write: bool = False) -> AbstractContextManager[None]:
        """They are whole already."""
        return nullcontext()

    @contextmanager
    def gradients(self, parameters: Iterable[torch.Tensor] | None = None, *, whole: bool = True) -> Iterator[Any]:
        """Each `.grad` by name."""
        wanted = set(self.model.parameters() if parameters is None else parameters)
        yield {name: p.grad for name, p in self.model.named_parameters() if p in wanted and p.grad is not None}

    def predict(self, dataloader: Any) -> Any:
        """What the ranks have predicted at this point."""
        return next(self._predictions)

    def all_gather(self, obj: Any, group: Any = None) -> list[Any]:
        return [obj]

    def do_nothing(self, *args: Any, **kwargs: Any) -> None:
        """Stand in for saving, and for loading: the weights come from the ranks."""

    save_model = save_pretrained = save_checkpoint = load_model = close = do_nothing
