"""The host's work in a step, beside that of Transformers' Trainer. A card cannot end a step before it is issued.

python -m benchmarks.host [--cases ...] [--rows 32] [--ranks 2] [--strategy deepspeed_stage_2] [--precision fp32]

The models are so narrow that their arithmetic is nothing, and the ranks are on the CPU. Time is the CPU time of the
thread that runs the script, which leaves out its waits for other ranks. Operators are those that reach a kernel and are
no views, counted in two later steps. Both contenders have the fused AdamW and clip at 1.
"""

import random
import statistics
import time
from dataclasses import dataclass

import fastnlp_ds  # noqa: F401  isort: skip
import fastNLP
import peft
import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks import encoders, finetuners
from benchmarks.encoder_tasks import padded
from benchmarks.turns import Result, hardware, parser_for, race
from fastnlp_ds import lm
from fastnlp_ds.training.padding.prices import Prices
from tests.support.operators import Operators
from tests.support.pool import Pool

NARROW = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
STEPS_PER_TURN = 4
WARM_STEPS = 36  # our trials are at steps 1, 2, 4 and so on
COUNTED_STEPS = 2


@dataclass(frozen=True)
class Case:
    title: str
    is_llama: bool
    has_lora: bool = False
    is_unpadded: bool = False  # as a wide model's batch would be. So narrow a one is not worth it

    def model(self):
        torch.manual_seed(0)
        if not self.is_llama:
            return transformers.BertForSequenceClassification(transformers.BertConfig(**NARROW, num_hidden_layers=12))
        config = transformers.LlamaConfig(**NARROW, num_hidden_layers=28, num_key_value_heads=1, use_cache=False)
        model = transformers.LlamaForCausalLM(config)
        adapter = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, adapter) if self.has_lora else model

    def rows(self, count):
        """Short texts of random tokens. A chat has its loss on its second half."""
        chance, rows = random.Random(0), []
        for _ in range(count):
            ids = chance.choices(range(1, NARROW["vocab_size"]), k=chance.randint(4, 16))
            half = len(ids) // 2
            rows.append({"input_ids": ids, "labels": [-100] * half + ids[half:] if self.is_llama else ids[0] % 2})
        return rows


CASES = {
    "llama": Case("A Llama of 28 layers", is_llama=True),
    "lora": Case("The same with LoRA", is_llama=True, has_lora=True),
    "bert": Case("A BERT of 12 layers, padded", is_llama=False),
    "unpadded": Case("The same, unpadded", is_llama=False, is_unpadded=True),
}


class Meter:
    """Times a contender's steps, and then counts the operators of a few more. `tick` ends each step."""

    def __init__(self, turn, rounds):
        self._turn, self._steps, self._timed = turn, 0, WARM_STEPS + rounds * STEPS_PER_TURN
        self._seconds, self._operators = [], Operators()
        turn.tick()
        self._began = time.thread_time()

    def tick(self):
        self._steps += 1
        if self._steps <= self._timed:
            self._seconds.append(time.thread_time() - self._began)
        if self._steps == self._timed:
            self._operators.__enter__()
        if self._steps == self._timed + COUNTED_STEPS:
            self._operators.__exit__(None, None, None)
            starts = range(WARM_STEPS, self._timed, STEPS_PER_TURN)
            turns = [statistics.median(self._seconds[start : start + STEPS_PER_TURN]) for start in starts]
            self._turn.value = turns, self._operators.counts
        self._turn.tick()
        self._began = time.thread_time()


def ours(turn, case, rows, args):
    class Tick(fastNLP.Callback):
        def on_train_begin(self, trainer):
            self.meter = Meter(turn, args.rounds)

        def on_train_batch_end(self, trainer):
            self.meter.tick()

    if not case.is_llama:
        Prices._pays = lambda *_: case.is_unpadded
    model = lm.CausalLM(case.model()) if case.is_llama else encoders.Model(case.model())
    fastNLP.Trainer(
        model,
        DataLoader(rows, args.rows, shuffle=True, collate_fn=lm.pack if case.is_llama else padded),
        finetuners.adamw(model),
        driver="torch",
        deepspeed_kwargs={"strategy": args.strategy, "precision": args.precision, "accelerator": "cpu"},
        callbacks=[Tick(), fastNLP.TorchGradClipCallback(1.0)],
        progress_bar=None,
    ).run()


def transformers_trainer(turn, case, rows, args):
    class Tick(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.meter = Meter(turn, args.rounds)

        def on_step_end(self, *_, **__):
            self.meter.tick()

    settings = {"per_device_train_batch_size": args.rows, "bf16": args.precision != "fp32"}
    settings["logging_nan_inf_filter"] = False  # which would wait for a card
    given = {"train_dataset": rows, "data_collator": padded, "callbacks": [Tick()]}
    model = case.model().to(torch.bfloat16 if args.precision == "bf16" else torch.float32)
    finetuners.train(turn, transformers.Trainer, transformers.TrainingArguments, model, given, **settings)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", type=int, default=32, help="a rank")
    parser.add_argument("--strategy", default="deepspeed_stage_2", help="ours")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16", "bf16-mixed"])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--by-operator", action="store_true", help="also list those whose counts differ")
    args = parser.parse_args()
    pool = Pool()
    print(f"{hardware(args.ranks)}; {args.strategy}, {args.precision}, {args.rows} rows a rank\n")
    print("| | The Trainer, ms | Ours | Ratio | Its operators | Ours | Ratio |\n" + "| --- " * 7 + "|")
    rounds = WARM_STEPS // STEPS_PER_TURN + args.rounds + 1
    for case in map(CASES.get, args.cases):
        rows = case.rows((rounds * STEPS_PER_TURN + 1) * args.rows * args.ranks)
        both = {run.__name__: (run, case, rows, args) for run in (transformers_trainer, ours)}
        results = race(pool, both, ranks=args.ranks, rounds=rounds, steps_per_turn=STEPS_PER_TURN, warm_rounds=0)
        theirs, own = (Result(each.value[0], 0, 0, each.value[1]) for each in results.values())
        counts = [each.value.total() // COUNTED_STEPS for each in (theirs, own)]
        times = f"{theirs.median * 1000:.1f}", f"{own.median * 1000:.1f}", own.versus(theirs)
        print(f"| {' | '.join([case.title, *times, *map(str, counts), f'{counts[1] / counts[0]:.2f}'])} |", flush=True)
        if args.by_operator:
            own.value.subtract(theirs.value)
            print({name: count // COUNTED_STEPS for name, count in own.value.most_common() if count})


if __name__ == "__main__":
    from benchmarks.host import main as importable_main  # the ranks import their functions by name

    importable_main()
