"""DeepSpeed without our patches, on CPU ranks, for the tests that show that each patch is still needed.

A job that uses this must not be `reusable`: kept ranks carry the patches of the Trainers that they have run.
"""

import inspect
import sys
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

WIDTH = 4


def fixed(patch):
    """The message for a fault that has gone. `patch` is a file's path in zero/patches, without its suffix."""
    return (
        f"DeepSpeed {deepspeed.__version__} does not show this fault. If every case of this test fails, on every "
        f"release that we support, delete fastnlp_ds/zero/patches/{patch}.py and the test."
    )


def assert_unpatched():
    """Fail if this rank has run a job before, or if DeepSpeed's modules or their classes hold a function of ours."""
    assert not dist.is_initialized(), "This rank has run another job, and may carry its patches."
    modules = [module for name, module in sys.modules.items() if name.startswith("deepspeed.") and module]
    values = [value for module in modules for value in vars(module).values()]
    classes = {value for value in values if type(value) is type}
    values += [value for owner in classes for value in vars(owner).values()]
    homes = {value.__globals__.get("__name__", "") for value in values if inspect.isfunction(value)}
    ours = [home for home in homes if home.startswith("fastnlp_ds")]
    assert not ours, f"{ours} patched DeepSpeed before the test began."


def join():
    """Join the ranks, without compiling DeepSpeed's shared-memory operator."""
    assert_unpatched()
    with mock.patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", return_value=None):
        deepspeed.init_distributed("gloo")


def new_engine(model, stage, *, zero=None, config=None, groups=None, args=None):
    """An engine that steps when it is told to, by SGD at a rate of 1. So a step subtracts the gradient."""
    zero = {
        "stage": stage,
        "overlap_comm": False,
        "reduce_bucket_size": 1000,
        "stage3_param_persistence_threshold": 0,
        **(zero or {}),
    }
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
        **(config or {}),
    }
    optimizer = torch.optim.SGD(groups or model.parameters(), lr=1.0)
    return deepspeed.initialize(args=args, model=model, optimizer=optimizer, config=config)[0]


def seeded(build):
    """The model that `build` makes, with the same weights in every process."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return build()


def batch(rank, num_rows=3):
    return torch.randn(num_rows, WIDTH, generator=torch.Generator().manual_seed(rank))


class Layers(nn.Module):
    """Layers of one size, which a rank runs in the order of `paths[rank]`. It returns that rank's loss."""

    def __init__(self, paths=((0, 1), (0, 1))):
        super().__init__()
        self.paths = paths
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(1 + max(map(max, paths))))

    def forward(self, rank):
        x = batch(rank).to(next(self.parameters()).dtype)
        for number in self.paths[rank]:
            x = self.layers[number](x).tanh()
        return x.sum()


def weights_of(model):
    """A copy of the whole weights. Collective at stage 3."""
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: parameter.detach().float().clone() for name, parameter in model.named_parameters()}


def train_step(engine):
    engine.backward(engine(dist.get_rank()))
    engine.step()


def gradients(build, stage, train=train_step, **options):
    """A rank's job: the gradients by which `train` moves a new model's weights."""
    join()
    model = seeded(build)
    before = weights_of(model)
    train(new_engine(model, stage, **options))
    return {name: before[name] - weight for name, weight in weights_of(model).items()}


def plain_gradients(build, ranks):
    """Plain PyTorch's gradients of the mean of these ranks' losses, with zeros for a parameter that gets none."""
    model = seeded(build)
    loss = sum(model(rank) for rank in ranks) / len(ranks)
    loss.backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


def are_close(first, second, tolerance=1e-5):
    """Whether two tensors, or two dicts of tensors, have the same values."""
    if isinstance(first, dict):
        return all(are_close(first[name], second[name], tolerance) for name in first.keys() | second.keys())
    return torch.allclose(first, second, rtol=0, atol=tolerance)


def error_of(function, *args, **kwargs):
    """The type and the text of what a call raises, or an empty text."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""
