"""The engine times each step for a report that is off by default, and for that it waits for the card twice."""

from typing import Any


def switch_off_unless_wanted(engine: Any) -> None:
    """Leave it on only for a config that names it, or asks for the report."""
    if "timers" not in engine._config._param_dict and engine.steps_per_print() is None:
        engine.tput_timer.config.enabled = False
