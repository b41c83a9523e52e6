"""Stage 3 takes every parameter for a sharded one, also those of a head or an adapter that was added since."""

from typing import Any

from deepspeed.runtime.zero import (
    partitioned_param_coordinator,
)


def pass_over_new_parameters() -> None:
    """Have it list only those that it has sharded."""

    def sharded(module: Any, recurse: bool = False) -> list[tuple[str, Any]]:
        own = module.named_parameters() if recurse else module._parameters.items()  # the second is much quicker
        return [(name, p) for name, p in (*own, *module.ds_external_parameters()) if hasattr(p, "ds_id")]

    partitioned_param_coordinator.get_all_parameters = sharded
