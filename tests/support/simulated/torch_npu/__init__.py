"""A simulated Ascend host. With this folder's parent on PYTHONPATH, `import torch` loads it, as it loads the real one.

It has device indices, streams, and for each card a generator, a memory count and a thread for backward. It refuses what
the real one refuses, and patches torch as that does. Its kernels are the CPU's, so it says nothing about rounding or
speed. It cannot be unloaded.

    SIMULATED_NPU_COUNT   cards in the host (8)
    SIMULATED_NPU_MIB     memory of each (16384)
    SIMULATED_NPU_NAME    their chip (Ascend910B3)
    SIMULATED_NPU_BROKEN  the index of a card that fails when it is selected
"""

import os

if not os.environ.get("ASCEND_HOME_PATH"):
    raise ImportError("libhccl.so: cannot open shared object file. Run 'source set_env.sh' in CANN's folder.")

from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import attention, copies, hccl, kernels, npu, operators, patches, threads

__version__ = "2.13.0+simulated"

_setup_privateuseone_for_python_backend("npu", npu)
kernels.install()
copies.install()
hccl.install()
globals().update(operators.install())
npu_fusion_attention = attention.npu_fusion_attention
threads.install()
patches.install()


def _autoload():
    pass
