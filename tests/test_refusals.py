"""Bad input is refused before any rank starts: a fixture checks that none has."""

import sys

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from fastNLP import Trainer
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from fastnlp_ds.accelerator import Accelerator
from fastnlp_ds.runtime import optimizers
from tests.support import toy
from tests.support.toy import Toy


class TrustRatio(torch.optim.SGD):
    """LAMB's idea under a name that gives nothing away."""

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.data.add_(p.grad, alpha=-group["lr"] * float(p.data.norm() / p.grad.norm()))


class SignMomentum(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                average = self.state[p].setdefault("average", torch.zeros_like(p)).lerp_(p.grad, 0.1)
                p.data.add_(average.sign(), alpha=-group["lr"])


class SlowWithClipping(torch.optim.SGD):
    """Like BertAdam in a long run: it clips each parameter, and its warm-up hides that in the weights."""

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                average = self.state[p].setdefault("average", torch.zeros_like(p)).lerp_(p.grad / p.grad.norm(), 0.1)
                p.data.add_(average, alpha=-1e-9)


class Lamb(torch.optim.SGD):
    pass


class Stream(IterableDataset):
    def __len__(self):
        return 4

    def __iter__(self):
        return iter(toy.samples(4))


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.dim() == 2]


@pytest.fixture(autouse=True)
def _no_cards(monkeypatch):
    monkeypatch.setattr(Accelerator, "num_cards", lambda self: 0)
    monkeypatch.setattr(Accelerator, "is_present", lambda self: False)
    monkeypatch.setattr("fastnlp_ds.runtime.launch.join", lambda *_: pytest.fail("The ranks were started."))


def build(optimizer=toy.sgd, model=Toy, data=None, **kwargs):
    model = model()
    arguments = {"driver": "torch", "device": [0, 1], "deepspeed_kwargs": {}} | kwargs
    return Trainer(model, DataLoader(toy.samples(4) if data is None else data, 2), optimizer(model), **arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "deepspeed_stage2"}, "Did you mean 'deepspeed_stage_2'"),
        ({"stratgy": "deepspeed"}, "Did you mean 'strategy'"),
        ({"precision": "BF16", "timeout": 0}, "(?s)Did you mean 'bf16'.*timeout must be"),
        ({"gradient_clipping": 1}, "is a key of DeepSpeed's config"),
        ({"config": 3}, "config must be a dict"),
        ({"config": {"fp61": {}}}, "Did you mean 'fp16'"),
        ({"accelerator": "npu"}, "No npu device"),
        ("deepspeed_stage_2", "must be a dict"),
    ],
)
def test_options(options, message):
    with pytest.raises(ValueError, match=message):
        build(deepspeed_kwargs=options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "cuda:0"}, "No cuda device"),
        ({"device": [0, 0]}, "distinct indices"),
        ({"device": []}, "distinct indices"),
        ({"device": "gpu"}, "is not a device"),
        ({"device": -2}, "is not a device"),
        ({"driver": "torch_fsdp"}, "has no effect with driver='torch_fsdp'"),
        ({"accumulation_steps": 0}, "at least 1"),
        ({"fp16": True, "deepspeed_kwargs": {"precision": "bf16"}}, "Keep one"),
        ({"optimizer": lambda m: None}, "There is no optimizer"),
        ({"optimizer": lambda m: [toy.sgd(m), toy.sgd(m)]}, "one optimizer, not 2"),
        ({"optimizer": lambda m: toy.sgd(Toy())}, "not in the model"),
        ({"optimizer": lambda m: torch.optim.LBFGS(m.parameters())}, "needs a closure"),
        ({"model": lambda: Toy().double()}, "model.float"),
        ({"model": lambda: Toy().requires_grad_(False)}, "is frozen"),
        ({"model": lambda: nn.Embedding(3, 3, sparse=True)}, "sparse=False"),
    ],
)
def test_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        build(**arguments)


def test_a_missing_config_file_and_data_that_cannot_be_split():
    with pytest.raises(FileNotFoundError, match="no config file"):
        build(deepspeed_kwargs={"config": "nowhere.json"})
    with pytest.raises(TypeError, match="use_dist_sampler=False"):
        build(data=Stream())


def test_an_embedding_that_renormalises_itself():
    with pytest.raises(ValueError, match="Remove max_norm"):
        build(model=lambda: nn.Embedding(3, 3, max_norm=1))


def test_fp16_where_the_device_lacks_it(monkeypatch):
    monkeypatch.setattr(get_accelerator(), "is_fp16_supported", lambda: False)
    with pytest.raises(ValueError, match="has no fp16. Use precision 'fp32' or 'bf16'"):
        build(fp16=True)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Muon, Lamb, TrustRatio, SlowWithClipping])
def test_an_optimizer_that_is_not_elementwise(kind, stage):
    with pytest.raises(ValueError, match="not elementwise.*deepspeed_stage_0"):
        build(lambda model: kind(matrices(model), lr=0.1), deepspeed_kwargs={"strategy": f"deepspeed_stage_{stage}"})


def test_an_unknown_elementwise_optimizer_passes_the_trial_untouched():
    model = Toy()
    optimizer, state = SignMomentum(model.parameters(), lr=0.1), torch.get_rng_state()
    assert optimizers._agrees_on_slices(optimizer)
    torch.set_rng_state(state)
    optimizers.check(optimizer, model, 2)
    assert not optimizer.state and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("chosen", "fused"), [({}, True), ({"foreach": True}, None), ({"fused": False}, False)])
def test_the_fused_implementation_is_used_unless_the_user_chose(chosen, fused):
    optimizer = torch.optim.AdamW(Toy().parameters(), **chosen)
    optimizers.fuse(optimizer, torch.device("cpu"))
    assert optimizer.param_groups[0]["fused"] is fused


def test_nvme_without_a_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setattr("fastnlp_ds.runtime.nvme._loaded", False)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="libaio-dev.*deepspeed_stage_3_offload"):
        build(deepspeed_kwargs={"strategy": toy.NVME})


def test_a_notebook_is_told_to_use_a_script(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    with pytest.raises(RuntimeError, match="put the code in a file"):
        build()
