"""Fine-tune a causal language model on DeepSpeed: on answers, or by DPO if the records are preference pairs.

    python examples/finetune.py
    python examples/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --train chats.jsonl --lora 16 --export out

With no arguments a small model learns, from scratch, to say which package a docstring of Python's comes from.
"""

import fastnlp_ds  # this import is the whole set-up

import random
import sys
from pathlib import Path

import peft
import tokenizers
import torch
import transformers
from fastNLP import Trainer
from fastnlp_ds import lm
from fastnlp_ds.data import RebalancingSampler
from torch.utils.data import DataLoader, Subset

import arguments
import datafiles

TOKENIZER_FILE = "tokenizer_config.json"
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\n' }}{% endfor %}{{ 'Assistant:\n' if add_generation_prompt }}"
)


def from_scratch(texts):
    """A small model, and a tokenizer for these texts."""
    learnt = tokenizers.ByteLevelBPETokenizer()
    learnt.train_from_iterator(texts, 2000, show_progress=False, special_tokens=["<end>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=learnt._tokenizer, eos_token="<end>")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, **sizes)
    return transformers.LlamaForCausalLM(config), tokenizer


def tokenizer_of(name):
    """An adapter's folder may leave the tokenizer to its base."""
    if transformers.utils.find_adapter_config_file(name) and not transformers.utils.has_file(name, TOKENIZER_FILE):
        name = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    return transformers.AutoTokenizer.from_pretrained(name)


def pretrained(name, rank, quantization=None):
    """The model that a name or folder holds, and whether an adapter has been merged into it.

    An adapter of this rank is trained further. Any other is merged, so that training begins from the tuned model.
    """
    settings = {"dtype": torch.float32} | ({"quantization_config": quantization} if quantization else {})
    if transformers.utils.find_adapter_config_file(name) is None:
        network = transformers.AutoModelForCausalLM.from_pretrained(name, **settings)
        if getattr(network, "is_quantized", False) and not rank:
            sys.exit(f"{name} has 4-bit weights, which cannot be trained. Pass --lora.")
        return network, False
    config = peft.PeftConfig.from_pretrained(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(config.base_model_name_or_path, **settings)
    network = peft.PeftModel.from_pretrained(base, name, is_trainable=True)
    if rank and rank == getattr(config, "r", None):
        return network, False
    if getattr(base, "is_quantized", False):
        sys.exit(f"{name} is an adapter of another rank, which 4 bits cannot take in. Pass its own rank as --lora.")
    merged = network.merge_and_unload().requires_grad_()
    merged.name_or_path = ""  # or a new adapter would name the bare base as its own
    return merged, True


def parse():
    flags = arguments.parser(
        __doc__,
        "a file of records, such as JSON Lines, CSV or Parquet",
        "a tenth of the training data",
        lr=3e-3,
        epochs=3,
        batch_size=8,
    )
    flags.add_argument("--lora", type=arguments.positive(int), metavar="RANK", help="train an adapter of this rank")
    flags.add_argument("--quantize", action="store_true", help="hold the model's linear layers in 4 bits (QLoRA)")
    flags.add_argument("--merge", action="store_true", help="export the model with the adapter merged in")
    flags.add_argument("--beta", type=arguments.positive(float), default=0.1, help="of DPO (default: 0.1)")
    flags.add_argument("--max-length", type=arguments.positive(int), default=1024, help="in tokens (default: 1024)")
    flags.add_argument("--accumulation", type=arguments.positive(int), default=1, help="batches a step (default: 1)")
    arguments.add_saving(flags)
    args = arguments.parse(flags)
    if args.quantize and not (args.model and args.lora):
        flags.error("--quantize needs --model and --lora")
    return args


def nf4(precision):
    """QLoRA's usual settings."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def datasets(args, source, tokenizer):
    """The rows to train on, and those to test on."""
    rows = lm.ChatDataset(source, tokenizer, args.max_length)
    if args.test:
        test = lm.ChatDataset(args.test, tokenizer, args.max_length)
        if test[0].keys() != rows[0].keys():
            raise ValueError("Only one of --train and --test has preference pairs. Give files of one kind.")
        return Subset(rows, range(len(rows))), Subset(test, range(len(test)))
    if len(rows) < 2:
        raise ValueError(f"{source} has one record, so none can be held out. Add more, or pass --test.")
    order, held_out = random.Random(0).sample(range(len(rows)), len(rows)), max(len(rows) // 10, 1)
    return Subset(rows, order[held_out:]), Subset(rows, order[:held_out])


def main():
    args = parse()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(args.seed)
    docstrings = [] if args.model and args.train else datafiles.docstrings()
    source = args.train or [{"instruction": text[:200], "output": package} for text, package in docstrings]
    if args.model:
        network, is_merged = pretrained(args.model, args.lora, nf4(args.precision) if args.quantize else None)
        tokenizer = tokenizer_of(args.model)
    else:
        network, tokenizer = from_scratch(text for pair in docstrings for text in pair)
    args.merge |= not args.model or is_merged  # no folder holds such a base, so its adapter would be of no use alone
    other_form = "config.json" if args.lora and not args.merge else "adapter_config.json"
    if args.export and Path(args.export, other_form).exists():
        sys.exit(f"{args.export} has a {other_form}, which would be mixed with this model. Export to another folder.")
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    try:
        train, test = datasets(args, source, tokenizer)
    except (ValueError, FileNotFoundError) as error:
        sys.exit(str(error))
    if args.lora and not isinstance(network, peft.PeftModel):
        adapter = peft.LoraConfig(
            r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        network = peft.get_peft_model(network, adapter)
    model = lm.DPO(network, beta=args.beta) if "rejected_labels" in train[0] else lm.CausalLM(network)
    model.generation = {"max_new_tokens": 64, "do_sample": False}

    def loader(rows, shuffle):
        sampler = RebalancingSampler(
            rows, rows.dataset.lengths[rows.indices], packed=True, shuffle=shuffle, seed=args.seed
        )
        return DataLoader(rows, args.batch_size, sampler=sampler, collate_fn=lm.pack)

    trainer = Trainer(
        model,
        loader(train, shuffle=True),
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr, weight_decay=0.0),
        driver="torch",
        device=args.devices,
        deepspeed_kwargs={"strategy": args.strategy, "precision": args.precision},
        n_epochs=args.epochs,
        accumulation_steps=args.accumulation,
        evaluate_dataloaders=loader(test, shuffle=False),
        metrics={"held-out": lm.Perplexity()},
        callbacks=arguments.callbacks(args.save),
    )
    before = trainer.evaluator.run()["perplexity#held-out"]
    trainer.run(resume_from=fastnlp_ds.latest_checkpoint(args.save) if args.save else None)
    if args.export:
        trainer.driver.save_pretrained(args.export, merge=args.merge, tokenizer=tokenizer)
    report(trainer, loader(test, shuffle=False), tokenizer, before)


def report(trainer, held_out, tokenizer, before):
    """Print an answer to the first held-out prompt, and the held-out figures."""
    driver, row = trainer.driver, held_out.dataset[0]
    scores = driver.predict(held_out)
    perplexity = lm.Perplexity(aggregate_when_get_metric=False)
    perplexity.update(*(torch.stack([each[key] for each in scores]) for key in ("log_likelihood", "num_labels")))
    prompt = row["input_ids"][: (row["labels"] != -100).nonzero()[0, 0]]
    asked = {"input_ids": prompt, "stop_tokens": held_out.dataset.dataset.stop_tokens}
    (answer,) = driver.predict(DataLoader([asked], collate_fn=lm.pack))
    if driver.is_global_zero():
        print(f"prompt: {tokenizer.decode(prompt)!r}")
        print(f"answer: {tokenizer.decode(answer['generated'], skip_special_tokens=True)!r}")
        if "chosen_reward" in scores[0]:
            wins = sum(bool(each["chosen_reward"] > each["rejected_reward"]) for each in scores)
            print(f"held-out pairs in which the chosen answer gained more: {wins} of {len(scores)}")
        print(f"held-out perplexity: {before:.3f} before, {perplexity.get_metric()['perplexity']:.3f} after")


if __name__ == "__main__":
    main()
