"""Bad input is refused before any rank starts: a fixture checks that none has."""

import sys

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from fastNLP import Trainer
from torch import nn
from torch.utils.data import DataLoader

from fastnlp_ds.config.optimizers import Lamb
from fastnlp_ds.devices import diagnosis
from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.zero.optimizer import user_optimizer
from fastnlp_ds.zero.optimizer.traits import Needs, needs_of, num_states
from fastnlp_ds.zero.stage3 import nvme
from tests.support import toy
from tests.support.optimizers import ApartLars, GlobalNorm, Lars, Lookahead
from tests.support.toy import Toy


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.dim() == 2]


@pytest.fixture(autouse=True)
def _no_cards(monkeypatch):
    monkeypatch.setattr(Accelerator, "num_cards", lambda self: 0)
    monkeypatch.setattr(diagnosis, "is_present", lambda kind: False)
    monkeypatch.setattr("fastnlp_ds.distributed.launch.launch.join", lambda *_: pytest.fail("The ranks were started."))


def build(optimizer=toy.sgd, model=Toy, **kwargs):
    model = model()
    arguments = {"driver": "torch", "device": [0, 1], "deepspeed_kwargs": {}} | kwargs
    return Trainer(model, DataLoader(toy.samples(4), 2), optimizer(model), **arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "deepspeed_stage2"}, "Did you mean 'deepspeed_stage_2'"),
        ({"stratgy": "deepspeed"}, "Did you mean 'strategy'"),
        ({"precision": "BF16", "timeout": 0}, "(?s)Did you mean 'bf16'.*timeout must be"),
        ({"gradient_clipping": 1}, "is a key of DeepSpeed's config"),
        ({"config": 3}, "config must be a dict"),
        ({"config": {"fp61": {"enabled": True}}}, "Did you mean 'fp16'"),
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
        ({"optimizer": lambda m: [toy.sgd(m), toy.sgd(m)]}, "hold a parameter twice"),
        ({"optimizer": lambda m: toy.sgd(Toy())}, "not in the model"),
        ({"optimizer": lambda m: [toy.sgd(m)] * 2}, "lists an optimizer twice"),
        ({"optimizer": lambda m: torch.optim.SparseAdam(m.parameters())}, "needs sparse gradients"),
        ({"model": lambda: Toy().double()}, "model.float"),
        ({"model": lambda: Toy().requires_grad_(False)}, "is frozen"),
        ({"model": lambda: nn.Embedding(3, 3, sparse=True)}, "sparse=False"),
    ],
)
def test_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        build(**arguments)


def test_a_missing_config_file():
    with pytest.raises(FileNotFoundError, match="no config file"):
        build(deepspeed_kwargs={"config": "nowhere.json"})


def test_an_embedding_that_renormalises_itself():
    with pytest.raises(ValueError, match="Remove max_norm"):
        build(model=lambda: nn.Embedding(3, 3, max_norm=1))


def test_fp16_where_the_device_lacks_it(monkeypatch):
    monkeypatch.setattr(get_accelerator(), "is_fp16_supported", lambda: False)
    with pytest.raises(ValueError, match="has no fp16. Use precision 'fp32' or 'bf16'"):
        build(fp16=True)


@pytest.mark.parametrize(
    ("kind", "needs"),
    [
        (torch.optim.NAdam, Needs.ELEMENTS),
        *((kind, Needs.WHOLE_TENSORS) for kind in (torch.optim.Adafactor, torch.optim.Muon, Lamb, ApartLars)),
        (type("OwnRate", (torch.optim.AdamW,), {"rate": lambda self: self.defaults["lr"]}), Needs.WHOLE_TENSORS),
        *((kind, Needs.ALL_PARAMETERS) for kind in (GlobalNorm, Lars)),
        (lambda parameters: Lookahead(torch.optim.SGD(parameters)), Needs.ALL_PARAMETERS),
    ],
)
def test_what_an_optimizer_needs_and_that_measuring_it_leaves_no_trace(kind, needs):
    optimizer, state = kind(matrices(Toy())), torch.get_rng_state()
    assert needs_of(optimizer) is needs and num_states(optimizer) <= 2
    assert not optimizer.state and not getattr(optimizer, "count", 0) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("chosen", "fused"), [({}, True), ({"foreach": True}, None), ({"fused": False}, False)])
def test_the_fused_implementation_is_used_unless_the_user_chose(chosen, fused):
    optimizer = torch.optim.AdamW(Toy().parameters(), **chosen)
    user_optimizer.fuse(optimizer, torch.device("cpu"))
    assert optimizer.param_groups[0]["fused"] is fused


def test_nvme_without_a_compiler_says_what_to_install(monkeypatch):
    nvme.load_operators.cache_clear()
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="libaio-dev.*deepspeed_stage_3_offload"):
        build(deepspeed_kwargs={"strategy": toy.NVME})


def test_a_notebook_is_told_to_use_a_script(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    with pytest.raises(RuntimeError, match="put the code in a file"):
        build()
