"""`lm` on the simulated NPU: one call of attention in a layer, and no wait."""

import sys
from contextlib import nullcontext

import pytest
import torch
from fastNLP import Callback, Trainer
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader

from fastnlp_ds import lm
from fastnlp_ds.devices.fused import attention
from fastnlp_ds.lm.shortcuts import activations
from fastnlp_ds.nn import swiglu
from tests.support import lm as tiny
from tests.support import reference, toy
from tests.support.cards import bounds_memory
from tests.support.toy import STAGE_2, STAGE_3


def simulator():
    return sys.modules["torch_npu"]


class Counting(Callback):
    """Notes the waits and the calls of attention's kernel in each forward pass."""

    def __init__(self):
        self.passes = []

    def on_train_batch_begin(self, trainer, batch, indices):
        self.start = len(simulator().streams.WAITS), simulator().operators.CALLS["npu_fusion_attention"]

    def on_before_backward(self, trainer, outputs):
        calls = simulator().operators.CALLS["npu_fusion_attention"]
        self.passes.append((simulator().streams.WAITS[self.start[0] :], calls - self.start[1]))


def fine_tune(build, options, wrapper=lm.CausalLM, collate=lm.pack, callbacks=(), count=12):
    """The operator takes fp32 too, which lets a test be exact."""
    attention._HALF_DTYPES += (torch.float32,)
    model, counting = wrapper(tiny.seeded(build)), Counting()
    loader = DataLoader(tiny.rows(count, pairs=wrapper is lm.DPO), 2, collate_fn=collate)
    given = {"driver": "torch", "n_epochs": 1, "progress_bar": None, "callbacks": [*callbacks, counting]}
    Trainer(model, loader, tiny.sgd(model), deepspeed_kwargs=options, **given).run()
    return toy.weights_of(model.model), counting.passes[-1]


@pytest.mark.parametrize(
    ("build", "strategy", "collate", "num_calls"),
    [
        (tiny.half_windowed, STAGE_2, lm.pack, 2),
        pytest.param(tiny.windowed, STAGE_3, lm.pack, 2, marks=pytest.mark.slow),
        pytest.param(tiny.capped, STAGE_2, lm.pack, 0, marks=pytest.mark.slow),
        pytest.param(tiny.lora_on_head, STAGE_2, tiny.padded, 0, marks=pytest.mark.slow),
    ],
)
def test_a_pass_has_no_wait_and_the_results_of_the_padded_model(npu_ranks, build, strategy, collate, num_calls):
    count = 20 if strategy == STAGE_3 else 12  # which waits until it has recorded the modules' order
    plain = tiny.trained_plainly(tiny.Plain(tiny.seeded(build)), tiny.rows(count))
    results = npu_ranks.run(2, fine_tune, build, {"strategy": strategy}, collate=collate, count=count)
    for weights, (waits, calls) in results:
        toy.assert_close(weights, toy.weights_of(plain), 1e-5)
        assert ([place for place in waits if not bounds_memory(place)], calls) == ([], num_calls)
    assert "plain way" not in npu_ranks.outputs[0]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_a_pass_of_dpo_in_16_bits_has_no_wait(npu_ranks, precision):
    ((_, last),) = npu_ranks.run(1, fine_tune, tiny.half_windowed, {"precision": precision}, lm.DPO)
    assert last == ([], 4)
    assert "plain way" not in npu_ranks.outputs[0]


class Unlabelling(Callback):
    def __init__(self, *, by_data, first=0):
        self.by_data, self.first = by_data, first

    def on_train_batch_begin(self, trainer, batch, indices):
        labels = batch["labels"].data if self.by_data else batch["labels"]
        if trainer.global_forward_batches >= self.first:
            labels.masked_fill_(labels % 3 == 0, -100)


@pytest.mark.slow
@pytest.mark.parametrize(("by_data", "first"), [(False, 2), (True, 0), (True, 2)])
def test_labels_that_a_callback_changes_on_the_card_are_followed(npu_ranks, by_data, first):
    callback = Unlabelling(by_data=by_data, first=first)
    ((weights, _),) = npu_ranks.run(1, fine_tune, tiny.tied, {}, lm.CausalLM, lm.pack, [callback])
    is_late = by_data and first > 0
    rows = [row for number, row in enumerate(tiny.rows()) if not (is_late and number // 2 == first)]
    plain = tiny.Plain(tiny.seeded(tiny.tied))
    reference.run(plain, tiny.sgd(plain), DataLoader(rows, 2, collate_fn=tiny.padded), [callback], n_epochs=1)
    toy.assert_close(weights, toy.weights_of(plain.model), 1e-5)
    assert ("seen too late" in npu_ranks.outputs[0]) == is_late


def gradients_with_fewer_kept():
    found = []
    for block in (activations.fewer_kept, nullcontext):
        torch.manual_seed(0)
        x, weight = (torch.randn(shape).to("npu").requires_grad_() for shape in ((4, 6), (3, 6)))
        with block():
            gated = [swiglu(x.sin(), dim) for dim in (-1, 0)]
            loss = (gated[0] @ weight).sum() + (gated[1] @ weight.T).sum()
        storages = [StorageWeakRef(each.untyped_storage()) for each in gated]
        del gated
        found.append(([each.expired() for each in storages], [g.cpu() for g in torch.autograd.grad(loss, (x, weight))]))
    return found


@pytest.mark.slow
def test_the_fused_swiglu_is_computed_again_in_backward(npu_ranks):
    (((freed, gradients), (freed_plainly, expected)),) = npu_ranks.run(1, gradients_with_fewer_kept)
    assert (freed, freed_plainly) == ([True, False], [False, False])
    torch.testing.assert_close(gradients, expected, atol=0, rtol=0)


def beyond_the_limits():
    model = lm.CausalLM(tiny.seeded(tiny.half_windowed)).to("npu", torch.bfloat16)
    row, calls = tiny.rows(1)[0], []
    for count in (2, 1024, 1025):  # the first has the trial
        before = simulator().operators.CALLS["npu_fusion_attention"]
        batch = {name: value.to("npu") for name, value in lm.pack([row] * count).items() if name != "use_cache"}
        with torch.inference_mode():
            loss = model.evaluate_step(**batch)["loss"].item()
        calls.append((simulator().operators.CALLS["npu_fusion_attention"] - before, loss))
    return calls[1:]


@pytest.mark.slow
def test_more_documents_than_ascends_kernel_takes_run_in_groups(npu_ranks):
    (((calls, loss), (calls_beyond, loss_beyond)),) = npu_ranks.run(1, beyond_the_limits)
    assert (calls, calls_beyond, loss) == (2, 0, pytest.approx(loss_beyond, rel=1e-2))
