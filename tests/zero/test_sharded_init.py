"""A model built under sharded_init is partitioned from the start, and is the model that it would have been anyway."""

import copy
import os

import pytest
import torch
import transformers
from fastNLP import Trainer
from torch import nn

import fastnlp_ds
from fastnlp_ds.zero.stage3 import partitioning
from tests.support import hf, toy
from tests.support.scripts import WARM_THEN_COLD
from tests.support.toy import NVME, STAGE_2, STAGE_3, Job, Toy


class Initialised(Toy):
    """Its constructor does all that goes silently wrong under DeepSpeed's zero.Init."""

    def __init__(self, rows=23):
        super().__init__(rows)
        alias = self.hidden.weight.data
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(13, 1, 7, 0.0), 2, enable_nested_tensor=False)
        self.twin = copy.deepcopy(self.head)
        self.tied = nn.Linear(13, 3)
        self.tied.weight = self.head.weight
        nn.init.normal_(self.embedding.weight, std=0.5)
        self.embedding.weight.data[0] = 0
        for parameter in self.layers.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
        alias.mul_(self.head.weight.norm().item())
        self.norm.load_state_dict({"weight": torch.rand(13), "bias": torch.rand(13)})

    def forward(self, words, x):
        features = self.layers(self.features(words, x)[None])[0]
        return self.head(features) + self.twin(features) * self.tied(features)


def by_shape(model):
    groups = [[p for p in model.parameters() if (p.dim() > 1) == matrices] for matrices in (True, False)]
    return torch.optim.SGD([{"params": groups[0], "weight_decay": 0.3}, {"params": groups[1]}], lr=0.05, momentum=0.5)


def build_and_train(job, sharded=True):
    partitioning._WHOLE_BYTES = 100
    whole_now = []
    with (
        fastnlp_ds.sharded_init(deepspeed_kwargs={"strategy": job.strategy} | job.options)
        if sharded
        else torch.enable_grad()
    ):
        torch.manual_seed(int(os.environ["RANK"]))
        model = job.model(**job.model_kwargs)
        whole_now = [name for name, parameter in model.named_parameters() if not hasattr(parameter, "ds_tensor")]
    held = sum(getattr(parameter, "ds_tensor", parameter).numel() for parameter in model.parameters())
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder, model=model)
    trainer.run()
    return toy.weights_of(model), recorder.batches, held, whole_now, trainer.driver.config["zero_optimization"]["stage"]


@pytest.mark.parametrize(
    ("strategy", "size"),
    [(STAGE_2, 2), (STAGE_3, 1), (STAGE_3, 3), ("deepspeed_stage_3_offload", 2), (NVME, 2), ("auto", 2)],
)
@pytest.mark.core(("strategy", "size"), [(STAGE_3, 3)])
@pytest.mark.repeats("deepspeed_stage_3_offload-2")
def test_it_trains_to_the_weights_of_plain_pytorch(ranks, strategy, size):
    job = Job(strategy=strategy, model=Initialised, optimizer=by_shape, n_epochs=1)
    results = ranks.run(size, build_and_train, job)
    toy.assert_like_plain(results, job)
    numel = sum(parameter.numel() for parameter in job.new_model().parameters())
    _, _, held, whole_in_the_block, stage = results[0]
    assert stage == (2 if strategy == STAGE_2 else 3)
    assert held == pytest.approx(numel / size if stage == 3 else numel, abs=30)
    assert len(whole_in_the_block) < 6 or stage == 2


@pytest.mark.slow
def test_in_bf16_no_digit_differs_from_a_run_without_it(ranks):
    job = Job(strategy=STAGE_3, model=Initialised, optimizer=toy.adamw, options={"precision": "bf16"}, n_epochs=1)
    toy.assert_close(ranks.run(2, build_and_train, job)[0][0], ranks.run(2, build_and_train, job, False)[0][0], 0)


def from_pretrained(folder, kind):
    model = getattr(transformers, kind).from_pretrained(folder)
    model.resize_token_embeddings(29)
    return model


def load_sharded(folder, kind):
    partitioning._WHOLE_BYTES = 100
    with fastnlp_ds.sharded_init(deepspeed_kwargs={"strategy": STAGE_3}):
        torch.manual_seed(0)
        model = from_pretrained(folder, kind)
    assert all(parameter.ds_tensor.numel() <= parameter.numel() // 2 + 1 for parameter in model.parameters())
    before = toy.weights_of(model)
    trainer = Trainer(model, torch.utils.data.DataLoader(toy.samples(4), 2), toy.sgd(model), deepspeed_kwargs={})
    assert trainer.driver.stage_3
    return before, toy.weights_of(model)


@pytest.mark.parametrize(("saved", "kind"), [(hf.bert, "BertForSequenceClassification"), (hf.gpt2, "GPT2LMHeadModel")])
def test_from_pretrained_with_a_new_head_and_more_tokens(cpu_ranks, tmp_path, saved, kind):
    """On a card the new tokens' rows come from its generator, and so are other draws."""
    saved().save_pretrained(tmp_path)
    torch.manual_seed(0)
    expected = toy.weights_of(from_pretrained(tmp_path, kind))
    for weights in cpu_ranks.run(2, load_sharded, tmp_path, kind)[1]:
        toy.assert_close(weights, expected, 0)


def disagree():
    with fastnlp_ds.sharded_init(deepspeed_kwargs={"strategy": STAGE_3, "precision": "fp32"}):
        model, edited = Toy(), Toy()
        with pytest.raises(RuntimeError, match="after the sharded_init block"):
            Job(strategy=STAGE_3).new_trainer(model=model)
    with pytest.raises(ValueError, match="with strategy='deepspeed_stage_3', and the Trainer has 'deepspeed_stage_2'"):
        Job().new_trainer(model=model)
    with pytest.raises(ValueError, match="with precision='fp32', and the Trainer has 'bf16'"):
        Job(strategy=STAGE_3, options={"precision": "bf16"}).new_trainer(model=model)
    with pytest.raises(ValueError, match="Give the Trainer the same deepspeed_kwargs"):
        Trainer(model, torch.utils.data.DataLoader(toy.samples(4), 2), toy.sgd(model), driver="torch")
    edited.head.bias.data.zero_()
    with pytest.raises(ValueError, match="head.bias was changed after sharded_init ended"):
        Job(strategy=STAGE_3).new_trainer(model=edited)
    with pytest.raises(RuntimeError, match="Build a teacher outside the block"):
        edited.norm(torch.ones(13))
    edited.to(torch.bfloat16).load_state_dict(Toy().state_dict())
    with pytest.raises(ValueError, match="scale was changed after sharded_init ended"):
        Job(strategy=STAGE_3).new_trainer(model=edited)
    partitioning._WHOLE_BYTES = 100
    with pytest.raises(ValueError, match="reads a weight alone"), fastnlp_ds.sharded_init(None, {"strategy": STAGE_3}):
        alone = Toy()
        if os.environ["RANK"] == "0":
            alone.embedding.weight.std()
    block = fastnlp_ds.sharded_init(deepspeed_kwargs={"strategy": STAGE_3})
    with pytest.raises(ValueError, match="building different models"), block:
        Toy(rows=23 + int(os.environ["RANK"]))
    Job(strategy=STAGE_3).new_trainer(model=model).run()
    Job(strategy=STAGE_2).new_trainer(model=model).run()
    with fastnlp_ds.sharded_init(deepspeed_kwargs={"strategy": STAGE_2}):
        model = Toy()
    with pytest.raises(ValueError, match="Give both the same deepspeed_kwargs"):
        Job(strategy=STAGE_3).new_trainer(model=model)


def test_what_disagrees_with_it_is_refused(ranks):
    ranks.run(2, disagree)


@pytest.mark.parametrize("npu_script", WARM_THEN_COLD, indirect=True)
def test_it_starts_the_ranks_and_puts_each_on_its_card(npu_script):
    npu_script.write("""
        import os, fastnlp_ds, torch
        from tests.support import toy

        job, recorder = toy.Job(strategy=toy.STAGE_3, n_epochs=1), toy.Recorder()
        with fastnlp_ds.sharded_init(device=[3, 1], deepspeed_kwargs={"strategy": job.strategy}):
            model = job.new_model()
        job.new_trainer(recorder, model=model, device=[3, 1]).run()
        assert [i for i in range(8) if torch.npu.max_memory_allocated(i)] == [[3, 1][int(os.environ["RANK"])]]
        torch.save((toy.weights_of(model), recorder.batches), f"{os.environ['RANK']}.pt")
    """)
    npu_script.run("train.py")
    toy.assert_like_plain([torch.load(npu_script.folder / f"{rank}.pt") for rank in range(2)], Job())


def set_a_variable_inside():
    with fastnlp_ds.sharded_init(deepspeed_kwargs={"strategy": STAGE_3}):
        os.environ["SET_BY_THE_SCRIPT"] = "kept"
    return os.environ.get("SET_BY_THE_SCRIPT"), os.environ.get("HF_DEACTIVATE_ASYNC_LOAD")


def test_a_variable_that_is_set_inside_it_stays_and_its_own_goes(ranks):
    assert ranks.run(1, set_a_variable_inside) == [("kept", None)]
