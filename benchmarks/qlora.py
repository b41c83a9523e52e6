"""The peak memory of a rank under QLoRA, beside LoRA on the same model in bf16. It times nothing.

python -m benchmarks.qlora [--width 1024] [--layers 16] [--tokens 4] [--stages 2 3]

Each contender has ranks of its own, loads its folder, and takes two steps with rank 16 on all linear layers.
"""

import tempfile

import peft
import torch
import transformers
from fastNLP import Trainer
from torch.utils.data import DataLoader

import fastnlp_ds
from benchmarks.turns import hardware, parser_for
from fastnlp_ds import lm
from fastnlp_ds.devices import accelerator
from tests.support.pool import Pool

VOCABULARY = 8000


def write_models(folder, width, layers):
    """Returns the number of parameters."""
    sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "num_attention_heads": width // 64}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(f"{folder}/LoRA")
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    type(model).from_pretrained(f"{folder}/LoRA", quantization_config=nf4).save_pretrained(f"{folder}/QLoRA")
    return model.num_parameters()


def peak_of(folder, strategy, args):
    with fastnlp_ds.sharded_init(deepspeed_kwargs={"strategy": strategy, "precision": "bf16"}):
        before = accelerator.detect().peak_bytes()
        network = transformers.AutoModelForCausalLM.from_pretrained(folder)
        network = peft.get_peft_model(network, peft.LoraConfig(r=16, target_modules="all-linear"))
    ids = torch.randint(VOCABULARY, (2 * args.ranks, args.tokens), generator=torch.Generator().manual_seed(0))
    loader = DataLoader([{"input_ids": row, "labels": row} for row in ids], collate_fn=lm.pack)
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad])
    Trainer(lm.CausalLM(network), loader, optimizer, "torch", n_epochs=1, progress_bar=None, deepspeed_kwargs={}).run()
    return accelerator.detect().peak_bytes() - before


def main():
    parser = parser_for(__doc__)
    for name, default in ("width", 1024), ("layers", 16), ("tokens", 4):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3])
    args = parser.parse_args()
    pool = Pool()
    with tempfile.TemporaryDirectory() as folder:
        (numel,) = pool.run(1, write_models, folder, args.width, args.layers, timeout=3600)
        print(f"{hardware(args.ranks)}, {numel:,} parameters\n\n| Strategy | LoRA, MiB | QLoRA, MiB | Ratio |")
        print("| --- " * 4 + "|")
        for strategy in (f"deepspeed_stage_{stage}" for stage in args.stages):
            lora, qlora = (
                max(pool.run(args.ranks, peak_of, f"{folder}/{name}", strategy, args, timeout=3600)) / 2**20
                for name in ("LoRA", "QLoRA")
            )
            print(f"| {strategy} | {lora:.0f} | {qlora:.0f} | {qlora / lora:.2f} |", flush=True)


if __name__ == "__main__":
    from benchmarks.qlora import main as importable_main  # the ranks import their functions by name

    importable_main()
