"""`torch.npu`: the cards, and for each its generator and its memory count."""

import contextlib
import os
import types
from collections import Counter

import torch

from .streams import Event, Stream, current_stream, default_stream, stream, synchronize  # noqa: F401

_current = 0
_generators = {}
_seed = 0
_compile_mode = {"jit": False}
_allocated, _peak = Counter(), Counter()


def physical_cards():
    present = range(int(os.environ.get("SIMULATED_NPU_COUNT", 8)))
    listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if listed is None:
        return list(present)
    cards = [int(word) if word.isdigit() else -1 for word in listed.split(",")]
    return cards if cards == sorted(set(cards)) and set(cards) <= set(present) else []


def device_count():
    return len(physical_cards())


def is_available():
    return device_count() > 0


def index_of(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    index = _current if index is None else index
    if not 0 <= index < device_count():
        raise RuntimeError(f"Invalid device ID {index}: the error code is 107001.")
    return index


def set_device(device):
    global _current
    if str(physical_cards()[index_of(device)]) == os.environ.get("SIMULATED_NPU_BROKEN"):
        raise RuntimeError("NPU function error: SetDevice, error code is 507033")
    _current = index_of(device)


def current_device():
    return _current


def generator(device=None):
    index = index_of(device)
    if index not in _generators:  # another sequence than the host's, as on the real one
        _generators[index] = torch.Generator().manual_seed((_seed + 12345) % 2**63)
    return _generators[index]


def manual_seed_all(seed):
    global _seed
    _seed = seed
    _generators.clear()


manual_seed = manual_seed_all


def get_rng_state(device=None):
    return generator(device).get_state()


def set_rng_state(state, device=None):
    generator(device).set_state(state)


def count_bytes(index, change):
    if change > 0 and change > mem_get_info(index)[0]:
        raise torch.OutOfMemoryError(f"NPU out of memory. Tried to allocate {change / 2**20:.2f} MiB (NPU {index})")
    _allocated[index] += change
    _peak[index] = max(_peak[index], _allocated[index])


def get_device_properties(device=None):
    name = os.environ.get("SIMULATED_NPU_NAME", "Ascend910B3")
    return types.SimpleNamespace(name=name, total_memory=int(os.environ.get("SIMULATED_NPU_MIB", 2**14)) << 20)


def set_compile_mode(jit_compile=False):
    _compile_mode["jit"] = jit_compile


def is_jit_compile_false():
    return not _compile_mode["jit"]


def get_device_name(device=None):
    return get_device_properties(device).name


def mem_get_info(device=None):
    total = get_device_properties(device).total_memory
    return total - memory_allocated(device), total


def memory_allocated(device=None):
    return _allocated[index_of(device)]


def max_memory_allocated(device=None):
    return _peak[index_of(device)]


def reset_peak_memory_stats(device=None):
    _peak[index_of(device)] = memory_allocated(device)


def memory_stats(device=None):
    return {}


memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated


def is_bf16_supported():
    return not os.environ.get("SIMULATED_NPU_NO_BF16")


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_initialized():
    return True


def _nothing(*args, **kwargs):
    pass


empty_cache = _is_in_bad_fork = is_current_stream_capturing = _nothing


def device(chosen):
    return contextlib.nullcontext()


def _constructor(dtype):
    return lambda values: torch.tensor(values, dtype=dtype).to("npu")


FloatTensor, ByteTensor, IntTensor, LongTensor = map(_constructor, (torch.float, torch.uint8, torch.int, torch.long))
