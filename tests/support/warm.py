"""What the pool's parent process does once, so that the ranks forked from it start in milliseconds."""

import gc
import importlib

for name in (
    "fastnlp_ds.cli",
    "fastnlp_ds.driver",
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
    "tests.support.toy",
    "torch.utils.cpp_extension",
    "torchmetrics",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
):
    importlib.import_module(name)

importlib.import_module("deepspeed.ops.op_builder.builder")._cpu_info()  # it takes a second, and is then cached
gc.freeze()  # DeepSpeed collects garbage as it starts, which would copy this whole heap into each rank
