"""npu_fusion_attention in the TND layout, with its documented limits. It runs the formula on the host, row by row."""

from itertools import pairwise

import torch

from . import kernels, npu
from .operators import CALLS

_MOST = 2**31 - 1


class _OnHost(torch.autograd.Function):
    """One node of the card's, as the real operator is. Nodes of the host's would change the order of backward."""

    @staticmethod
    def forward(ctx, run, *states):
        ctx.run = run
        ctx.save_for_backward(*states)
        return kernels.to_card(run(*map(kernels.to_host, states)), states[0].device.index)

    @staticmethod
    def backward(ctx, gradient):
        states = [kernels.to_host(each.detach()).requires_grad_() for each in ctx.saved_tensors]
        with torch.enable_grad():
            found = torch.autograd.grad(ctx.run(*states), states, kernels.to_host(gradient))
        return None, *(kernels.to_card(each.contiguous(), gradient.device.index) for each in found)


def _check_limits(query, key, value, head_num, query_ends, key_ends):
    assert npu.get_device_name() not in ("Ascend910A", "Ascend910B"), "the first generation has no such operator"
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert query.ndim == 3 and key.shape == value.shape and 1 <= query.shape[2] == key.shape[2] <= 768
    assert head_num == query.shape[1] <= 256 and head_num % key.shape[1] == 0
    for ends, states in ((query_ends, query), (key_ends, key)):
        assert isinstance(ends, list | tuple) and all(type(end) is int for end in ends)
        assert len(ends) == len(query_ends) <= 1024 and ends[0] > 0 and ends[-1] == len(states) <= 10**6


def _reach(atten_mask, sparse_mode, pre_tockens, next_tockens):
    """How far back and ahead a query sees. Without a mask the mode has no effect, and a wrong one gives no error."""
    if atten_mask is None:
        return _MOST, _MOST
    assert sparse_mode in (3, 4), "only the modes that take the compressed mask are simulated"
    assert kernels.on_npu(atten_mask) and not atten_mask.is_inference()
    assert torch.equal(kernels.to_host(atten_mask), torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1))
    return (_MOST, 0) if sparse_mode == 3 else (pre_tockens, next_tockens)


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=_MOST,
    next_tockens=_MOST,
    inner_precise=0,
    prefix=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
):
    assert input_layout == "TND" and pse is padding_mask is prefix is None and 0 < keep_prob <= 1
    _check_limits(query, key, value, head_num, actual_seq_qlen, actual_seq_kvlen)
    before, after = _reach(atten_mask, sparse_mode, pre_tockens, next_tockens)
    CALLS["npu_fusion_attention"] += 1
    seed = int(kernels.to_host(torch.randint(2**31, (), device=query.device))) if keep_prob < 1 else 0

    def run(*states):
        generator = torch.Generator().manual_seed(seed)
        queries, keys, values = (x.float().repeat_interleave(head_num // x.shape[1], 1).transpose(0, 1) for x in states)
        outputs = []
        for own, seen in zip(pairwise([0, *actual_seq_qlen]), pairwise([0, *actual_seq_kvlen]), strict=True):
            scores = queries[:, slice(*own)] @ keys[:, slice(*seen)].mT * scale
            rows, columns = (torch.arange(-size, 0, device="cpu") for size in scores.shape[1:])  # from the lower right
            ahead = columns - rows[:, None]
            weights = scores.masked_fill((ahead > after) | (ahead < -before), -torch.inf).softmax(-1)
            weights = weights * (torch.rand(weights.shape, generator=generator, device="cpu") < keep_prob) / keep_prob
            outputs.append((weights @ values[:, slice(*seen)]).transpose(0, 1))
        return torch.cat(outputs).to(states[0].dtype)

    return _OnHost.apply(run, query, key, value), None, None, None, 0, 0, 0
