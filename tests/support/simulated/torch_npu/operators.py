"""The custom operators, declared by the signatures of torch_npu 2.13, with plain kernels that enforce their limits.

As on the real device, the fused dispatch and combine have no derivative, and the norm and SwiGLU are one operator in
each direction. The rotation's derivative is left out. `CALLS` counts the calls by name, but not the derivatives'.
"""

import os
import pickle
import sys
from collections import Counter

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from . import hccl, kernels, npu

_GROUP = "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num"
_SHARING = (
    'str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, '
    "int shared_expert_rank_num=0"
)
_DISPATCH = f"Tensor x, Tensor expert_ids, {_GROUP}, *, Tensor? scales=None, Tensor? x_active_mask=None, Tensor? expert_scales=None"  # noqa: E501
_COUNTS = "int quant_mode=0, int global_bs=0, int expert_token_nums_type=1"
_V2 = 'str comm_alg="", int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0'
_COMBINE = (
    f"Tensor ep_send_counts, Tensor expert_scales, {_GROUP}, *, Tensor? tp_send_counts=None, Tensor? x_active_mask=None"
)
_SEVEN = f"({', '.join(['Tensor'] * 7)})"
SCHEMAS = {
    "npu_swiglu": "(Tensor self, int dim=-1) -> Tensor",
    "npu_swiglu_backward": "(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    "npu_rms_norm": "(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_rms_norm_backward": "(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    "npu_rotary_mul": '(Tensor self, Tensor r1, Tensor r2, str rotary_mode="half") -> Tensor',
    "npu_moe_token_permute": (
        "(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False) -> (Tensor, Tensor)"
    ),
    "npu_moe_token_unpermute": (
        "(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, "
        "int[]? restore_shape=None) -> Tensor"
    ),
    "npu_grouped_matmul": (
        "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor? group_list=None, int? split_item=0, "
        "int? group_type=None, int? group_list_type=0) -> Tensor[]"
    ),
    "npu_moe_distribute_dispatch": f"({_DISPATCH}, {_SHARING}, {_COUNTS}) -> {_SEVEN}",
    "npu_moe_distribute_dispatch_v2": (
        f"({_DISPATCH}, Tensor? elastic_info=None, Tensor? performance_info=None, {_SHARING}, {_COUNTS}, {_V2}, "
        f"int? y_dtype=None, int? x_dtype=None, int? scales_dtype=None) -> {_SEVEN}"
    ),
    "npu_moe_distribute_combine": (
        f"(Tensor expand_x, Tensor expert_ids, Tensor expand_idx, {_COMBINE}, Tensor? activation_scale=None, "
        f"Tensor? weight_scale=None, Tensor? group_list=None, Tensor? expand_scales=None, "
        f"Tensor? shared_expert_x=None, {_SHARING}, int global_bs=0, int out_dtype=0, int comm_quant_mode=0, "
        f"int group_list_type=0) -> Tensor"
    ),
    "npu_moe_distribute_combine_v2": (
        f"(Tensor expand_x, Tensor expert_ids, Tensor assist_info_for_combine, {_COMBINE}, "
        f"Tensor? expand_scales=None, Tensor? shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, "
        f"Tensor? const_expert_alpha_1=None, Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None, "
        f"Tensor? performance_info=None, {_SHARING}, int global_bs=0, int comm_quant_mode=0, {_V2}) -> Tensor"
    ),
}
CALLS = Counter()
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_libraries = []


def _is_a2():
    return not npu.get_device_name().startswith("Ascend910_93")


def _swiglu(x, dim=-1):
    assert _is_a2() and x.is_contiguous() and x.numel() and x.dim() <= 8 and x.size(dim) % 2 == 0
    assert x.dtype in _DTYPES
    gate, up = x.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(x.dtype)


def _swiglu_backward(gradient, x, dim=-1):
    (gate, up), given = x.float().chunk(2, dim), gradient.float()
    return torch.cat([torch.ops.aten.silu_backward(given * up, gate), given * gate * gate.sigmoid()], dim).to(x.dtype)


def _rms_norm(x, gamma, epsilon=1e-6):
    assert 2 <= x.dim() <= 8 and x.numel() and gamma.shape == x.shape[-1:] and gamma.dtype == x.dtype in _DTYPES
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


def _rms_norm_backward(gradient, x, gamma, rstd):
    assert gradient.dtype == x.dtype and gamma.shape == x.shape[-1:]
    normed, scaled = x * rstd, gradient.float() * gamma
    to_x = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return to_x.to(x.dtype), (gradient * normed).flatten(0, -2).sum(0)


def _rotary_mul(x, cos, sin, rotary_mode="half"):
    """A layout names the dimensions: rows, heads and tokens. The tables are shared by the heads, or by rows too."""
    assert rotary_mode == "half" and npu.is_jit_compile_false() and x.dim() == 4 and x.numel()
    assert x.shape[3] < 896 and x.shape[3] % 2 == 0 and sin.shape == cos.shape
    assert x.dtype == cos.dtype == sin.dtype in _DTYPES and (x.is_meta or max(cos.abs().max(), sin.abs().max()) <= 1)

    def fits(layout):
        sizes = dict(zip(layout, x.shape, strict=True))
        tables = [tuple(1 if name in shared else sizes[name] for name in layout) for shared in ("BN", "N", "")]
        return sizes["B"] < 1000 and sizes["N"] < 1000 and cos.shape in tables

    assert any(map(fits, ("BNSD", "BSND", "SBND")))
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


def _keep_for_swiglu(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.dim = inputs[1]


def _derive_swiglu(ctx, gradient):
    return torch.ops.npu.npu_swiglu_backward(gradient, *ctx.saved_tensors, ctx.dim), None


def _keep_for_rms_norm(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.set_materialize_grads(False)


def _derive_rms_norm(ctx, gradient, _):
    return *torch.ops.npu.npu_rms_norm_backward(gradient, *ctx.saved_tensors), None


def _permute(tokens, indices):
    assert indices.dtype in (torch.int32, torch.int64) and 0 < indices.numel() < 16777215 and indices.shape[1] <= 512
    order = indices.flatten().argsort(stable=True)
    return tokens.index_select(0, order // indices.shape[1]), order.argsort().int()


def _unpermute(rows, places, probs=None):
    assert len(rows) and places.dtype == torch.int32 and probs.dtype == rows.dtype and probs.shape[1] <= 512
    chosen = rows.index_select(0, places).view(*probs.shape, -1)
    return (chosen.float() * probs.float()[..., None]).sum(1).to(rows.dtype)


def _is_7_3():
    return sys.modules["torch_npu"].__version__.startswith("2.9.")


def _buffer_bytes(algorithm, size, tokens, hidden, k, experts):
    def up(value, step):
        return -(-value // step) * step

    if algorithm == "hierarchy" and _is_a2():
        return (experts + size // 4) * up(tokens * (2 * hidden + 16 * up(k, 8)), 512) + (8 << 20)
    if algorithm == "hierarchy":
        return experts * tokens * (2 * hidden + 12 * up(k, 8) + 64) + (404 << 20)
    if _is_a2():
        return 2 * (tokens * size * min(experts // size, k) * hidden * 2 + (2 << 20))
    row = up(2 * hidden, 32) + 64
    row = up(row, 480) // 480 * 512 if algorithm == "fullmesh_v2" else up(row, 512)
    return 2 * (experts * tokens * row + (k + 1) * tokens * up(2 * hidden, 512))


def _check_limits(version, algorithm, size, tokens, hidden, k, experts):
    if version == 1 and _is_a2():
        assert size in (16, 32, 64) and tokens <= 256 and k <= 16 and experts <= min(512, 24 * size)
    elif version == 1:
        assert size in (8, 16, 32, 64, 128, 144, 256, 288) and tokens <= 512 and k <= 8 and experts <= 512
    elif algorithm == "hierarchy":
        assert size % 16 == 0 and tokens <= (512 if _is_a2() else 256) and k <= 16
    elif _is_a2():
        assert algorithm == "fullmesh" and (2 <= size <= 8 or size in (16, 32, 64, 128, 256)) and tokens <= 256
    else:
        assert size >= 2 and (tokens <= 256 and k <= 12 if algorithm else tokens <= 512 and k <= 16)
    if _is_a2() and _is_7_3() and algorithm == "fullmesh":
        assert size >= 16 and experts <= 24 * size
    if _is_a2():
        assert hidden % 32 == 0 and hidden <= (10240 if algorithm == "hierarchy" else 7168) and k <= 16
    else:
        assert hidden == 7168 if version == 1 else 1024 <= hidden <= 8192


def _everyones(name, size, rank, value, performance_info):
    group = hccl.COMMUNICATORS[name]
    assert not group.used and group is not dist.group.WORLD, "another collective has used this group"
    assert (group.size(), group.rank()) == (size, rank)
    if performance_info is not None:
        assert performance_info.dtype == torch.int64 and performance_info.shape == (size,)
        performance_info += 1
    group.num_fused = number = getattr(group, "num_fused", 0) + 1
    group._store.set(f"fused/{number}/{rank}", pickle.dumps(value))
    return [pickle.loads(group._store.get(f"fused/{number}/{other}")) for other in range(size)]


def _dispatch(version, x, ids, name, size, rank, experts, *, expert_scales=None, global_bs=0, comm_alg="", **rest):
    (tokens, k), hidden, local = ids.shape, x.shape[1], experts // size
    assert x.dtype in (torch.float16, torch.bfloat16) and ids.dtype == torch.int32 and tokens and experts % size == 0
    assert all(len(set(row)) == k for row in ids.tolist()) and rest.get("expert_token_nums_type", 1) == 1
    assert (expert_scales is not None) == (_is_a2() or comm_alg == "hierarchy")
    assert expert_scales is None or expert_scales.dtype == torch.float32
    _check_limits(version, comm_alg, size, tokens, hidden, k, experts)
    sent = _everyones(name, size, rank, (x, ids, expert_scales, global_bs), rest.get("performance_info"))
    assert {(part[3], part[1].shape[1]) for part in sent} == {(max(len(part[0]) for part in sent) * size, k)}
    num_rows = global_bs * min(local, k)
    needed = _buffer_bytes(comm_alg, size, global_bs // size, hidden, k, experts)
    assert needed <= int(os.environ.get("HCCL_BUFFSIZE", 200)) << 20, "HCCL_BUFFSIZE is too small"
    assert _is_a2() or comm_alg != "hierarchy" or rest.get("performance_info") is None
    picks = [(part, (part[1] == rank * local + own).nonzero()) for own in range(local) for part in sent]
    rows = torch.cat([part[0][at[:, 0]] for part, at in picks])
    padded = torch.cat([rows, rows.new_full((num_rows - len(rows), hidden), torch.nan)])
    counts = torch.tensor([len(at) for _, at in picks])
    scales = torch.cat([part[2][at[:, 0], at[:, 1]] for part, at in picks if part[2] is not None] or [torch.empty(0)])
    index = torch.full((tokens * k if version == 1 else num_rows * 128,), version, dtype=torch.int32)
    return (
        padded,
        torch.empty(0),
        index,
        counts.view(local, size).sum(1),
        counts.cumsum(0).int(),
        torch.empty(0),
        scales,
    )


def _combine(version, rows, ids, index, ends, weights, name, size, rank, experts, *, expand_scales=None, **rest):
    algorithm, local = rest.get("comm_alg", ""), experts // size
    assert (index == version).all() and weights.dtype == torch.float32 and not algorithm.startswith("fullmesh_v")
    assert (expand_scales is not None) == (_is_a2() or algorithm == "hierarchy")
    assert len(rows) == rest["global_bs"] * min(local, ids.shape[1])
    _check_limits(version, algorithm, size, len(ids), rows.shape[1], ids.shape[1], experts)
    used = rows[: ends[-1]].float() * (1 if expand_scales is None else expand_scales[:, None])
    blocks = _everyones(
        name,
        size,
        rank,
        [block.clone() for block in used.tensor_split(ends[:-1].tolist())],
        rest.get("performance_info"),
    )
    total = torch.zeros(len(ids), rows.shape[1])
    for expert in range(experts):
        token, choice = (ids == expert).nonzero().T
        scale = weights[token, choice, None] if expand_scales is None else 1
        total[token] += blocks[expert // local][expert % local * size + rank] * scale
    return total.to(rows.dtype)


def _grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
    """Type 0 cuts the left matrix's rows, and type 2 the inner dimension. Nothing is written for an empty group."""
    (left,), (right,), counts = x, weight, group_list.tolist()
    assert left.dtype == right.dtype in _DTYPES and group_list.dtype == torch.int64 and group_list_type == 1
    assert split_item in (2, 3) and 1 < len(counts) <= 1024 and left.numel() and right.shape[-1] < 2**16
    if group_type == 0:
        assert left.is_contiguous() and left.shape[1] < 2**16 and right.dim() == 3
        return [torch.cat([rows @ matrix for rows, matrix in zip(left.split(counts), right, strict=True)])]
    assert group_type == 2 and left.T.is_contiguous() and right.is_contiguous() and right.dim() == 2
    pairs = zip(left.split(counts, 1), right.split(counts), strict=True)
    return [torch.stack([one @ other + (0 if len(other) else torch.nan) for one, other in pairs])]


def _on_host(name, kernel, *first):
    def run(*args, **kwargs):
        CALLS.update([] if name.endswith("_backward") else [name])
        results = kernel(*first, *tree_map(kernels.to_host, args), **tree_map(kernels.to_host, kwargs))
        return tree_map(lambda result: kernels.to_card(result, tree_leaves(args)[0].device.index), results)

    return run


def _counted(name, kernel):
    return lambda *args: (CALLS.update([name]), kernel(*args))[1]


def install():
    library = torch.library.Library("npu", "DEF")
    _libraries.append(library)
    for name, schema in SCHEMAS.items():
        library.define(name + schema)
    for kernel in (_swiglu, _swiglu_backward, _rms_norm, _rms_norm_backward, _rotary_mul):
        name = f"npu{kernel.__name__}"
        library.impl(name, _on_host(name, kernel), "PrivateUse1")
        library.impl(name, kernel, "Meta")
    torch.library.register_autograd("npu::npu_swiglu", _derive_swiglu, setup_context=_keep_for_swiglu, lib=library)
    torch.library.register_autograd(
        "npu::npu_rms_norm", _derive_rms_norm, setup_context=_keep_for_rms_norm, lib=library
    )
    library.impl("npu_grouped_matmul", _on_host("npu_grouped_matmul", _grouped_matmul), "PrivateUse1")
    for kernel in (_permute, _unpermute):
        name = f"npu_moe_token{kernel.__name__}"
        library.impl(name, _counted(name, kernel), "CompositeImplicitAutograd")
    for name in (name for name in SCHEMAS if "distribute" in name):
        kernel = _dispatch if "dispatch" in name else _combine
        library.impl(name, _on_host(name, kernel, 2 if name.endswith("_v2") else 1), "PrivateUse1")
    return {name: getattr(torch.ops.npu, name) for name in SCHEMAS}
