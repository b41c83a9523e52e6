"""Reading the files of `torch.save` without running their code.

A pickle can call whatever it can name. So a name gives the real thing only if that is harmless with any arguments, or
if the user has allowed it. In a model's file the other names of the live model and of its libraries give a `_StandIn`,
which does nothing, and the weights are taken out of those. torch's own `weights_only` reader would call the
constructor of each class that it allows, and cannot fill a defaultdict such as fastNLP's Vocabulary holds.
"""

import _compat_pickle
import contextlib
import enum
import functools
import gc
import io
import os
import pickle
import pkgutil
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, ClassVar

import numpy as np
import torch
import wrapt
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.checkpoint.errors import CheckpointError

Source = str | os.PathLike[str] | IO[bytes]

_HARMLESS = {
    "builtins": "bool bytes dict float frozenset int list range slice str tuple",
    "argparse": "Namespace",
    "array": "array _array_reconstructor",
    "collections": "defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "Path PosixPath PurePosixPath",
    "pathlib._local": "Path PosixPath PurePosixPath",
    "random": "Random",
    "types": "SimpleNamespace",
    "numpy": "dtype",
    "numpy.core.multiarray": "scalar",
    "numpy._core.multiarray": "scalar",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64 PCG64DXSM",
    "numpy.random._philox": "Philox",
    "numpy.random._sfc64": "SFC64",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "torch._C": "Generator",
    "fastNLP.core.controllers.utils.state": "State",
    "deepspeed.runtime.zero.config": "ZeroStageEnum",
}
_LIBRARIES = ("torch", "fastNLP", "fastnlp_ds", "deepspeed", "transformers", "tokenizers", "peft", "numpy")
_WRAPPERS = (  # how pickle writes partial functions, patterns, loggers and the like
    *("builtins.object", "builtins.type", "copyreg._reconstructor", "copyreg.__newobj_ex__"),
    *("functools.partial", "re._compile", "logging.getLogger"),
)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType)
_INSTRUCTIONS: dict[int, Any] = pickle._Unpickler.dispatch


class WouldRunCodeError(CheckpointError, pickle.UnpicklingError):
    """A file holds an object that only its own code can rebuild."""


def load_values(source: Source, **options: Any) -> Any:
    """`torch.load` for tensors and plain values, such as the state of samplers, optimizers and callbacks."""
    return _load(source, _Names(source, None), options)


def load_weights(source: Source, model: nn.Module, **options: Any) -> Any:
    """`torch.load` for a state dict, or a whole pickled model. The latter comes back with a `state_dict` alone."""
    names = _Names(source, model)
    loaded = _load(source, names, options)
    if not _is_module(loaded):
        names.check_real(loaded)
        return loaded
    state = _rebuilt(loaded, model, names).state_dict()
    names.check_real(state)
    return _WholeModel(state)


def state_dict_in(source: Source, model: nn.Module) -> dict[str, Any]:
    """The state dict in a file of either kind, mapped from the disk where that is possible."""
    loaded = load_weights(source, model, map_location="cpu", mmap=True)
    state = loaded.state_dict() if isinstance(loaded, _WholeModel) else loaded
    if not isinstance(state, dict):
        raise TypeError(f"it holds a {type(state).__name__}")
    return state


def load_with_stand_ins(source: Source, model: nn.Module, **options: Any) -> Any:
    """`torch.load` for a file of which only tensors and plain values will be used, such as DeepSpeed's."""
    return _load(source, _Names(source, model), options)


def check_real(value: Any, source: Source) -> None:
    """Raise if a part of what `load_with_stand_ins` gave, which is to be used, holds a stand-in."""
    _Names(source, None).check_real(value)


def as_torch_load_of(module: types.ModuleType, load: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Within the block, `load` is what the code of one Python module calls as `torch.load`."""
    proxy = type("Torch", (wrapt.ObjectProxy,), {"load": staticmethod(load)})
    return overrides.attribute(module, "torch", proxy(torch))


class _WholeModel:
    """What is kept of a pickled model."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        return self._state


class _StandIn:
    """Takes the place of a class, a function or an object. It keeps the state that it is given, and runs nothing."""

    name: ClassVar[str]
    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_StandIn":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("entries", {})[key] = value

    def extend(self, items: Any) -> None:
        pass

    append = extend


class _Names:
    """What each name in one file stands for. Without a model there are no stand-ins."""

    def __init__(self, source: Source, model: nn.Module | None) -> None:
        self.origin = os.fspath(source) if isinstance(source, str | os.PathLike) else "The buffer"
        self._model = model
        allowed = torch.serialization.get_safe_globals()
        self._real: dict[str, Any] = {
            **torch._weights_only_unpickler._get_allowed_globals(),
            "torch._tensor._rebuild_from_type_v2": _tensor_of_type,
            "numpy.ndarray": _stand_in("numpy.ndarray"),  # its constructor takes any bytes for addresses of objects
            "numpy.core.multiarray._reconstruct": _empty_array,
            "numpy._core.multiarray._reconstruct": _empty_array,
            **dict(each[::-1] if isinstance(each, tuple) else (_name(each), each) for each in allowed),
        }

    def find(self, module: str, name: str) -> Any:
        """The thing itself, or a stand-in for it. Raises for a name that has neither."""
        full_name = f"{module}.{name}"
        if full_name in self._real:
            return self._real[full_name]
        if name in _HARMLESS.get(module, "").split():
            module = module.replace("numpy.core.", "numpy._core.") if hasattr(np, "_core") else module
            return pkgutil.resolve_name(f"{module.removesuffix('._local')}:{name}")
        if self._model is not None and full_name == "builtins.getattr":
            return _member
        if self._model is not None and (
            module.partition(".")[0] in _LIBRARIES or full_name in _WRAPPERS or full_name in self._live_names
        ):
            return _stand_in(full_name)
        raise self.refusal(full_name)

    def refusal(self, name: str) -> WouldRunCodeError:
        """The error for a name that the file may not use."""
        return WouldRunCodeError(
            f"{self.origin} holds a {name}, so loading it would run its code. If you trust the file, call "
            f"torch.serialization.add_safe_globals([{name.rpartition('.')[2]}]) before loading it."
        )

    def check_real(self, value: Any) -> None:
        """Raise if there is a stand-in within the value."""
        for each in _within([value]):
            if isinstance(each, _StandIn) or _is_stand_in_class(each):
                raise self.refusal(each.name)

    @functools.cached_property
    def _live_names(self) -> set[str]:
        """The live model's classes and functions, and those beside a `__reduce__` of its, which that may name."""
        held = list(_within([self._model]))
        classes = {cls for kind in set(map(type, held)) for cls in kind.__mro__}
        names = {_name(each) for each in (*classes, *held) if issubclass(type(each), _CODE)}
        for cls in classes:
            for reducer in (vars(cls).get("__reduce__"), vars(cls).get("__reduce_ex__")):
                if isinstance(reducer, types.FunctionType):
                    names.update(f"{reducer.__module__}.{name}" for name in reducer.__globals__)
        return names

    @functools.cached_property
    def module_classes(self) -> dict[str, type[nn.Module]]:
        """The classes of the live model's modules."""
        classes = {cls for module in self._modules() for cls in type(module).__mro__}
        return {_name(cls): cls for cls in classes if issubclass(cls, nn.Module)}

    @functools.cached_property
    def record_classes(self) -> dict[str, type]:
        """The classes in the live model's extra state that only hold attributes, so that making one runs nothing."""
        owners = [each for each in self._modules() if type(each).get_extra_state is not nn.Module.get_extra_state]
        classes = {type(each) for each in _within([owner.get_extra_state() for owner in owners])}
        active = {"__new__", "__del__", "__call__", "__setstate__", "__setitem__", "__slots__", "append", "extend"}
        return {_name(cls): cls for cls in classes if all(active.isdisjoint(vars(each)) for each in cls.__mro__[:-1])}

    def _modules(self) -> Iterable[nn.Module]:
        return [] if self._model is None else self._model.modules()


class _Unpickler(pickle._Unpickler):
    """Python's own reader, which gets its names from `names` and changes nothing but the objects that it has made."""

    names: ClassVar[_Names]
    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = dict(_INSTRUCTIONS)

    def find_class(self, module: str, name: str) -> Any:
        renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name  # torch writes the names of Python 2
        return self.names.find(*_compat_pickle.NAME_MAPPING.get((module, name), renamed))

    def _new_object(self) -> None:
        cls = self.stack[-2]
        if _is_stand_in_class(cls) and cls.name in self.names.record_classes:
            self.stack[-2:] = [object.__new__(self.names.record_classes[cls.name])]
        else:
            _INSTRUCTIONS[pickle.NEWOBJ[0]](self)

    def _set_state(self) -> None:
        if isinstance(target := self.stack[-2], _CODE):
            raise WouldRunCodeError(f"{self.names.origin} would change {_name(target)}, which no saved object does.")
        _INSTRUCTIONS[pickle.BUILD[0]](self)

    dispatch[pickle.NEWOBJ[0]] = _new_object
    dispatch[pickle.BUILD[0]] = _set_state


def _load(source: Source, names: _Names, options: dict[str, Any]) -> Any:
    unpickler = type("Unpickler", (_Unpickler,), {"names": names})
    reader = types.ModuleType(__name__)
    vars(reader).update(Unpickler=unpickler, load=lambda file, **given: unpickler(file, **given).load())
    readable: str | IO[bytes] = os.fspath(source) if isinstance(source, str | os.PathLike) else source
    with open(readable, "rb") if isinstance(readable, str) else contextlib.nullcontext(readable) as file:
        start = file.tell()
        if not torch.serialization._is_zipfile(file):
            readable = io.BytesIO(file.read())  # torch would first try to unpack a real file as a tar archive
        elif torch.serialization._is_torchscript_zip(torch._C.PyTorchFileReader(file)):
            raise WouldRunCodeError(
                f"{names.origin} is TorchScript, so loading it would run its code. If you trust the file, open it "
                f"with torch.jit.load and save its state_dict()."
            )
        file.seek(start)
    mmap = bool(options.get("mmap")) and isinstance(readable, str)  # torch_npu 2.9.0 maps no Path
    with overrides.variable("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "0"):  # or torch would take no reader but its own
        return torch.load(readable, options.get("map_location"), reader, weights_only=False, mmap=mmap)


def _name(item: Any) -> str:
    return f"{item.__module__}.{item.__qualname__}"


def _stand_in(name: str) -> type[_StandIn]:
    return type("StandIn", (_StandIn,), {"name": name})


def _is_stand_in_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, _StandIn)


def _member(owner: Any, name: str) -> Any:
    """In place of `getattr`, by which pickle writes methods, and in some Pythons the members of an enum."""
    return owner[name] if isinstance(owner, enum.EnumMeta) else _stand_in("builtins.getattr")()


def _empty_array(*_: Any) -> Any:
    return np.empty(0)


def _tensor_of_type(make: Any, cls: type, arguments: Any, state: Any) -> Any:
    return torch._tensor._rebuild_from_type_v2(make, torch.Tensor if _is_stand_in_class(cls) else cls, arguments, state)


def _within(values: list[Any]) -> Iterator[Any]:
    """The values and all that they hold, without looking into tensors or code."""
    closed = *_CODE, torch.Tensor, types.ModuleType, types.FrameType
    seen: dict[int, Any] = {}
    while values:
        value = values.pop()
        if type(value) in (str, int, float) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if type(value) is np.ndarray and value.dtype == object:
            values.extend(value.flat)
        elif not issubclass(type(value), closed):
            values.extend(gc.get_referents(value))


def _attributes(saved: Any) -> Any:
    return saved.state if isinstance(saved, _StandIn) else vars(saved)


def _entries(saved: Any) -> Mapping[str, Any]:
    return dict(vars(saved).get("entries", {}) if isinstance(saved, _StandIn) else saved)


def _is_module(saved: Any) -> bool:
    is_stand_in = isinstance(saved, _StandIn) and isinstance(saved.state, dict) and "_modules" in saved.state
    return is_stand_in or isinstance(saved, nn.Module)


def _rebuilt(saved: Any, live: nn.Module | None, names: _Names) -> nn.Module:
    """A module that can give the saved one's state dict. Its values are the file's, and its code is the live one's."""
    if not _is_module(saved):
        raise names.refusal(saved.name if isinstance(saved, _StandIn) else _name(type(saved)))
    cls = names.module_classes.get(saved.name, nn.Module) if isinstance(saved, _StandIn) else type(saved)
    module = object.__new__(cls)
    attributes = _attributes(saved)
    nn.Module.__init__(module)
    taken = {*vars(module), *dir(cls)}
    vars(module).update({name: value for name, value in attributes.items() if name not in taken})
    module._parameters.update(_entries(attributes["_parameters"]))
    module._buffers.update(_entries(attributes["_buffers"]))
    module._non_persistent_buffers_set.update(attributes.get("_non_persistent_buffers_set", ()))
    for name, child in _entries(attributes["_modules"]).items():
        if child is not None:
            module._modules[name] = _rebuilt(child, None if live is None else live._modules.get(name), names)
    if isinstance(live, cls) and cls is not nn.Module:
        for hooks in ("_state_dict_pre_hooks", "_state_dict_hooks"):
            for key, hook in getattr(live, hooks).items():
                is_method = isinstance(hook, types.MethodType) and hook.__self__ is live
                getattr(module, hooks)[key] = types.MethodType(hook.__func__, module) if is_method else hook
    return module
