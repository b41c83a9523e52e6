"""The optimizers that a config can name and torch lacks."""

from typing import Any

import torch


class Lamb(torch.optim.Optimizer):
    """LAMB with the arguments and defaults of DeepSpeed's, which needs CUDA and a compiler."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        adam = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, adam | {"max_coeff": max_coeff, "min_coeff": min_coeff})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Take Adam's update, scaled for each parameter by the ratio of its norm to the update's."""
        for group in self.param_groups:
            first, second = group["betas"]
            for weight in (parameter for parameter in group["params"] if parameter.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                state["step"] = count = state["step"] + 1
                state["exp_avg"].lerp_(weight.grad, 1 - first)
                state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second)
                update = state["exp_avg"] / (state["exp_avg_sq"].sqrt() + group["eps"]) + group["weight_decay"] * weight
                size = weight.norm()
                stride = update.norm()
                trust = (size / stride).clamp(group["min_coeff"], group["max_coeff"]).where(size * stride > 0, 1)
                correction = (1 - second**count) ** 0.5 / (1 - first**count) if group["bias_correction"] else 1
                weight.sub_(update.mul_(trust), alpha=group["lr"] * correction)


class UncorrectedAdam(torch.optim.Optimizer):
    """DeepSpeed's Adam with `bias_correction` off, as BERT was trained."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adam_w_mode: bool = True,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "adam_w_mode": adam_w_mode}
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Move each weight by the ratio of its moments as they are, however few steps they have seen."""
        for group in self.param_groups:
            first, second = group["betas"]
            decay = group["weight_decay"]
            for weight in (parameter for parameter in group["params"] if parameter.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                gradient = weight.grad if group["adam_w_mode"] else weight.grad + decay * weight
                state["exp_avg"].lerp_(gradient, 1 - first)
                state["exp_avg_sq"].lerp_(gradient.square(), 1 - second)
                weight.mul_(1 - group["lr"] * decay * group["adam_w_mode"])
                weight.addcdiv_(state["exp_avg"], state["exp_avg_sq"].sqrt().add_(group["eps"]), value=-group["lr"])
