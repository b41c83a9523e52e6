"""The four ZeRO stages, as objects that answer what other code would otherwise branch on."""

from dataclasses import dataclass

from fastnlp_ds.config.presets import Config, strategy_of
from fastnlp_ds.zero.reducers import FlatReducer, LockstepReducer, OrderedReducer, Reducer
from fastnlp_ds.zero.sharding import FlatLayout, Layout, ParameterLayout


@dataclass(frozen=True)
class Stage:
    """How a stage lays its tensors out and averages its gradients. `leaner` is the strategy for less memory."""

    number: int
    layout: type[Layout]
    reducer: type[Reducer]
    leaner: str


STAGES = (
    Stage(0, Layout, Reducer, "deepspeed_stage_2"),
    Stage(1, FlatLayout, FlatReducer, "deepspeed_stage_2"),
    Stage(2, FlatLayout, OrderedReducer, "deepspeed_stage_3"),
    Stage(3, ParameterLayout, LockstepReducer, "deepspeed_stage_3_offload"),
)


def stage_of(config: Config) -> Stage:
    """The stage that a config asks for."""
    return STAGES[strategy_of(config).stage]
