"""Runs a script as `__main__` under the check: `python -m fastnlp_ds.commands.check.runner SCRIPT [ARGS]`.

Ranks that the script starts repeat this command. Nothing large is imported before the script imports it, since it may
first set CUDA_VISIBLE_DEVICES or the like.
"""

import builtins
import functools
import inspect
import os
import random
import runpy
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn, Protocol

import psutil
import wrapt

from fastnlp_ds.authorship import OURS
from fastnlp_ds.commands.check import outside, private_files
from fastnlp_ds.commands.check.settings import HASH_SEED, Settings, exit_at_once

_SEED = 0
_CALLBACKS = "fastNLP.core.callbacks.callback_manager"


class Run(Protocol):
    """What the run as written and the reference each do with a script's calls."""

    def plan(self, original: Callable[..., Any], device: Any, wanted: str) -> Any:
        """Stand in for `launch.plan`."""

    def sharded_init(self, block: AbstractContextManager[None]) -> AbstractContextManager[None]:
        """The block that the script gets for this one."""

    def construct(self, controller: Any, original: Callable[..., None], call: inspect.BoundArguments) -> None:
        """Build a Trainer or an Evaluator."""

    def begin(self, trainer: Any, num_eval_batches: int) -> None:
        """Prepare for the Trainer's run."""

    def finish(self) -> NoReturn:
        """Evaluate, and end the process."""


def main() -> None:
    """Install the hooks, and run the script."""
    settings = Settings.from_environment()
    if os.environ.get("RANK", "0") == "0":
        _seed()
    threading.Thread(target=_end_with_command, args=[settings.command_pid], daemon=True).start()
    private_files.install(settings.folder, writable=settings.record.parent)
    _hook_into_fastnlp(functools.cache(functools.partial(_new_run, settings, _Imports())))
    sys.argv = sys.argv[1:]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _seed() -> None:
    """Give a script that sets no seed the same data and weights in both runs. Other ranks draw as they would."""
    if os.environ.get("PYTHONHASHSEED") == HASH_SEED:
        del os.environ["PYTHONHASHSEED"]
    random.seed(_SEED)
    wrapt.register_post_import_hook(lambda module: module.seed(_SEED), "numpy.random")
    wrapt.register_post_import_hook(lambda module: module.manual_seed(_SEED), "torch")


def _end_with_command(pid: int) -> None:
    while psutil.pid_exists(pid):
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


class _Imports:
    """Notes whether the script's own code imports this package, without which it would not run as it does here."""

    def __init__(self) -> None:
        self.has_ours = False
        self._original = builtins.__import__
        builtins.__import__ = self._import

    def _import(self, name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] == OURS and not str((globals or {}).get("__name__")).startswith(OURS):
            self.has_ours = True
            builtins.__import__ = self._original
        return self._original(name, globals, *args, **kwargs)


def _new_run(settings: Settings, imports: _Imports) -> Run:
    if not imports.has_ours:
        settings.end_run("impossible", "It does not import fastnlp_ds before its Trainer. Add `import fastnlp_ds`.")
    if settings.is_reference:
        from fastnlp_ds.commands.check.reference import Reference

        return Reference(settings)
    from fastnlp_ds.commands.check.ranks import Ranks

    return Ranks(settings)


def _hook_into_fastnlp(run: Callable[[], Run]) -> None:
    def wrap(module: str, name: str, wrapper: Callable[..., Any]) -> None:
        wrapt.register_post_import_hook(lambda _: wrapt.wrap_function_wrapper(module, name, wrapper), module)

    def construct(original: Any, controller: Any, args: Any, kwargs: Any) -> None:
        run().construct(controller, original, inspect.signature(original).bind(*args, **kwargs))

    def train(original: Any, trainer: Any, args: Any, kwargs: Any) -> NoReturn:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        trainer.load_model = lambda *_, **__: None  # the best model, which has not been saved
        try:
            run().begin(trainer, given.get("num_eval_batch_per_dl", -1))
            original(**given | {"resume_from": None, "num_eval_sanity_batch": 0})
            run().finish()
        except BaseException:  # which the script must not catch, to save what it has
            traceback.print_exc()
            exit_at_once(1)

    wrap("torch.optim", "Optimizer.__init__", outside.note_optimizer)
    wrap("fastNLP", "Trainer.__init__", construct)
    wrap("fastNLP", "Evaluator.__init__", construct)
    wrap("fastNLP", "Trainer.run", train)
    for name in ("save_model", "save_checkpoint", "load_checkpoint"):
        wrap("fastNLP", f"Trainer.{name}", lambda *_: None)
    wrap(_CALLBACKS, "CallbackManager.initialize_class_callbacks", _without_our_callbacks)
    wrap(
        "fastnlp_ds.distributed.launch.launch", "plan", lambda plan, _, args, kwargs: run().plan(plan, *args, **kwargs)
    )
    wrap(
        "fastnlp_ds.zero.stage3.sharded_init",
        "sharded_init",
        lambda original, _, args, kwargs: run().sharded_init(original(*args, **kwargs)),
    )


def _without_our_callbacks(original: Any, manager: Any, args: Any, kwargs: Any) -> None:
    """They only save and send records, and fastNLP's own driver cannot run them."""
    from fastnlp_ds.callbacks import PreemptionCallback, ThroughputCallback

    ours = PreemptionCallback | ThroughputCallback
    manager.class_callbacks = [callback for callback in manager.class_callbacks if not isinstance(callback, ours)]
    original(*args, **kwargs)


if __name__ == "__main__":
    main()
