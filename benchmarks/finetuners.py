"""One language model and one set of rows, trained in each of the ways that the fine-tuning benchmark compares.

All use the same precision, the fused AdamW, clipping at 1 and no recomputation. On CPU ranks the peers get our settings
for malloc.
"""

import os
import random
import tempfile

import fastnlp_ds  # noqa: F401  isort: skip
import fastNLP
import peft
import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fastnlp_ds import lm
from fastnlp_ds.data import RebalancingSampler
from fastnlp_ds.devices import accelerator
from fastnlp_ds.devices.malloc import keep_freed_memory

RATE, EPOCHS = 1e-5, 1000


def drawn_rows(args):
    dataset = lm.ChatDataset(args.data, transformers.AutoTokenizer.from_pretrained(args.model), args.max_length)
    drawn = random.Random(0).sample(range(len(dataset)), min(args.rows, len(dataset)))
    return [{name: tensor.tolist() for name, tensor in dataset[index].items()} for index in drawn]


def _model(args):
    transformers.logging.set_verbosity_error()
    if isinstance(args.model, transformers.PretrainedConfig):
        with torch.device(accelerator.detect().device(int(os.environ["RANK"]))):  # a card draws the weights sooner
            return transformers.AutoModelForCausalLM.from_config(args.model, dtype=torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False).train()
    adapter = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapter) if args.lora else model


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, weight_decay=0.0, fused=True)


def _padded(rows):
    fills = {"input_ids": 0, "labels": -100, "attention_mask": 0}
    rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
    return {key: pad_sequence([torch.tensor(row[key]) for row in rows], True, fill) for key, fill in fills.items()}


def _next_epoch(turn):
    if not turn.seconds and turn.accelerator.on_cpu:
        keep_freed_memory()
    turn.tick()


def ours(turn, args, rows):
    class Tick(fastNLP.Callback):
        def on_train_epoch_begin(self, trainer):
            turn.tick()

    model, sampler = lm.CausalLM(_model(args)), RebalancingSampler(rows, "input_ids", packed=True)
    fastNLP.Trainer(
        model,
        DataLoader(rows, args.batch_size, sampler=sampler, collate_fn=lm.pack),
        adamw(model),
        driver="torch",
        deepspeed_kwargs={"strategy": args.strategy, "precision": args.precision},
        n_epochs=EPOCHS,
        callbacks=[Tick(), fastNLP.TorchGradClipCallback(1.0)],
        progress_bar=None,
    ).run()


def floor(turn, args, rows):
    """Our own passes on an even share of the tokens, with no exchange and no optimizer. They run every token."""
    dist.init_process_group(turn.accelerator.backend)
    rows = [
        row | {"input_ids": [number, *row["input_ids"][1:]]} for number, row in enumerate(rows)
    ]  # to share no prefix
    model, shares = lm.CausalLM(_model(args)).to(turn.device), [[] for _ in range(len(rows) // args.batch_size)]
    for row in sorted(rows, key=lambda row: -len(row["input_ids"])):
        min(shares, key=lambda share: sum(len(each["input_ids"]) for each in share)).append(row)
    batches = [transformers.BatchEncoding(lm.pack(share)).to(turn.device) for share in shares[turn.rank :: args.ranks]]
    while True:
        _next_epoch(turn)
        for batch in batches:
            model.train_step(**batch)["loss"].backward()
            model.zero_grad()
        dist.barrier()


def _run(turn, kind, config, args, trainer_arguments, **settings):
    class Tick(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            turn.tick()

    settings = {"per_device_train_batch_size": args.batch_size, "bf16": args.precision == "bf16"} | settings
    train(turn, kind, config, _model(args), trainer_arguments | {"callbacks": [Tick()]}, **settings)


def train(turn, kind, config, model, trainer_arguments, **settings):
    """Run Transformers' Trainer, or a subclass with its own class of config, with nothing logged or saved."""
    if turn.accelerator.on_cpu:
        keep_freed_memory()
    usual = {"num_train_epochs": EPOCHS, "learning_rate": RATE, "optim": "adamw_torch_fused"}
    usual |= {"gradient_checkpointing": False}
    usual |= {"use_cpu": turn.accelerator.on_cpu, "ddp_backend": turn.accelerator.backend}
    usual |= {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
    usual |= {"logging_strategy": "no", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = kind(model, config(folder, **usual | settings), **trainer_arguments)
        if trainer.accelerator.ddp_handler:
            trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
        trainer.train()


def transformers_trainer(turn, args, rows, sampling):
    data = {"train_dataset": rows, "data_collator": _padded}
    _run(turn, transformers.Trainer, transformers.TrainingArguments, args, data, train_sampling_strategy=sampling)


def trl_trainer(turn, args, rows, packing):
    """It packs into blocks no longer than the longest row, since its attention costs a block's square."""
    import datasets
    import trl

    lengths = [len(row["input_ids"]) for row in rows]
    blocks = max(round(args.batch_size * sum(lengths) / len(rows) / max(lengths)), 1)  # as many tokens as the others
    packed = {"packing": True, "max_length": max(lengths), "per_device_train_batch_size": blocks}
    settings = packed if packing else {"padding_free": True, "max_length": None}
    data = {"train_dataset": datasets.Dataset.from_list(rows)}
    data["processing_class"] = transformers.AutoTokenizer.from_pretrained(args.model)
    _run(turn, trl.SFTTrainer, trl.SFTConfig, args, data, **settings)


def lightning_trainer(turn, args, rows):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = _model(args)

        def on_train_epoch_start(self):
            _next_epoch(turn)

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return adamw(self)

    os.environ.setdefault("TORCHELASTIC_RUN_ID", "benchmark")  # the ranks have been started
    lightning.Trainer(
        accelerator=turn.accelerator.kind,
        devices=args.ranks,
        strategy=lightning.pytorch.strategies.DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False),
        max_epochs=EPOCHS,
        gradient_clip_val=1.0,
        barebones=True,
    ).fit(Module(), DataLoader(rows, args.batch_size, shuffle=True, collate_fn=_padded))
