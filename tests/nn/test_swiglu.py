"""swiglu against its closed form, in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from fastnlp_ds.nn import SwiGLU, gated, swiglu
from tests.support.swiglu import assert_rounded_once

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data(), st.sampled_from(DTYPES), st.booleans())
def test_any_shape_dim_and_layout(shape, data, dtype, transposed):
    torch.manual_seed(0)
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape[dim] *= 2
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))) if transposed else torch.randn(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gated, "_HOST_CHUNK_NUMEL", data.draw(st.sampled_from([3, 16, 2**16])))
        assert_rounded_once((x * 4).to(dtype), dim)


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_and_negative_values(dtype):
    torch.manual_seed(0)
    gates = torch.tensor([-6e4, -200, -88, -20, -1.278, 0, 20, 88, 200, 1e4])
    assert_rounded_once(torch.stack([gates, torch.linspace(-1, 1, 10)]).to(dtype), 0)


@pytest.mark.slow
def test_the_size_of_a_large_model():
    torch.manual_seed(0)
    assert_rounded_once(torch.randn(8192, 1, 7808, dtype=torch.bfloat16), -1, rows=slice(0, None, 13))


def test_first_and_second_derivatives():
    x = torch.randn(3, 4, 2, dtype=torch.float64, requires_grad=True, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(lambda x: swiglu(x, 1), x)
    assert torch.autograd.gradgradcheck(lambda x: swiglu(x, 1), x)


def test_backward_keeps_only_the_input():
    x, kept = torch.randn(4, 6, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        swiglu(x)
    assert [tensor.data_ptr() for tensor in kept] == [x.data_ptr()]


def test_empty_odd_and_integer_inputs():
    assert swiglu(torch.empty(0, 6)).shape == (0, 3)
    with pytest.raises(ValueError, match="dimension 0, whose size 3 is odd"):
        swiglu(torch.ones(3, 4), 0)
    with pytest.raises(TypeError, match="floating-point"):
        swiglu(torch.ones(2, dtype=torch.int64))


@pytest.mark.parametrize("way", ["compile", "autocast", "checkpoint", "reentrant"])
def test_the_block(way):
    torch.manual_seed(0)
    block, x = SwiGLU(6, 5), torch.randn(7, 6, requires_grad=True)
    run = {
        "compile": lambda x: torch.compile(block, fullgraph=True, backend="aot_eager")(x),
        "checkpoint": lambda x: checkpoint(block, x, use_reentrant=False),
        "reentrant": lambda x: checkpoint(block, x, use_reentrant=True),
    }.get(way, block)

    def plain(x):
        gate, up = block.gate_up(x).chunk(2, -1)
        return block.down((torch.nn.functional.silu(gate.float()) * up.float()).to(gate.dtype))

    results = []
    for function in (run, plain):
        block.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast"):
            out = function(x)
        out.sum().backward()
        results.append((out, block.gate_up.weight.grad))
    torch.testing.assert_close(*results)


def on_the_npu():
    from torch_npu.operators import CALLS

    for dtype in DTYPES:
        swiglu(torch.ones(2, 2).to("npu", dtype))  # which also proves the kernel
    assert CALLS.pop("npu_swiglu") == 6
    for dtype in DTYPES:
        assert_rounded_once(torch.randn(6, 3).to("npu", dtype).T, 1)
    within_limits = CALLS["npu_swiglu"]
    assert_rounded_once(torch.randn([1] * 8 + [4]).to("npu"), -1)
    assert swiglu(torch.empty(0, 2).to("npu")).shape == (0, 1)
    return within_limits, CALLS["npu_swiglu"]


def compiled_on_the_npu():
    from torch_npu.operators import CALLS

    x = torch.randn(3, 4)
    found = torch.compile(swiglu, backend="aot_eager", fullgraph=True, dynamic=True)(x.to("npu").requires_grad_())
    found.sum().backward()
    torch.testing.assert_close(found.cpu(), swiglu(x))
    return CALLS["npu_swiglu"]


@pytest.mark.slow
def test_the_npu_operator_is_proven_without_breaking_a_graph(npu_ranks):
    assert npu_ranks.run(1, compiled_on_the_npu) == [2]


def test_the_npu_operator_is_called_within_its_limits(npu_ranks):
    assert npu_ranks.run(1, on_the_npu) == [(3, 3)]
