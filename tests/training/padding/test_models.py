"""Backbones of many kinds run without their padding, and train to the weights of one process with it."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import padding
from tests.support.padding import assert_like_alone, assert_unpadded, masked_mean, of_tags, script_of
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3

ENCODERS = ["Bert", "Roberta", "XLMRoberta", "Electra", "DistilBert", "ModernBert"]


@pytest.mark.parametrize("kind", [*ENCODERS, "GPT2", "Llama"])
@pytest.mark.core("kind", ["Bert"])
def test_layers_run_on_the_real_tokens(ranks, kind):
    assert_unpadded(assert_like_alone(ranks, 2, script_of(of_tags, kind)))


@pytest.mark.parametrize(("kind", "strategy"), [("T5", STAGE_3), ("T5", STAGE_0), ("Bart", STAGE_2)])
@pytest.mark.core("kind", [])
@pytest.mark.repeats("T5-deepspeed_stage_0")
def test_an_encoder_decoder_leaves_out_what_follows_the_last_label(ranks, kind, strategy):
    script = padding.Script(model=partial(padding.Seq2Seq, kind), strategy=strategy)
    assert_unpadded(assert_like_alone(ranks, 2, script))


@pytest.mark.parametrize("kind", ["DebertaV2", "fastNLPBert", "fastNLPGPT2"])
@pytest.mark.core("kind", ["fastNLPBert"])
def test_other_models_run_in_groups(ranks, kind):
    assert_unpadded(assert_like_alone(ranks, 2, script_of(of_tags, kind)), "GROUPS")


def too_wide(samples, batch_size):
    def collate(given):
        batch = padding.collate(given)
        fills = {"words": 0, "mask": 0, "tags": -100}
        return batch | {k: nn.functional.pad(batch[k], (0, 130 - batch[k].shape[1]), value=v) for k, v in fills.items()}

    return torch.utils.data.DataLoader(samples, batch_size, collate_fn=collate)


@pytest.mark.slow
def test_at_stage_3_every_rank_makes_one_group(ranks):
    script = script_of(of_tags, "DebertaV2", strategy=STAGE_3, loader=too_wide, batch_size=3)
    result = assert_like_alone(ranks, 2, script)
    assert 0 < result.counts["left out"] < result.counts["padding"]


@pytest.mark.slow
def test_a_reentrant_checkpoint_is_not_run_in_several_groups(ranks):
    assert_like_alone(ranks, 2, script_of(of_tags, "fastNLPBert", prepare=recomputing))


def from_embeddings(model, p):
    embeddings = model.encoder.get_input_embeddings()(p.words)
    return model.encoder(inputs_embeds=1.1 * embeddings, attention_mask=p.words.ne(0))[0]


def mix_of_layers(model, p):
    return sum(model.encoder(p.words, p.mask, output_hidden_states=True).hidden_states) / 3


def with_a_hole(model, p):
    return model.encoder(p.words, p.mask * (torch.arange(p.mask.shape[1]) != 1))[0]


def checkpointed(model, p):
    return checkpoint(lambda: padding.plainly(model, p), use_reentrant=False)


def but_the_second(model, p, states):
    p.tags = p.tags.index_fill(1, torch.tensor([1]), -100)
    return of_tags(model, p, states)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    model.encoder = get_peft_model(model.encoder, LoraConfig(r=4, target_modules=["query", "value"]))


def with_a_hook_on_the_embeddings(model):
    model.encoder.embeddings.word_embeddings.register_forward_hook(twice)


def twice(module, args, output):
    return 2 * output


def recomputing(model):
    model.encoder.gradient_checkpointing_enable()


ON_THE_LEFT = partial(padding.loader, side="left")
USES = {
    "inputs_embeds": script_of(masked_mean, encode=from_embeddings),
    "hidden states": script_of(of_tags, encode=mix_of_layers, strategy=STAGE_3),
    "a hole in the mask": script_of(but_the_second, encode=with_a_hole, config={"attn_implementation": "eager"}),
    "left padding": script_of(of_tags, "Llama", loader=ON_THE_LEFT),
    "LoRA": script_of(of_tags, prepare=with_lora, strategy=STAGE_3),
    "a hook on the embeddings": script_of(of_tags, prepare=with_a_hook_on_the_embeddings),
    "a checkpoint around it": script_of(of_tags, encode=checkpointed),
    "its own checkpoints": script_of(of_tags, prepare=recomputing),
    "our checkpoints": script_of(of_tags, "GPT2", options={"activation_checkpointing": True}, strategy=STAGE_3),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.core("use", ["hidden states"])
def test_other_uses_are_unpadded_too(ranks, use):
    assert_unpadded(assert_like_alone(ranks, 2, USES[use]))


def with_a_full_batch(samples, batch_size):
    """After the first round, rank 0's rows have no padding."""

    def resized(sample):
        length = 3 if sample["index"] % 8 in (5, 7) else 90
        return sample | {"index": 1, "words": sample["words"].repeat(45)[:length]}

    return padding.loader([sample if sample["index"] < 8 else resized(sample) for sample in samples], batch_size)


def pooled(model, p):
    return model.encoder(p.words, p.mask)[1]


REPLAYS = {"packed": script_of(of_tags), "groups": script_of(padding.of_rows, "fastNLPBert", encode=pooled)}


@pytest.mark.parametrize("way", REPLAYS)
@pytest.mark.core("way", ["packed"])
def test_at_stage_3_a_chunk_without_padding_keeps_step_with_an_unpadded_one(ranks, way):
    script = replace(REPLAYS[way], strategy=STAGE_3, loader=with_a_full_batch, options={"micro_batch_size": 2})
    assert assert_like_alone(ranks, 2, script).counts["left out"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16-mixed"])
def test_in_16_bits(ranks, precision):
    script = script_of(of_tags, options={"precision": precision})
    assert_unpadded(padding.assert_like_padded(ranks, 1, script, 5e-3))


class Adapter(nn.Module):
    """It begins as the identity, and may mix a row's tokens."""

    def __init__(self, inner, mixes):
        super().__init__()
        self.inner, self.mixes = inner, mixes
        self.up = nn.Linear(padding.WIDTH, padding.WIDTH)
        nn.init.zeros_(self.up.weight)

    def forward(self, states):
        return self.inner(states + self.up(states.mean(1, keepdim=True) if self.mixes else states))


def with_adapter(model, mixes):
    layer = model.encoder.encoder.layer[0]
    layer.intermediate = Adapter(layer.intermediate, mixes)


@pytest.mark.slow
def test_an_adapter_of_the_users_is_tried_although_it_begins_at_zero(ranks):
    assert_unpadded(assert_like_alone(ranks, 1, script_of(of_tags, prepare=partial(with_adapter, mixes=False))))
    result = assert_like_alone(ranks, 1, script_of(of_tags, prepare=partial(with_adapter, mixes=True)))
    assert result.refusals == "its real tokens' states depend on the padding"


def with_a_hook_on_a_layer(model):
    model.encoder.encoder.layer[0].output.register_forward_hook(less_the_mean)


def less_the_mean(module, args, output):
    return output - output.mean(1, keepdim=True)


def with_fewer_layers(model, p):
    layers = model.encoder.encoder.layer
    model.encoder.encoder.layer = layers[:1]
    states = padding.plainly(model, p)
    model.encoder.encoder.layer = layers
    return states


def with_attentions(model, p):
    outputs = model.encoder(p.words, p.mask, output_attentions=True)
    return outputs[0] * outputs.attentions[0].mean((1, 2))[..., None]


PADDED = {
    "a hook": script_of(of_tags, prepare=with_a_hook_on_a_layer),
    "attentions": script_of(of_tags, encode=with_attentions, config={"attn_implementation": "eager"}),
    "pruned": script_of(of_tags, encode=with_fewer_layers),
    "switched off": script_of(of_tags, options={"unpad": False}),
}


@pytest.mark.parametrize("use", PADDED)
@pytest.mark.core("use", [])
def test_what_looks_inside_gets_the_padding(ranks, use):
    assert assert_like_alone(ranks, 1, PADDED[use]).counts["left out"] == 0
