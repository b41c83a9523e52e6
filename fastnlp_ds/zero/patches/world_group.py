"""DeepSpeed makes a second group of all ranks, with a timeout and buffers of its own."""

from typing import Any

from deepspeed.utils import groups


def reuse_world_group(world: Any) -> None:
    """Have it use the group that exists."""
    groups._WORLD_GROUP = groups._WORLD_GROUP or world
