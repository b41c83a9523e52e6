"""The `fastnlp-ds` command: argument parsing and printing."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from . import __version__
from .accelerator import KINDS, Accelerator
from .checkpoint.manifest import CheckpointError
from .config.presets import STRATEGIES, default_config

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastnlp-ds", description="fastNLP's Trainer on DeepSpeed.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="say what this host can run, and try it against plain PyTorch")
    doctor.add_argument("--accelerator", choices=["auto", *KINDS], default="auto")
    doctor.set_defaults(run=_doctor)

    config = commands.add_parser("config", help="print a strategy's DeepSpeed config, ready to edit")
    config.add_argument("strategy", metavar="STRATEGY", help=f"one of {', '.join(STRATEGIES)}")
    config.set_defaults(run=_config)

    plan = commands.add_parser("plan", help="tabulate the memory that each strategy needs, without building the model")
    plan.add_argument("model", metavar="MODEL", help="a number of parameters (7B, 350M), or a Hugging Face name")
    plan.add_argument("--devices", type=int, default=1, help="the number of ranks (default: 1)")
    plan.add_argument("--memory", type=_gibibytes, help="of one device in GiB, such as 64, to see what fits")
    plan.add_argument("--precision", choices=_DTYPES, default="fp32")
    plan.add_argument("--optimizer", default="adam", help="adam, adamw, sgd, sgd_momentum, adagrad or rmsprop")
    plan.add_argument("--accelerator", choices=KINDS, default=KINDS[0], help="(default: a GPU or NPU)")
    plan.set_defaults(run=_plan)

    inspect = commands.add_parser("inspect", help="describe a checkpoint, and verify every byte of it")
    inspect.add_argument("checkpoint", metavar="CHECKPOINT", type=Path)
    inspect.set_defaults(run=_inspect)

    export = commands.add_parser("export", help="write a checkpoint's weights as safetensors")
    export.add_argument("checkpoint", metavar="CHECKPOINT", type=Path)
    export.add_argument("out", metavar="OUT", type=Path, help="a folder for from_pretrained, or a .safetensors file")
    export.add_argument("--dtype", choices=[*_DTYPES, *_DTYPES.values()], help="for floats (default: as saved)")
    export.set_defaults(run=_export)

    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments) or 0)
    except (ValueError, OSError, MemoryError, ModuleNotFoundError, CheckpointError) as error:
        print(f"fastnlp-ds: {error}", file=sys.stderr)
        return 1


def _doctor(arguments: argparse.Namespace) -> int:
    from .doctor.report import examine

    failed = False
    for finding in examine(arguments.accelerator):
        print(f"{finding.topic + ':':<13}{finding.text}", flush=True)
        failed |= finding.fatal
    return int(failed)


def _config(arguments: argparse.Namespace) -> None:
    print(json.dumps(default_config(arguments.strategy), indent=2))


def _gibibytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*) *(?:([MGT])(?:I?B)?)?", text.strip().upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 64, 80GB or 512MiB")
    return int(float(match[1]) * 1024 ** ("MGT".index(match[2] or "G") + 2))


def _plan(arguments: argparse.Namespace) -> None:
    from .config import memory

    count = re.fullmatch(r"(-?[\d_,]+\.?\d*(?:E\d+)?) *([KMBT]?)", arguments.model.strip().upper())
    scale = 1000 ** " KMBT".index(count[2] or " ") if count else 1
    size = memory.measure(float(count[1].replace(",", "")) * scale if count else arguments.model)
    settings = {name: getattr(arguments, name) for name in ("devices", "precision", "optimizer", "accelerator")}
    estimates = memory.estimate_memory(size, **settings)
    del estimates["deepspeed"]
    print(f"{size.numel:,} parameters, {arguments.optimizer}, {arguments.precision}, {arguments.devices} rank(s).")
    print(f"Memory of one rank, before activations:\n\n{'strategy':<32}{'device':>14}{'host':>14}{'disk':>14}")
    for name, need in estimates.items():
        cells = "".join(f"{memory.gib(value) if value else '-':>14}" for value in vars(need).values())
        left = arguments.memory and 1 - need.device_bytes / arguments.memory
        print(f"{name:<32}{cells}" + ("" if left is None else f"   leaves {left:.0%}" if left > 0 else "   too large"))
    if arguments.memory is not None:
        names = memory.candidates(arguments.devices, Accelerator(arguments.accelerator).is_host)
        free = memory.Estimate(device_bytes=arguments.memory, host_bytes=sys.maxsize, disk_bytes=sys.maxsize)
        name, why = memory.choose({name: estimates[name] for name in names}, free)
        print(f"\nGiven enough host memory, strategy='auto' would choose {name!r}: {why}.")


def _inspect(arguments: argparse.Namespace) -> None:
    from .checkpoint.export import describe

    for name, value in describe(arguments.checkpoint).items():
        print(f"{name + ':':<12}{value}")


def _export(arguments: argparse.Namespace) -> None:
    import torch

    from .checkpoint.export import export

    dtype = arguments.dtype and getattr(torch, _DTYPES.get(arguments.dtype, arguments.dtype))
    for file in export(arguments.checkpoint, arguments.out, dtype):
        print(f"wrote {file}")
