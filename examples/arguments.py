"""The flags that the examples share."""

import argparse
import os
from pathlib import Path

import fastnlp_ds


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
    return ("RANK" in os.environ and not self_launched) or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def parser(description, file_kind):
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--train", type=Path, help=f"{file_kind} (default: text from Python's standard library)")
    flags.add_argument("--test", type=Path, help="the same kind of file (default: a fifth of the training data)")
    flags.add_argument("--encoding", help="of those files (default: detected)")
    flags.add_argument("--model", help="a Hugging Face name or folder (default: a small model, trained from scratch)")
    flags.add_argument("--strategy", choices=[*fastnlp_ds.STRATEGIES, "auto"], default="deepspeed_stage_2")
    flags.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    flags.add_argument(
        "--devices",
        type=devices,
        default=None if under_a_launcher() else [0, 1],
        help="a number of ranks, indices such as 2,5, or -1 for all (default: 2, or what a launcher started)",
    )
    flags.add_argument("--lr", type=positive(float), help="peak learning rate (default: 5e-5 with --model, else 1e-2)")
    flags.add_argument("--epochs", type=positive(int), default=6)
    flags.add_argument("--batch-size", type=positive(int), default=16, help="per rank (default: 16)")
    flags.add_argument("--seed", type=int, default=0)
    return flags
