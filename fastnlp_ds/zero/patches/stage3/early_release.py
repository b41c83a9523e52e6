"""At stage 3, the forward pass of a recomputation releases the weights that backward is using."""

from typing import Any


def keep_for_backward(coordinator: Any) -> None:
    """Keep a module's weights for as long as its backward runs."""
    release = coordinator.release_sub_module

    def release_unless_needed(module: Any, forward: bool = False) -> None:
        if not forward or module.ds_id not in coordinator._PartitionedParameterCoordinator__active_backward_submodules:
            release(module, forward=forward)

    coordinator.release_sub_module = release_unless_needed
