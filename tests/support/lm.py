"""Tiny language models, rows and a tokenizer, and training by a model's own padded forward in one process."""

import copy
import math

import peft
import tokenizers
import torch
import transformers
from fastNLP import Trainer
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fastnlp_ds import lm
from fastnlp_ds.hf.quantized import layers_of
from tests.support import reference, toy

VOCABULARY = 61
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.2}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 24}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _built(kind, attention=None, **settings):
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _TOKENS | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def tied():
    return _built("llama", tie_word_embeddings=True, **_ATTENTION)


def talking(tokenizer):
    return _built("llama", vocab_size=len(tokenizer), eos_token_id=len(tokenizer) - 1, **_ATTENTION)


def biased():
    model = _built("phi", **_ATTENTION)
    nn.init.normal_(model.lm_head.bias)
    return model


def scaled():
    return _built("granite", logits_scaling=3.0, **_ATTENTION)


def capped():
    """With a sliding window in every other layer."""
    caps = {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 2.0}
    return _built("gemma2", "eager", head_dim=4, sliding_window=3, **caps, **_ATTENTION)


def windowed():
    model = _built("mistral", sliding_window=4, **_ATTENTION)
    model.gradient_checkpointing_enable()
    return model


def half_windowed():
    """With fewer key heads, of a size that all kernels take."""
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    return _built("qwen2", head_dim=8, **window, **_ATTENTION)


def absolute():
    return _built("gpt2", n_head=2, n_positions=160, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


def recurrent():
    return _built("mamba", state_size=4)


def convolving():
    return _built("lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False, **_ATTENTION)


def experts(**settings):
    return _built("mixtral", num_local_experts=3, **settings, **_ATTENTION)


def with_router_loss():
    return experts(output_router_logits=True, router_aux_loss_coef=0.05)


def mixtral(**settings):
    return _built("mixtral", num_local_experts=4, **settings, **_ATTENTION)


def qwen_moe(**settings):
    sizes = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "head_dim": 4}
    return _built("qwen3_moe", norm_topk_prob=True, **sizes | settings, **_ATTENTION)


def balanced():
    return qwen_moe(output_router_logits=True, router_aux_loss_coef=0.5)


def deepseek():
    """With a dense layer and a shared expert. No token chooses its last four experts, which may be all of a rank's."""
    routing = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    heads = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
    sizes = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_intermediate_size": 6, "num_key_value_heads": 4}
    model = _built("deepseek_v3", **routing, **heads, **_ATTENTION | sizes)
    model.set_experts_implementation("eager")  # the default refuses rows of 24 bytes
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias[4:] = -10
    return model


def lora_beside_experts():
    return lora(base=qwen_moe)


def lora_on_experts():
    return lora(["q_proj"], qwen_moe, target_parameters=["experts.gate_up_proj", "experts.down_proj"])


def with_head_norms():
    """Its norms meet only a rank's heads. The MLP's width is odd."""
    return _built("qwen3", head_dim=4, attention_bias=True, **_ATTENTION | {"intermediate_size": 23})


def one_key_head():
    return _built("llama", **_ATTENTION | {"num_key_value_heads": 1})


def fused():
    return _built("phi3", **_ATTENTION)


def lora(targets=("q_proj", "v_proj"), base=tied, **settings):
    config = peft.LoraConfig(r=2, target_modules=list(targets), **{"init_lora_weights": False} | settings)
    return peft.get_peft_model(base(), config)


def lora_everywhere():
    return lora(["q_proj", "o_proj", "up_proj", "down_proj"])


def lora_on_head():
    return lora(["q_proj", "lm_head"], task_type="CAUSAL_LM")


def dora():
    return lora(["o_proj", "lm_head"], scaled, use_dora=True)


def lora_and_head():
    return lora(modules_to_save=["lm_head"])


def activated_lora():
    return lora(task_type="CAUSAL_LM", alora_invocation_tokens=[rows(1)[0]["input_ids"][1].item()])


def prompt_tuned():
    return peft.get_peft_model(tied(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def rows(count=12, *, pairs=False, seed=0):
    """Row 3 has no label. Row 4 has more than a chunk of them, so that the ranks run different numbers of chunks.

    From row 6 on they begin alike, so that some batches share a prefix and others do not.
    """
    generator, made = torch.Generator().manual_seed(seed), []
    for number in range(count):
        made.append({})
        for prefix in ("", "rejected_")[: 1 + pairs]:
            length = 150 if number == 4 else int(torch.randint(3, 14, (), generator=generator))
            ids = torch.randint(3, VOCABULARY, (length,), generator=generator)
            ids[: 3 if number > 5 else 0] = 7
            unlearnt = torch.arange(length) < (length if number == 3 and not pairs else 1 + number % 2)
            made[-1] |= {f"{prefix}input_ids": ids, f"{prefix}labels": ids.masked_fill(unlearnt, -100)}
    return made


def padded(batch):
    """A collate function that knows nothing of fastnlp_ds."""
    made = {name: pad_sequence([row[name] for row in batch], True, -100 * ("labels" in name)) for name in batch[0]}
    masks = {name.replace("input_ids", "attention_mask"): name for name in made if "input_ids" in name}
    return made | {
        mask: pad_sequence([torch.ones_like(row[ids]) for row in batch], True) for mask, ids in masks.items()
    }


def log_likelihoods(model, batch, prefix=""):
    inputs = {name: batch[prefix + name] for name in ("input_ids", "attention_mask")}
    logits = model(**inputs).logits[:, -inputs["input_ids"].shape[1] : -1]
    return -nn.functional.cross_entropy(logits.mT, batch[prefix + "labels"][:, 1:], reduction="none").sum(1)


class Plain(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def train_step(self, input_ids, attention_mask, labels):
        return {"loss": self.model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss}


class Stating(Plain):
    """A wrapper of the user's, with whole logits and a cache that it does not ask for."""

    def train_step(self, input_ids, attention_mask, labels):
        return super().train_step(input_ids, attention_mask, labels) | {"loss_weight": (labels[:, 1:] != -100).sum()}


class PlainDPO(Plain):
    """Equation 7 of Rafailov et al. (2023), on whole logits."""

    def __init__(self, model, frozen):
        super().__init__(model)
        self.frozen = [frozen.eval()]
        for layer in layers_of(frozen).values():  # or on some CPUs it would multiply in bf16
            layer.support_avx512bf16_for_cpu = False

    def train_step(self, **batch):
        with torch.no_grad():
            before = [log_likelihoods(self.frozen[0], batch, prefix) for prefix in ("", "rejected_")]
        chosen, rejected = (log_likelihoods(self.model, batch, prefix) for prefix in ("", "rejected_"))
        return {"loss": -nn.functional.logsigmoid(0.1 * (chosen - before[0] - rejected + before[1])).mean()}


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1, momentum=0.5)


def trained_plainly(wrapper, data, batch_size=4):
    reference.run(wrapper, sgd(wrapper), DataLoader(data, batch_size, collate_fn=padded), [], n_epochs=1)
    return wrapper.model


def trainer_for(wrapper, data, options, batch_size=2, sampler=None, **arguments):
    if options.get("precision", "").startswith("fp16"):
        toy.simulate_fp16()
    loader = DataLoader(data, batch_size, sampler=sampler, collate_fn=lm.pack)
    arguments = {"driver": "torch", "n_epochs": 1, "progress_bar": None} | arguments
    return Trainer(wrapper, loader, sgd(wrapper), deepspeed_kwargs=options, **arguments)


def unnoticed(hook):
    """A hook that passes for one of the package's own, and so sees the shortcuts."""
    hook.__module__ = lm.__name__
    return hook


def without_adapter(model):
    return copy.deepcopy(model).unload()


def tokenizer(template=CHATML, special=("<|im_start|>", "<|im_end|>"), *, spaces=False):
    """It has a token for each byte. With `spaces` it marks the start of a text, as SentencePiece does."""
    if spaces:
        alphabet = ["▁", *(f"<0x{byte:02X}>" for byte in range(256))]
        made = tokenizers.Tokenizer(
            tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [], byte_fallback=True)
        )
        made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()
        made.decoder = tokenizers.decoders.Sequence(list(steps))
    else:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        made = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
        made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>", *special])
    opening = [("<s>", made.token_to_id("<s>"))]
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=opening)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, bos_token="<s>", eos_token="</s>", chat_template=template
    )


# Models whose rows are packed, and whose head runs in chunks.
FAST = [tied, biased, scaled, capped, windowed, absolute, experts, with_router_loss]
FAST += [lora, lora_on_head, dora, lora_and_head]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def perplexity_of(model, rows):
    batch = padded(rows)
    return math.exp(-log_likelihoods(model.eval(), batch).sum().item() / (batch["labels"][:, 1:] != -100).sum())


OPENING = [9, 4, 17, 30, 8, 21]  # longer than the sliding windows
BRANCHES = [[5, 6, 7], [11], [5, 6, 40, 41], [], [5, 6, 7]]


def branching():
    """One row is the start of the others, two are the same, and one shares nothing. All differ in their labels."""
    documents = [torch.tensor(ids) for ids in (*(OPENING + branch for branch in BRANCHES), [50, 4, 17])]
    return [
        {"input_ids": d, "labels": d.masked_fill(torch.arange(len(d)) < n % 5, -100)} for n, d in enumerate(documents)
    ]
