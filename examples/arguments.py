"""The flags and callbacks that the examples share."""

import argparse
import os
from pathlib import Path

import fastnlp_ds
from fastNLP import CheckpointCallback, TorchGradClipCallback, TorchWarmupCallback
from fastnlp_ds.callbacks import PreemptionCallback


def positive(kind):
    def parse(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not positive")
        return kind(text)

    parse.__name__ = kind.__name__
    return parse


def devices(text):
    """A count of ranks, or indices with commas."""
    if "," in text:
        return [int(index) for index in text.split(",") if index.strip()]
    return -1 if int(text) == -1 else list(range(max(int(text), 1)))


def under_a_launcher():
    self_launched = "FASTNLP_DISTRIBUTED_CHECK" in os.environ
    by_srun = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in os.environ
    return ("RANK" in os.environ and not self_launched) or by_srun


def parser(
    description, file_kind, held_out="a fifth of the training data", lr=1e-2, epochs=6, pretrained=True, batch_size=16
):
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--train", type=Path, help=f"{file_kind} (default: text from Python's standard library)")
    flags.add_argument("--test", type=Path, help=f"the same kind of data (default: {held_out})")
    if pretrained:
        flags.add_argument("--model", help="a Hugging Face name or folder (default: a small model, from scratch)")
    flags.add_argument("--strategy", choices=[*fastnlp_ds.STRATEGIES, "auto"], default="deepspeed_stage_2")
    flags.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    flags.add_argument(
        "--devices",
        type=devices,
        default=None if under_a_launcher() else [0, 1],
        help="a number of ranks, indices such as 2,5, or -1 for all (default: 2, or what a launcher started)",
    )
    usual = f"5e-5 with --model, else {lr}" if pretrained else lr
    flags.add_argument("--lr", type=positive(float), help=f"peak learning rate (default: {usual})")
    flags.set_defaults(lr_from_scratch=lr, model=None)
    flags.add_argument("--epochs", type=positive(int), default=epochs, help=f"(default: {epochs})")
    flags.add_argument("--batch-size", type=positive(int), default=batch_size, help="per rank (default: %(default)s)")
    flags.add_argument("--seed", type=int, default=0)
    return flags


def add_encoding(flags):
    flags.add_argument("--encoding", help="of files without a byte order mark, such as gb18030 (default: utf-8)")


def add_columns(flags):
    flags.add_argument("--text-column", help="its name, or its number from 1 (default: text, sentence and the like)")
    flags.add_argument("--label-column", help="its name, or its number from 1 (default: label, category and the like)")
    add_encoding(flags)


def add_saving(flags, export=True):
    flags.add_argument("--save", type=Path, help="a folder for checkpoints. Run the same command again to resume")
    if export:
        flags.add_argument("--export", type=Path, help="a folder for the trained model and its tokenizer")


def parse(flags):
    args = flags.parse_args()
    if args.test and not args.train:
        flags.error("--test needs --train")
    args.lr = args.lr or (5e-5 if args.model else args.lr_from_scratch)
    return args


def callbacks(save_folder=None):
    chosen = [TorchWarmupCallback(0.1, "linear"), TorchGradClipCallback(1.0)]
    if save_folder:
        chosen += [CheckpointCallback(save_folder, last=True, save_object="trainer"), PreemptionCallback()]
    return chosen
