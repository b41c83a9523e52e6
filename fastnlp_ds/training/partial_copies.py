"""What a copy, a pickle or a state dict of a model in training leaves out, and a warning if that includes weights."""

from typing import Any

from torch import nn

from .. import messages, overrides
from ..distributed.job import in_user_code
from ..nn import MoE, ShardedEmbedding
from ..nn.spread import SpreadLayer


def leave_out_ours(module: nn.Module, attributes: dict[str, Any]) -> None:
    """Take what this package has attached to a module out of the attributes that a copy of it will get."""
    overrides.remove_forwards(attributes)
    if isinstance(module, MoE) and in_user_code():  # where all experts read whole
        attributes.pop("_link", None)
    elif attributes.get("_link"):
        _warn_of_part("a copy or pickle of the model")


def before_state_dict(model: nn.Module, prefix: str, keep_vars: bool) -> None:
    """A hook for a model with spread layers."""
    partial = ShardedEmbedding if in_user_code() else SpreadLayer
    if not keep_vars and any(isinstance(module, partial) and module._link for module in model.modules()):
        _warn_of_part("the model's state_dict()")


def _warn_of_part(action: str) -> None:
    messages.warn_once(
        f"With experts or tables spread over ranks, {action} holds only this rank's part. Use trainer.save_model, or "
        f"do it on every rank under `with trainer.driver.weights():`."
    )
