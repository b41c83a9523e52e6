"""Keeping the shortcuts from the hooks on a model: each sees what it would in a padded batch with whole logits."""

import dataclasses
import enum
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.authorship import (
    global_hook_tables,
    global_hooks,
    hook_tables,
    hooks_of,
    is_users,
    modules_of,
    package_of,
)
from fastnlp_ds.lm.scoring import Route
from fastnlp_ds.training.padding.watchers import has_users_forward, may_see_states
from fastnlp_ds.training.rows import budget

_NEFTUNE = "neftune_post_forward_hook"  # in Transformers, and in its copies


class Reach(enum.IntEnum):
    """How much of a model must run the plain way. Each includes those before it."""

    NOTHING = 0
    EMBEDDING_BY_ROWS = 1  # on padded rows, any few at a time
    EMBEDDING = 2  # on the whole batch
    LAYERS = 3
    HEAD = 4
    LOSS = 5


class Watchers:
    """The hooks on a model that would see a shortcut. They are only sorted out again if any hook has come or gone."""

    def __init__(self) -> None:
        self._keys: list[int] | None = None
        self._found: list[tuple[nn.Module | None, Any]] = []  # a global hook has no module

    def allowed(self, route: Route, model: Any, modules: list[nn.Module]) -> Route:
        """As much of a route as they allow. Ranks that keep step take the same, so it is collective among those."""
        reach = Reach(budget.maximum([self._reach(model, modules)])[0])
        if not reach:
            return route
        if reach >= Reach.LAYERS and (route.packs or (reach >= Reach.HEAD and route.finish is not None)):
            logits = " and whole logits" if reach >= Reach.HEAD else ""
            messages.warn_once(
                f"The model has a hook or a patched forward that must see padded batches{logits}, so it gets those. "
                f"That is right, and takes more time and memory."
            )
        return dataclasses.replace(
            route,
            shares=False,
            pads_embedding=True,
            is_watched=reach >= Reach.EMBEDDING,
            packs=route.packs and reach < Reach.LAYERS,
            finish=route.finish if reach < Reach.HEAD else None,
            adds_loss=route.adds_loss or (route.has_usual_loss and reach >= Reach.LOSS),
        )

    def _reach(self, model: Any, modules: list[nn.Module]) -> Reach:
        tables = chain(global_hook_tables(), chain.from_iterable(map(hook_tables, modules)))
        if (keys := list(chain.from_iterable(filter(None, tables)))) != self._keys:
            self._keys = keys
            hooks: list[Any] = [(None, hook) for hook in global_hooks() if package_of(hook) != "torch"]  # or counters
            hooks += [(module, hook) for module in modules for hook in hooks_of(module)]
            self._found = [(module, hook) for module, hook in hooks if may_see_states(hook)]
        try:
            embedding = modules_of(model.get_input_embeddings())
        except NotImplementedError:
            embedding = []
        patched = [module for module in modules if "forward" in vars(module) and has_users_forward(module)]
        reaches = [Reach.EMBEDDING_BY_ROWS if m in embedding else _reach_of(None, m, model, []) for m in patched]
        reaches += [Reach.EMBEDDING_BY_ROWS for module in embedding if is_users(type(module))]
        reaches += [_reach_of(hook, module, model, embedding) for module, hook in self._found]
        return max(reaches, default=Reach.NOTHING)


def _reach_of(hook: Any, module: nn.Module | None, model: Any, embedding: list[nn.Module]) -> Reach:
    head = model.get_output_embeddings() or model
    if module is None:
        return Reach.LOSS
    if module in embedding and hook not in (*module._backward_pre_hooks.values(), *module._backward_hooks.values()):
        if getattr(hook, "__name__", "") != _NEFTUNE:
            return Reach.EMBEDDING
        return Reach.EMBEDDING_BY_ROWS if module.training else Reach.NOTHING
    if module is not head and head in module.modules():
        return Reach.LOSS
    return Reach.HEAD if module in head.modules() else Reach.LAYERS


@contextmanager
def muted(model: nn.Module) -> Iterator[None]:
    """A block in which those hooks are not called."""
    with ExitStack() as stack:
        for table in (*global_hook_tables(), *chain.from_iterable(map(hook_tables, model.modules()))):
            if hooks := {
                key: hook for key, hook in table.items() if may_see_states(hook) and package_of(hook) != "torch"
            }:
                table.update(dict.fromkeys(hooks, _do_nothing))
                stack.callback(table.update, hooks)
        yield


def _do_nothing(*_: Any) -> None:
    pass
