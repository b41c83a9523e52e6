"""Has autograd run each card's backward pass on a thread of its own, as it does for a real card.

Autograd starts a thread for each card that the backend's device guard reports. The guard of a Python backend always
reports one, and Python cannot override that, so the guard is given a new table of virtual methods.
"""

import ctypes
import re
from pathlib import Path

import torch

_MOST_CARDS = 16
_PRIVATE_USE_1 = 20  # in c10::DeviceType
_TORCH = Path(torch.__file__).parent
_WORD = ctypes.sizeof(ctypes.c_void_p)
_BEFORE, _AFTER = 2, 2  # the table's entries around its methods: for the class, and for the destructors


def install():
    header = (_TORCH / "include/c10/core/impl/DeviceGuardImplInterface.h").read_text()
    methods = re.findall(r"^  virtual \S+ (\w+)\(", header, re.MULTILINE)
    places = {name: _BEFORE + number for number, name in enumerate(methods)}
    library = ctypes.CDLL(_TORCH / "lib/libc10.so")
    guards = (ctypes.c_void_p * (_PRIVATE_USE_1 + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    pointer = ctypes.c_void_p.from_address(guards[_PRIVATE_USE_1])
    table_type = ctypes.c_void_p * (_BEFORE + len(methods) + _AFTER)
    table = table_type.from_buffer_copy(table_type.from_address(pointer.value - _BEFORE * _WORD))
    count = ctypes.CFUNCTYPE(ctypes.c_int8)(lambda: _MOST_CARDS)
    table[places["deviceCount"]] = ctypes.cast(count, ctypes.c_void_p)
    # It calls Python, which aborts the process while an error leaves backward. The other method does nothing.
    table[places["exchangeStream"]] = table[places["uncheckedSetDevice"]]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((table, count)))  # the guard is used until the process has ended
    pointer.value = ctypes.addressof(table) + _BEFORE * _WORD
