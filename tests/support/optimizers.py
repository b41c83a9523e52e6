"""Optimizers of the kinds that users write."""

import torch


class Lars(torch.optim.Optimizer):
    """It needs whole tensors, counts its steps in its groups and in itself, and assigns its weights anew."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})
        self.count = 0

    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["last"] = 0.5 * state.get("last", 0) + p.grad * (p.data.norm() + 0.1) / (p.grad.norm() + 0.1)
                p.data = p.data - state["last"] * group["lr"] * (1 / group["count"] + 1 / self.count)


class GlobalNorm(torch.optim.SGD):
    """It mixes its parameters, but only when their gradients are large together."""

    def step(self):
        torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1.0)
        super().step()


class Lookahead(torch.optim.Optimizer):
    """It wraps another, shares its groups, and keeps its own state by parameter."""

    def __init__(self, base):
        super().__init__(base.param_groups, base.defaults)
        self.base, self.param_groups, self.slow, self.count = base, base.param_groups, {}, 0

    @torch.no_grad()
    def step(self):
        parameters = [p for group in self.param_groups for p in group["params"]]
        self.slow = self.slow or {p: p.clone() for p in parameters}
        self.base.step()
        self.count += 1
        for p in parameters if self.count % 2 == 0 else ():
            p.copy_(self.slow[p].lerp_(p, 0.5))


class Positional(torch.optim.Optimizer):
    """It takes its rate from the first group, goes by names, and counts its steps in an entry of its state."""

    def __init__(self, model):
        first, *rest = model.named_parameters()
        super().__init__([{"params": [first], "lr": 0.1}, {"params": rest}], {"lr": 1.0})

    @torch.no_grad()
    def step(self):
        self.state["k"] = count = self.state.get("k", 0) + 1
        for group in self.param_groups:
            for name, p in zip(group.get("param_names", ()), group["params"], strict=False):
                if p.grad is not None:
                    self.state[p]["last"] = p.grad * self.param_groups[0]["lr"] * (1 + ("bias" in name)) / count
                    p.sub_(self.state[p]["last"])

    def look_back(self):
        for p in (p for group in self.param_groups for p in group["params"] if "last" in self.state[p]):
            p.data.add_(self.state[p]["last"])


def without_the_head(model):
    return torch.optim.SGD(model.hidden.parameters(), 0.1)


def no_optimizer(model):
    return None


class LateMixing(torch.optim.SGD):
    """It begins to mix its parameters after twenty steps."""

    count = 0

    def step(self):
        self.count += 1
        if self.count > 20:
            torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 0.1)
        super().step()


class Sam(torch.optim.Optimizer):
    """Sharpness-aware minimisation: it climbs, takes the gradient there, and steps from where it was."""

    def __init__(self, parameters):
        super().__init__(parameters, {"radius": 0.2})
        self.base = torch.optim.SGD(self.param_groups, lr=0.1, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def climb(self):
        reached = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in reached]).norm()
        for p in reached:
            self.state[p]["before"] = p.data.clone()
            p.add_(p.grad * self.defaults["radius"] / norm)
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for p, state in self.state.items():
            p.data = state["before"]
        self.base.step()

    def step(self, closure):
        self.climb()
        closure()
        self.descend()


class Polyak(torch.optim.Optimizer):
    """Its rate follows the loss that the closure returns."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        loss = closure()
        reached = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        rate = 0.3 * loss.item() / sum(p.grad.square().sum() for p in reached)
        for p in reached:
            p.data.sub_(rate * p.grad)
        return loss


class ApartLars(Lars):
    mixes_parameters = False


class ApartPositional(Positional):
    mixes_parameters = False
