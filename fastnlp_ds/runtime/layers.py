"""A model's experts and sharded tables, for as long as it is in an engine."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.optim import Optimizer

from ..config.presets import Config
from ..config.resolve import DTYPES, precision_of
from ..nn.exchange import Peers
from ..nn.spread import SpreadLayer
from . import tables
from .experts import Experts
from .launch import World
from .rollcall import RollCall
from .state import Reentrant
from .tables import Table


class SpreadLayers:
    def __init__(self, model: nn.Module, optimizer: Optimizer | None, config: Config, world: World) -> None:
        """Collective. It leaves each rank its own part of them."""
        self.experts = Experts(model, config, world)
        dtype = DTYPES[precision_of(config)]
        made = [Table(layer, optimizer, dtype, world) for layer in tables.layers(model).values()]
        self.tables: dict[nn.Parameter, Table] = {table.stand_in: table for table in made}
        peers: dict[SpreadLayer, Peers] = {**self.experts.peers, **{table.layer: table.peers for table in made}}  # type: ignore[dict-item]
        self._layers = list(peers)
        self.whole = Reentrant(self._whole) if peers else self._whole
        self._handles = self.experts.refuse_gradients_of_absent()
        self.roll_call = None
        if peers and world.size > 1:
            paths = {module: path or "the model" for path, module in model.named_modules()}
            in_training = config["zero_optimization"]["stage"] < 3
            self.roll_call = RollCall({layer: paths[layer] for layer in peers}, world, in_training=in_training)
            for layer, own in peers.items():
                layer._link = self.roll_call.link(layer, own)

    @staticmethod
    def none(world: World) -> "SpreadLayers":
        return SpreadLayers(nn.Module(), None, {"zero_optimization": {"stage": 0}}, world)

    def __bool__(self) -> bool:
        return bool(self._layers)

    @contextmanager
    def _whole(self, *, write: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.experts.whole())
            for table in self.tables.values():
                stack.enter_context(table.layer._whole(write=write))
            yield

    def release(self, *, keep_optimizer_state: bool) -> None:
        for handle in self._handles:
            handle.remove()
        for layer in self._layers:
            layer._link = None
        for table in self.tables.values():
            table.release(keep_optimizer_state=keep_optimizer_state)
