"""Telling a model's *layers*, which only give outputs, from the modules that compute the loss or keep state."""

import numpy as np
import torch
from torch import nn

from fastnlp_ds.authorship import users_hooks
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.trial.snapshot import Change


class Layers:
    """Takes the outermost modules with weights for layers, until a trial's run shows that it must look into one."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parents: dict[nn.Module, set[nn.Module]] = {}
        self._opened = {model}
        self.modules: list[nn.Module] = []  # all of the model's
        self.names: dict[nn.Module, str] = {}  # of the layers
        self.open_modules: list[nn.Module] = []  # those that are no layer, and lie within none
        self.stateful: set[nn.Module] = set()  # those that store something of their rows, or hold one that does
        self.update()

    def update(self) -> None:
        """Find the layers anew."""
        names = {module: name for name, module in self._model.named_modules()}
        self.modules = list(names)
        self._parents = {module: set() for module in names}
        for module in names:
            for child in module.children():
                self._parents[child].add(module)
        self.names = {}
        self.open_modules = []
        waiting = [self._model]
        while waiting:
            module = waiting.pop()
            computes = type(module).forward is not nn.Module.forward and next(module.parameters(), None) is not None
            if isinstance(module, SpreadLayer) or (computes and module not in self._opened):
                self.names[module] = names[module]
            else:
                self.open_modules.append(module)
                waiting += module.children()

    def note_call(self, module: nn.Module) -> None:
        """Note a call from outside any layer. The step may reach into what was taken for one."""
        if module not in self.names and module not in self.open_modules:
            for parent in self._parents.get(module, ()):
                self._mark(parent, self._opened)

    def note_outputs(self, module: nn.Module, outputs: list[torch.Tensor]) -> None:
        """Note what a module has returned for several rows. A single number is a loss."""
        if any(tensor.requires_grad and tensor.numel() == 1 for tensor in outputs):
            self._mark(module, self._opened)

    def note_change(self, change: Change, num_rows: int) -> None:
        """Note what a module, or a hook on it, has stored."""
        if isinstance(change.root, nn.Module):
            modules = [change.root]
        else:  # a hook stands outside its module's forward
            hooked = [module for module in self.modules if any(h is change.root for h in users_hooks([module]))]
            modules = [parent for module in hooked for parent in self._parents[module]]
        stored = [tensor for tensor in tensors_in(change.value) if tensor.is_floating_point()]
        has_rows = any(change.in_place or tensor.requires_grad or tensor.shape[:1] == (num_rows,) for tensor in stored)
        for module in modules:
            self._mark(module, self._opened)
            if has_rows or isinstance(change.value, np.ndarray):
                self._mark(module, self.stateful)

    def _mark(self, module: nn.Module, marked: set[nn.Module]) -> None:
        if module not in marked:
            marked.add(module)
            for parent in self._parents.get(module, ()):
                self._mark(parent, marked)
