"""Stepping an optimizer that must see all its parameters: every rank gathers them, and takes the same whole step."""

from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.zero.optimizer.block_state import Stepped
from fastnlp_ds.zero.optimizer.inner_optimizer import showing
from fastnlp_ds.zero.optimizer.traits import wrapped_by
from fastnlp_ds.zero.optimizer.user_optimizer import move_state

if TYPE_CHECKING:
    from fastnlp_ds.zero.engine import Zero


def step(zero: "Zero", optimizer: Optimizer, call: Callable[[], Any], active: Container[nn.Parameter]) -> None:
    """Run `call` on whole fp32 weights and gradients, and store the new weights. Collective."""
    assert zero.inner is not None
    device = CPU if zero.engine.zero_offload_optimizer() else zero.device
    layouts = [zero.layout(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    layouts = [layout for layout in layouts if layout.is_trained]
    stepped: Stepped = {}
    for layout in layouts:
        is_at_hand = layout.is_common and layout.has_whole_weight(rounded=False)
        weight = layout.parameter.data.float() if is_at_hand else layout.whole_weight()
        gradient = layout.whole_gradient().to(device) if layout.holder in active else None
        stepped[layout.parameter] = weight.to(device), gradient
    with showing(stepped), zero.inner.around_step(optimizer, stepped):
        if device != zero.device:  # the user's code gets the state on the card
            for each in (optimizer, *wrapped_by(optimizer)):
                move_state(each)
        call()
    for layout in layouts:
        layout.set_weight(stepped.pop(layout.parameter)[0])
