"""A simulation on the CPU of torch's flash kernel for packed rows on CUDA, with its limits.

The operator's signature and its derivative are torch's own. Only the two kernels behind them are made here.
They also take fp32, which the real ones refuse, so that a test can be exact.
"""

import functools
import inspect
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from fastnlp_ds.devices.fused import attention, proof


def _attend(query, key, value, bounds, key_bounds, most, most_keys, dropout, is_causal, seed, **named):
    assert query.dtype == key.dtype == value.dtype and key.shape == value.shape
    assert query.shape[2] == key.shape[2] <= 256 and key.shape[2] % 8 == 0 and query.shape[1] % key.shape[1] == 0
    assert all(each.stride(-1) == 1 for each in (query, key, value)) and len(bounds) == len(key_bounds) <= 2**16
    for own, longest, states in ((bounds, most, query), (key_bounds, most_keys, key)):
        assert own.dtype == torch.int32 and own[0] == 0 and own[-1] == len(states) and own.diff().max() <= longest
    before, after = (named.get(f"window_size_{side}", -1) for side in ("left", "right"))
    generator = torch.Generator().manual_seed(int(seed))
    queries, keys, values = (
        each.float().repeat_interleave(query.shape[1] // each.shape[1], 1).transpose(0, 1)
        for each in (query, key, value)
    )
    outputs = []
    for own, seen in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        scores = queries[:, slice(*own)] @ keys[:, slice(*seen)].mT * named["scale"]
        ahead = torch.arange(-scores.shape[2], 0) - torch.arange(-scores.shape[1], 0)[:, None]
        is_hidden = (ahead > 0) & is_causal | (ahead > after) & (after >= 0) | (-ahead > before) & (before >= 0)
        weights = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
        weights = weights * (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout)
        outputs.append((weights @ values[:, slice(*seen)]).transpose(0, 1))
    return torch.cat(outputs).to(query.dtype)


@contextmanager
def simulated(change=lambda named: named):
    """A block in which the CPU has the kernel. It gives a list that gets each call's number of rows.

    :param change: edits the keywords of each call, to break the kernel.
    """
    calls = []

    def forward(query, key, value, bounds, *settings, **named):
        calls.append(len(bounds) - 1)
        seed = torch.randint(2**31, ()) if settings[3] else torch.tensor(0)
        with torch.autocast("cpu", enabled=False):
            output = _attend(query, key, value, bounds, *settings[:5], seed, **change(named))
        return output, torch.empty(0), seed, torch.empty(0), torch.empty(0)

    def backward(gradient, query, key, value, _, __, *settings, **named):
        with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), usual), torch.enable_grad():
            states = [each.detach().requires_grad_() for each in (query, key, value)]
            return torch.autograd.grad(_attend(*states, *settings[:7], **change(named)), states, gradient)

    usual = torch._C._dispatch_tls_local_exclude_set()  # a kernel runs with autograd switched off
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(attention, "has_packed_attention", lambda device, dtype: True),
        mock.patch.object(attention, "_most_cuda_head_size", lambda device: 256),
        mock.patch.object(attention, "is_proven", functools.cache(inspect.unwrap(proof.is_proven))),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
