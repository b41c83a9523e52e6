"""The `fastnlp-ds` command: argument parsing and printing."""

import argparse
import dataclasses
import datetime
import json
import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastnlp_ds import __version__, messages
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.commands.train import run_file
from fastnlp_ds.config.presets import STRATEGIES, ModelSize, default_config
from fastnlp_ds.devices.accelerator import KINDS, Accelerator

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    parser = argparse.ArgumentParser(prog="fastnlp-ds", description="fastNLP's Trainer on DeepSpeed.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="fine-tune a model as a run file says, or resume that run")
    train.set_defaults(run=_train)
    preview = commands.add_parser("preview", help="show a run file's data as the model will see it")
    preview.set_defaults(run=_preview)
    for each in (train, preview):
        each.add_argument("file", metavar="RUN.yaml", type=Path, help="with at least task, model, train and output")
        each.add_argument("changes", metavar="KEY=VALUE", nargs="*", help="options that outrank the file's")

    doctor = commands.add_parser("doctor", help="say what this host can run, and try it against plain PyTorch")
    doctor.add_argument("--accelerator", choices=["auto", *KINDS], default="auto")
    doctor.set_defaults(run=_doctor)

    check = commands.add_parser("check", help="compare a script's first steps with those of fastNLP's own driver")
    check.add_argument("--ranks", type=int, help="start this many, as torchrun would (default: the script's devices)")
    check.add_argument("--steps", type=int, default=4, help="how many to compare (default: 4)")
    check.add_argument("script", metavar="SCRIPT", type=Path, help="a training script with deepspeed_kwargs")
    check.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="the script's own")
    check.set_defaults(run=_check)

    config = commands.add_parser("config", help="print a strategy's DeepSpeed config, ready to edit")
    config.add_argument("strategy", metavar="STRATEGY", help=f"one of {', '.join(STRATEGIES)}")
    config.set_defaults(run=_config)

    plan = commands.add_parser("plan", help="tabulate the memory that each strategy needs, without building the model")
    plan.add_argument("model", metavar="MODEL", help="a number of parameters (7B, 350M), or a Hugging Face name")
    plan.add_argument("--devices", type=int, default=1, help="the number of ranks (default: 1)")
    plan.add_argument("--memory", type=_gibibytes, help="of one device in GiB, such as 64, to see what fits")
    plan.add_argument("--precision", choices=[*_DTYPES, "bf16-mixed", "fp16-mixed"], default="fp32")
    plan.add_argument(
        "--optimizer", default="adam", help="adam, sgd, sgd_momentum, adagrad, rmsprop, adafactor, muon or lamb"
    )
    plan.add_argument("--lora", type=int, metavar="RANK", help="train only an adapter on all linear layers")
    plan.add_argument("--quantize", action="store_true", help="with --lora, hold those layers in 4 bits")
    plan.add_argument("--accelerator", choices=KINDS, default=KINDS[0], help="(default: a GPU or NPU)")
    plan.add_argument("--async-save", action="store_true", help="count the copy that a background save keeps")
    plan.add_argument("--sequence-parallel", type=int, default=1, help="the ranks that share a sequence (default: 1)")
    plan.add_argument("--tensor-parallel", type=int, default=1, help="the ranks that share a weight (default: 1)")
    plan.add_argument("--expert-parallel", type=int, help="the ranks that share a layer's experts (default: none)")
    plan.set_defaults(run=_plan)

    inspect = commands.add_parser("inspect", help="describe a checkpoint, and verify every byte of it")
    inspect.add_argument("checkpoint", metavar="CHECKPOINT", type=Path)
    inspect.set_defaults(run=_inspect)

    export = commands.add_parser("export", help="write a checkpoint's weights as safetensors")
    export.add_argument("checkpoint", metavar="CHECKPOINT", type=Path)
    export.add_argument("out", metavar="OUT", type=Path, help="a folder for from_pretrained, or a .safetensors file")
    export.add_argument("--dtype", choices=[*_DTYPES, *_DTYPES.values()], help="for floats (default: as saved)")
    lora = export.add_mutually_exclusive_group()
    lora.add_argument("--adapter-only", action="store_true", help="of a LoRA model, leave out the whole weights")
    lora.add_argument("--merge", action="store_true", help="of a LoRA model, write the base with the adapter merged in")
    export.set_defaults(run=_export)

    _add_prepare(commands.add_parser("prepare", help="turn raw text into shards for a masked language model"))

    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments) or 0)
    except (ValueError, OSError, MemoryError, ModuleNotFoundError, CheckpointError) as error:
        print(f"fastnlp-ds: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _train(arguments: argparse.Namespace) -> None:
    run = _read_run(arguments)
    from fastnlp_ds.commands.train.training import train

    train(run)


def _preview(arguments: argparse.Namespace) -> None:
    run = _read_run(arguments)
    from fastnlp_ds.commands.train.preview import preview

    preview(run)


def _read_run(arguments: argparse.Namespace) -> run_file.Run:
    run = run_file.read(arguments.file, arguments.changes)
    for module in ("transformers", "peft"):
        messages.require(module, "A run file", extra="train")
    return run


def _add_prepare(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, text: str, **settings: Any) -> None:
        default = f" (default: {settings['default']})" if "default" in settings else ""
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, help=text + default, **settings)

    flag("tokenizer_path", "a folder or a Hugging Face name", required=True)
    flag(
        "input_path", "a file or a folder: text, JSON, JSON Lines, CSV or TSV, gzipped or not", type=Path, required=True
    )
    flag("output_path", "the folder that gets N.h5 for each N.txt", type=Path, required=True)
    flag("seq_len", "tokens in a row", type=int, default=512)
    flag("max_predictions_per_seq", "the most tokens chosen in a row", type=int, default=80)
    flag("dupe_factor", "how often each row is written, masked afresh", type=int, default=1)
    flag("pack_documents", "fill rows across documents, with [SEP] between them", action="store_true")
    flag("seed", "of the masks and the shuffle", type=int, default=0)
    flag("encoding", "of files without a byte order mark, such as gb18030 (default: utf-8)")
    flag("document_per_line", "make each line of a text file a document", action="store_true")
    flag("text_column", "a table's column, by name or number, or a JSON record's key (default: content or text)")
    flag("worker", "processes (default: one for each core)", type=int)
    flag("server_num", "how many servers share the files", type=int, default=1)
    flag("server_index", "this server's number, from 0 (default: from Slurm or torchrun)", type=int)
    flag("backend", "accepted, and has no effect")
    parser.set_defaults(run=_prepare)


def _prepare(arguments: argparse.Namespace) -> None:
    for module in ("tokenizers", "h5py", "rjieba"):
        messages.require(module, "fastnlp-ds prepare", extra="corpus")
    from fastnlp_ds.corpus.prepare import prepare
    from fastnlp_ds.corpus.settings import Settings

    settings = Settings(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Settings)})
    counts = prepare(
        arguments.tokenizer_path,
        arguments.input_path.expanduser(),
        arguments.output_path.expanduser(),
        settings,
        encoding=arguments.encoding,
        document_per_line=arguments.document_per_line,
        text_column=arguments.text_column,
        num_workers=arguments.worker,
        num_servers=arguments.server_num,
        server=arguments.server_index,
        progress=_ProgressLine(),
    )
    if not counts["tokens"] and arguments.server_num == 1:
        raise ValueError(f"{arguments.input_path} holds no text.")
    tokens = max(counts["tokens"], 1)
    positions = max(counts["rows"] * settings.seq_len, 1)
    kept = f", of which {counts['kept']} were already finished" if counts["kept"] else ""
    others = f", beside {counts['others']} from other input" if counts["others"] else ""
    print(f"shards:     {counts['shards']} in {arguments.output_path}{kept}{others}")
    print(f"documents:  {counts['documents']:,}")
    print(f"tokens:     {counts['tokens']:,}, of which {counts['unknown'] / tokens:.2%} are unknown to the tokenizer")
    print(f"rows:       {counts['rows']:,} of {settings.seq_len}")
    print(f"padding:    {counts['padding'] / positions:.1%}")
    print(f"mask rate:  {counts['masked'] / (tokens * settings.dupe_factor):.1%}")


class _ProgressLine:
    """One line that is rewritten in a terminal, and a line every half minute in a log."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._due = 0.0
        self._line = ""

    def __call__(self, done: int, total: int) -> None:
        elapsed = time.monotonic() - self._began
        live = sys.stderr.isatty()
        if done and (elapsed >= self._due or done == total):
            self._due = elapsed + (0.2 if live else 30)
            left = datetime.timedelta(seconds=round(elapsed * (total - done) / done))
            line = f"{done / total:4.0%} of {total / 1e6:,.1f} MB, {left} left"
            if live or line != self._line:
                print(line, end="\x1b[K\r" if live and done < total else "\n", file=sys.stderr, flush=True)
            self._line = line


def _doctor(arguments: argparse.Namespace) -> int:
    from fastnlp_ds.commands.doctor.report import examine

    failed = False
    for finding in examine(arguments.accelerator):
        print(f"{finding.topic + ':':<13}{finding.text}", flush=True)
        failed |= finding.fatal
    return int(failed)


def _check(arguments: argparse.Namespace) -> int:
    from fastnlp_ds.commands.check.command import check

    return 0 if check(arguments.script, arguments.arguments, ranks=arguments.ranks, steps=arguments.steps) else 1


def _config(arguments: argparse.Namespace) -> None:
    print(json.dumps(default_config(arguments.strategy), indent=2))


def _gibibytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*) *(?:([MGT])(?:I?B)?)?", text.strip().upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 64, 80GB or 512MiB")
    return int(float(match[1]) * 1024 ** ("MGT".index(match[2] or "G") + 2))


def _plan(arguments: argparse.Namespace) -> None:
    from fastnlp_ds.config import adapted, memory

    count = re.fullmatch(r"(-?[\d_,]+\.?\d*(?:E\d+)?) *([KMBT]?)", arguments.model.strip().upper())
    scale = 1000 ** " KMBT".index(count[2] or " ") if count else 1
    model = float(count[1].replace(",", "")) * scale if count else arguments.model
    split = {name: getattr(arguments, name) for name in ("sequence_parallel", "tensor_parallel")}
    settings = {name: getattr(arguments, name) for name in ("devices", "precision", "optimizer", "accelerator")}
    settings |= split | {"async_save": arguments.async_save}

    def planned(spread: int | None) -> tuple[ModelSize, dict[str, memory.Estimate]]:
        cut = max(arguments.tensor_parallel, 1)
        size = adapted.planned_size(model, cut, arguments.lora, quantize=arguments.quantize, expert_parallel=spread)
        return size, memory.estimate_memory(size, **settings, expert_parallel=spread)

    size, estimates = planned(arguments.expert_parallel)
    del estimates["deepspeed"]
    numel = size.numel + size.packed_numel
    print(f"{numel:,} parameters, {arguments.optimizer}, {arguments.precision}, {arguments.devices} rank(s).")
    if arguments.lora:
        packed = f", and {2 * size.packed_numel:,} have 4 bits" if size.packed_numel else ""
        print(f"Of these, {size.trained_numel:,} are trained{packed}.")
    for name, ranks in split.items():
        if ranks > 1:
            effect = ", each with a part of the activations" if name == "sequence_parallel" else ""
            print(f"With {name}={ranks} they are {arguments.devices // ranks} replica(s) of {ranks} ranks{effect}.")
    if (arguments.expert_parallel or 1) > 1:
        print(f"With expert_parallel={arguments.expert_parallel}, {size.sliced_numel:,} of them are spread.")
    print(f"Memory of one rank, before activations:\n\n{'strategy':<32}{'device':>14}{'host':>14}{'disk':>14}")
    for name, need in estimates.items():
        cells = "".join(f"{memory.gib(value) if value else '-':>14}" for value in vars(need).values())
        if arguments.memory is not None:
            left = 1 - need.device_bytes / arguments.memory if arguments.memory else 0
            cells += f"   leaves {int(left * 100)}%" if left > 0 else "   too large"
        print(f"{name:<32}{cells}")
    if arguments.memory is not None:
        names = memory.candidates(arguments.devices, Accelerator(arguments.accelerator).on_cpu)
        free = memory.Estimate(device_bytes=arguments.memory, host_bytes=sys.maxsize, disk_bytes=sys.maxsize)
        most = size.expert_parallel_sizes(arguments.devices)[-1]
        may_spread = most > 1 and arguments.expert_parallel is None and max(split.values()) == 1
        how = ""
        if may_spread and memory.gathers_weights({name: estimates[name] for name in names}, free):
            with suppress(ValueError):  # as for an optimizer that needs whole tensors
                estimates = planned(most)[1]
                how = f" with expert_parallel={most}"
        name, why = memory.choose({name: estimates[name] for name in names}, free)
        print(f"\nGiven enough host memory, strategy='auto' would choose {name!r}{how}: {why}.")


def _inspect(arguments: argparse.Namespace) -> None:
    from fastnlp_ds.checkpoint.models.export import describe

    for name, value in describe(arguments.checkpoint).items():
        print(f"{name + ':':<12}{value}")


def _export(arguments: argparse.Namespace) -> None:
    import torch

    from fastnlp_ds.checkpoint.models.export import export

    dtype = arguments.dtype and getattr(torch, _DTYPES.get(arguments.dtype, arguments.dtype))
    files = export(
        arguments.checkpoint, arguments.out, dtype, adapter_only=arguments.adapter_only, merge=arguments.merge
    )
    for file in files:
        print(f"wrote {file}")
