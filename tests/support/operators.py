"""Counting the operators that a block runs."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    """Counts, by name, those that are no views."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default and not torch.is_tensor(args[0]):
            return args[0]  # a mode gets a number that autograd has saved as that number
        if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
            self.counts[operator.name()] += 1
        return operator(*args, **kwargs or {})
