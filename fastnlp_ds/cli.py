"""The `fastnlp-ds` command: argument parsing and printing."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from . import __version__
from .accelerator import KINDS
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
    except (ValueError, OSError, CheckpointError) as error:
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
