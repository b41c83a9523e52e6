"""The four ZeRO stages, as objects that answer what other code would otherwise branch on."""

from dataclasses import dataclass

from fastnlp_ds.config.presets import Config, strategy_of
from fastnlp_ds.zero.reducers import FlatReducer, LockstepReducer, OrderedReducer, Reducer
from fastnlp_ds.zero.sharding import FlatSharding, Sharding
from fastnlp_ds.zero.stage3.sharding import ParameterSharding


@dataclass(frozen=True)
class Stage:
    """How a stage lays its tensors out and averages its gradients. `leaner` is the strategy for less memory."""

    number: int
    sharding: type[Sharding]
    reducer: type[Reducer]
    leaner: str


STAGES = (
    Stage(0, Sharding, Reducer, "deepspeed_stage_2"),
    Stage(1, FlatSharding, FlatReducer, "deepspeed_stage_2"),
    Stage(2, FlatSharding, OrderedReducer, "deepspeed_stage_3"),
    Stage(3, ParameterSharding, LockstepReducer, "deepspeed_stage_3_offload"),
)


def stage_of(config: Config) -> Stage:
    """The stage that a config asks for."""
    return STAGES[strategy_of(config).stage]
