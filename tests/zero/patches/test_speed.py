"""The costs that the files in zero/patches/speed take away. Each test fails once DeepSpeed has none of its own."""

import sys
import traceback
from collections import Counter
from unittest import mock

import pytest
import torch
from deepspeed.runtime.zero import stage_1_and_2

from tests.support import bare
from tests.support.bare import Layers, fixed
from tests.support.operators import Operators

pytestmark = pytest.mark.slow
BF16 = {"bf16": {"enabled": True}}


def operators_for_each_layer(stage, config):
    bare.join()
    counts = []
    for depth in (2, 6):
        engine = bare.new_engine(Layers([range(depth)] * 2), stage, config=config)
        bare.train_step(engine)
        with Operators() as operators:
            bare.train_step(engine)
        counts.append(operators.counts)
    return {name: count / 4 for name, count in (counts[1] - counts[0]).items()}


@pytest.mark.parametrize(
    ("patch", "stage", "config", "operator"),
    [
        ("unfused_step", 0, BF16, "aten::_local_scalar_dense"),
        ("copying_back", 0, {}, "aten::copy_"),
        ("second_norm", 2, {}, "aten::linalg_vector_norm"),
        ("bucket_filling", 2, {}, "aten::copy_"),
    ],
)
def test_an_operator_for_each_parameter(cpu_ranks, patch, stage, config, operator):
    [counts] = cpu_ranks.run(1, operators_for_each_layer, stage, config)
    assert counts.get(operator, 0) >= 1, fixed(f"speed/{patch}")


def count_needless_passes():
    bare.join()
    engine = bare.new_engine(Layers(), 2)
    zero, count = engine.optimizer, stage_1_and_2.count_used_parameters_in_backward
    with (
        mock.patch.object(zero, "_update_model_bit16_weights", wraps=zero._update_model_bit16_weights) as pointing,
        mock.patch.object(stage_1_and_2, "count_used_parameters_in_backward", wraps=count) as counting,
    ):
        bare.train_step(engine)
    return pointing.call_count + counting.call_count


def test_needless_passes(cpu_ranks):
    assert cpu_ranks.run(1, count_needless_passes) > [0], fixed("speed/needless_passes")


def functions_that_wait(stage, zero):
    """In a fourth step. It names the caller of a wait that goes through DeepSpeed's accelerator."""
    torch.npu.set_device(0)
    torch.distributed.init_process_group("hccl")
    engine = bare.new_engine(torch.nn.Linear(bare.WIDTH, 1), stage, zero=zero)
    batch, found = bare.batch(0).to(engine.device), Counter()

    def note():
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        names = (frame.f_code.co_qualname for frame in frames if "/deepspeed/" in frame.f_code.co_filename)
        found[next(name for name in names if not name.endswith("Accelerator.synchronize"))] += 1

    for step in range(4):
        with mock.patch.object(sys.modules["torch_npu"].streams, "count_wait", note if step == 3 else list):
            engine.backward(engine(batch).sum())
            engine.step()
    return found


@pytest.mark.parametrize(
    ("patch", "stage", "zero", "function"),
    [
        ("throughput_timer", 0, {}, "ThroughputTimer._synchronize"),
        ("draining", 2, {"overlap_comm": True}, "DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue"),
        ("blocking_fetch", 3, {}, "NoGatherCoalescedHandle.wait"),
    ],
)
def test_a_wait_for_the_card(npu_ranks, patch, stage, zero, function):
    [found] = npu_ranks.run(1, functions_that_wait, stage, zero)
    assert found[function], (fixed(f"speed/{patch}"), found)
