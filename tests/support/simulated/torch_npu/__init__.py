"""A simulated Ascend host. With this folder's parent on PYTHONPATH, `import torch` loads it, as it loads the real one.

It has device indices, streams, a generator and a memory count for each card, and refuses what the real one refuses.
Its kernels are the CPU's, so it says nothing about rounding or speed. It cannot be unloaded.

    SIMULATED_NPU_COUNT   cards in the host (8)
    SIMULATED_NPU_MIB     memory of each (16384)
    SIMULATED_NPU_NAME    their chip (Ascend910B3)
    SIMULATED_NPU_BROKEN  the index of a card that fails when it is selected
"""

import os

if not os.environ.get("ASCEND_HOME_PATH"):
    raise ImportError("libhccl.so: cannot open shared object file. Run 'source set_env.sh' in CANN's folder.")

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import copies, hccl, kernels, npu, operators

__version__ = "2.13.0+simulated"

_setup_privateuseone_for_python_backend("npu", npu)
kernels.install()
copies.install()
hccl.install()
globals().update(operators.install())
# A Python backend reports one device to autograd, which would look for the other devices' threads.
_on_this_thread = torch.autograd.set_multithreading_enabled(False)  # for each call, as inference_mode(False) undoes it
torch.autograd._engine_run_backward = _on_this_thread(torch.autograd._engine_run_backward)


def npu_fusion_attention(*args, **kwargs):
    raise NotImplementedError("Transformers imports this, and calls it only for flash attention.")


def _autoload():
    pass
