"""The optimizer step under offload: DeepSpeed's CPU Adam, which it compiles, against torch's AdamW, taking turns.

python -m benchmarks.cpu_adam [--millions 50] [--threads 1]
"""

import argparse
import statistics
import time
from functools import partial

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

CONTENDERS = {
    "torch, fused": partial(torch.optim.AdamW, fused=True),
    "torch, default": torch.optim.AdamW,
    "DeepSpeed CPU Adam": DeepSpeedCPUAdam,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=50)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    optimizers, seconds = {}, {name: [] for name in CONTENDERS}
    for name, build in CONTENDERS.items():
        parameter = torch.nn.Parameter(torch.randn(args.millions * 10**6))
        parameter.grad = torch.randn_like(parameter)
        optimizers[name] = build([parameter], weight_decay=0.01)
    for _ in range(22):
        for name, optimizer in optimizers.items():
            start = time.perf_counter()
            optimizer.step()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times[2:]) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median * 1000:.1f} ms, {median / medians['torch, fused']:.2f} of fused")


if __name__ == "__main__":
    main()
