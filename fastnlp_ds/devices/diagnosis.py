"""Why a host's cards cannot be used, and the fix. It can be imported where torch cannot."""

import glob
import importlib.util
import os
from typing import TYPE_CHECKING

import wrapt

if TYPE_CHECKING:
    import torch
else:
    torch = wrapt.lazy_import("torch")

_VISIBLE = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}
_DEVICE_FILES = {"npu": "/dev/davinci[0-9]*", "cuda": "/dev/nvidia[0-9]*"}
_NO_CANN = (
    "torch_npu is installed, but cannot load Ascend's CANN libraries. Install CANN and run "
    "`source /usr/local/Ascend/ascend-toolkit/set_env.sh`. To work without NPUs, run `pip uninstall torch-npu` or "
    "`export TORCH_DEVICE_BACKEND_AUTOLOAD=0`."
)


def import_problem(kind: str) -> str | None:
    """Import the package that adds this kind to torch, if there is one, and say why if that fails."""
    if kind == "npu" and not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:
            return explain_import_error(error)
    return None


def is_present(kind: str) -> bool:
    """Whether this host has such cards, and they were not hidden on purpose. torch may still fail to use them."""
    listed = os.environ.get(_VISIBLE.get(kind, ""))
    if kind not in _VISIBLE or (listed is not None and listed.strip() in ("", "-1", "NoDevFiles")):
        return False
    return bool(glob.glob(_DEVICE_FILES[kind])) or _is_listed_wrongly(kind)


def _is_listed_wrongly(kind: str) -> bool:
    """CANN reads any other order as no device at all."""
    words = os.environ.get(_VISIBLE["npu"], "0").split(",")
    cards = [int(word) for word in words if word.isdigit()]
    ascending = len(cards) == len(words) and cards == sorted(set(cards))
    return kind == "npu" and hasattr(torch, "npu") and not ascending


def why_no_cards(kind: str) -> str:
    """The likely cause of there being none, and its fix."""
    variable = _VISIBLE[kind]
    if problem := import_problem(kind):
        return problem
    if kind == "npu" and not hasattr(torch, "npu"):
        own = torch.__version__.partition("+")[0]  # or pip would replace torch to suit the newest torch_npu
        return (
            f"torch_npu is not installed. Install it with the CPU build of this torch: `pip install torch-npu "
            f"torch=={own}+cpu --extra-index-url https://download.pytorch.org/whl/cpu`."
        )
    if kind == "cuda" and torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    if _is_listed_wrongly(kind):
        return (
            f"{variable}={os.environ[variable]!r} hides every card: it must be indices in ascending order, such "
            f"as 0,1. Give another order through `device`."
        )
    if variable in os.environ:
        return f"{variable}={os.environ[variable]!r} may name a card that is not there. Correct or unset it."
    tool = "npu-smi info" if kind == "npu" else "nvidia-smi"
    return f"torch sees no card. Check with `{tool}` that the driver works and suits this torch."


def explain_import_error(error: BaseException) -> str:
    """The cause and the fix, for an error out of `import torch` or `import torch_npu`."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = first_line_of(error)
    if importlib.util.find_spec("torch_npu") is None:
        return f"{type(error).__name__}: {first_line}. Reinstall torch: `pip install --force-reinstall torch`."
    if any(word in str(error) for word in ("libhccl", "libascend", "libacl", "CANN", "ASCEND")):
        return f"{_NO_CANN} ({first_line})"
    return f"torch_npu fails to load ({first_line}). It needs the CPU build of the torch release of its own number."


def first_line_of(error: BaseException) -> str:
    """An error's first line, to be quoted within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")
