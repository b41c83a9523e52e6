"""Stage 3 frees a gathered weight whatever was done to it, and fails on one that is still held."""

from typing import Any

from deepspeed.runtime.zero import (
    Init,
)


def keep_edits() -> None:
    """Copy an edit into this rank's shard first, and leave a weight that is held as it is."""
    partition = Init._partition

    def keeping(init: Any, param_list: list[Any], has_been_updated: bool = False, **kwargs: Any) -> None:
        for parameter in param_list:
            if (gathering := vars(parameter).get("ds_gathering")) is None:
                partition(init, [parameter], has_been_updated=has_been_updated, **kwargs)
                continue
            gathering.keep_edit(parameter, surely=has_been_updated)
            if not parameter.ds_active_sub_modules:
                partition(init, [parameter], **kwargs)

    Init._partition = keeping
