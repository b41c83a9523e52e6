"""Changing how another library's object behaves: for the length of a block, or for as long as it is in an engine."""

import functools
import os
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


@contextmanager
def attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute that `owner` itself holds."""
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def own_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an instance an attribute, such as a method in place of its class's."""
    before = {key: old for key, old in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)  # Transformers resets some forwards as it picks their kernels
        vars(owner).update(before)


@contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """Set one environment variable. Others that are set in the block outlast it."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


class Forward:
    """Takes the place of a module's forward as it is made. It is no closure, so that copies can leave it out."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.__wrapped__ = module.forward
        vars(module)["forward"] = self


def beneath_ours(forward: Any) -> Any:
    """A module's forward, without each `Forward` that has taken its place."""
    while isinstance(forward, Forward):
        forward = forward.__wrapped__
    return forward


class _Around(Forward):
    def __init__(self, module: Any, function: Callable[..., Any]) -> None:
        super().__init__(module)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.__wrapped__, *args, **kwargs)


@contextmanager
def around_forward(module: Any, function: Callable[..., Any], *given: Any) -> Iterator[None]:
    """In a block, have a module call `function(*given, forward, *args, **kwargs)` in place of its forward."""
    attributes = vars(module)
    had_own = "forward" in attributes
    wrapper = _Around(module, functools.partial(function, *given))
    try:
        yield
    finally:
        attributes.pop("forward", None)
        if had_own or isinstance(wrapper.__wrapped__, Forward):  # one from `put_innermost` outlasts the block
            attributes["forward"] = wrapper.__wrapped__


def put_innermost(module: Any, kind: type[Forward]) -> None:
    """Give a module this kind of forward, within any others of ours. One that the user has given it stays as it is."""
    outer = None
    forward = module.forward
    while isinstance(forward, Forward) and not isinstance(forward, kind):
        outer = forward
        forward = forward.__wrapped__
    if forward != types.MethodType(type(module).forward, module):
        return
    if outer is None:
        kind(module)
        return
    with own_attribute(module, "forward", forward):
        outer.__wrapped__ = kind(module)


def remove_forwards(attributes: dict[str, Any]) -> None:
    """Take each `Forward` out of a module's attributes, or out of a copy of them."""
    while isinstance(wrapper := attributes.get("forward"), Forward):
        attributes["forward"] = own = wrapper.__wrapped__
        if getattr(own, "__func__", None) is type(wrapper.module).forward:
            del attributes["forward"]


def replace_hook(trainer: Any, callback: Any, event: str, function: Callable[..., None]) -> None:
    """Have one Trainer call `function` in place of a callback's method for an event."""
    functions = trainer.callback_manager.callback_fns[event]
    function = functools.wraps(getattr(callback, event))(functools.partial(function))
    function.__self__ = callback  # type: ignore[attr-defined]
    functions[:] = [function if getattr(old, "__self__", None) is callback else old for old in functions]


@contextmanager
def evaluation_mode(model: Any) -> Iterator[None]:
    """Put a model in evaluation mode for a block. Afterwards each module has the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def call_before(owner: Any, name: str, hook: Callable[..., object]) -> None:
    """From now on, call `hook` before each call of an object's method, with the same arguments."""
    original = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, method)


def add_mixin(instance: Any, mixin: type, *, in_front: bool) -> None:
    """Give one object a class that has a mixin, and the name of its own class.

    :param in_front: whether the mixin's methods come before those of the object and its class. Otherwise they come
        after those of a subclass, and before those of the class that the mixin derives from.
    """
    own_class = type(instance)
    bases: tuple[type, ...]
    if in_front:
        replaced = [name for name, value in vars(instance).items() if callable(value) and hasattr(mixin, name)]
        methods = {name: staticmethod(vars(instance).pop(name)) for name in replaced}
        bases = mixin, type(own_class.__name__, (_Mixed, own_class), methods)
    elif issubclass(mixin, own_class):
        bases = _Mixed, mixin
    else:
        bases = _Mixed, own_class, mixin
    names = {name: getattr(own_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    instance.__class__ = type(own_class.__name__, bases, names | {"_class_before_mixin": own_class})


class _Mixed:
    """Keeps the classes that `add_mixin` makes from showing in a user's."""

    _class_before_mixin: type

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(trainer)(...)` builds one of the user's class, which may have another driver."""
        self.__class__ = self._class_before_mixin
        self.__class__.__init__(self, *args, **kwargs)

    def __init_subclass__(cls) -> None:
        """The user's class is not told, since it may keep a register of its subclasses."""


def signature_of(original: Callable[..., Any]) -> Callable[[F], F]:
    """Have an override that passes its arguments on show the signature and docstring of the `original`."""
    return cast(Any, functools.wraps(original, assigned=["__doc__"]))  # type: ignore[no-any-return]
