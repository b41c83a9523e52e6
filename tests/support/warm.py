"""What the pool's parent process does once, so that the ranks forked from it start in milliseconds."""

import functools
import gc
import importlib
import inspect
import types
import weakref

for name in (
    "fastnlp_ds.commands.cli",
    "fastnlp_ds.integration.driver",
    "fastnlp_ds.integration.evaluator",
    "fastnlp_ds.integration.trainer",
    "fastnlp_ds.checkpoint.discovery",
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.determinism",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "hypothesis.strategies",
    "peft",
    "pytest",
    "tests.support.spread",
    "tests.support.splits",
    "torch.utils.cpp_extension",
    "torchmetrics",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)

importlib.import_module("deepspeed.ops.op_builder.builder")._cpu_info()  # it takes a second, and is then cached

# Each Trainer tokenizes the source of every method of its callbacks, which is a fifth of a small job.
source_of = functools.cache(inspect.getsource)
importlib.import_module("fastNLP.core.callbacks.callback_manager").inspect = types.SimpleNamespace(
    **vars(inspect) | {"getsource": lambda function: source_of(getattr(function, "__func__", function))}
)
for _, method in inspect.getmembers(importlib.import_module("fastNLP").Callback, inspect.isfunction):
    source_of(method)
for finalizer in weakref.finalize._registry:  # or each rank would take torch's operators apart as it exits
    finalizer.atexit = False
gc.freeze()  # DeepSpeed collects garbage as it starts, which would copy this whole heap into each rank
