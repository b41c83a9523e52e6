"""`driver.close()`: handing the model and its optimizers back to plain PyTorch."""

import torch

from fastnlp_ds import messages
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer import user_optimizer


def close(runtime: Runtime) -> None:
    """Release the model with its gradients and the optimizer's state, and onto the device if it fits there."""
    step = runtime.step
    device = runtime.device
    accelerator = runtime.accelerator
    runtime.check_edits()
    trained = [parameter for group in runtime.trained_groups() for parameter in group]
    wholes = ((p, step.gradients.whole(p)) for p in trained if step and layout_of(p).is_in_engine)
    gradients = {parameter: values.to(CPU) for parameter, values in wholes if values is not None}
    runtime.release(keep_optimizer_state=True)
    runtime.zero.forget_engine()
    while gradients:
        parameter, gradient = gradients.popitem()
        parameter.grad = torch.empty_like(parameter).copy_(gradient) if gradient.shape == parameter.shape else None
    states = [state for optimizer in runtime.optimizer or () for state in optimizer.state.values()]
    weights = [(parameter, parameter.grad) for parameter in runtime.model.parameters()]
    num_bytes = sum(tensor.nbytes for tensor in tensors_in([weights, states]))
    if collectives.maximum([not accelerator.on_cpu and num_bytes > accelerator.free_bytes(1)]) == [1]:
        messages.info(f"The model and its optimizer's state do not fit {device}, so they are left on the CPU.")
        runtime.model.to(CPU)
        runtime.views.restore((), torch.device(CPU))
    else:
        runtime.model.to(device)
    for optimizer in runtime.optimizer or ():
        user_optimizer.move_state(optimizer)
