"""Turns raw image-text data into verified training data for vision-language models, and trains on it.

`run` and `open` are for scripts and notebooks. `signal` and `Recipe` are for plugins.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jori.api import Output, Tuning, open, run
    from jori.infra.errors import RunError, UserError
    from jori.schemas.base import Settings as Section
    from jori.schemas.recipe import SampleSettings as Settings
    from jori.tasks.engine.recipe import Recipe
    from jori.tasks.engine.rules import Rule
    from jori.tasks.engine.samples import Images, Models, Reject, Result, Sample, signal

__all__ = [
    "Images",
    "Models",
    "Output",
    "Recipe",
    "Reject",
    "Result",
    "Rule",
    "RunError",
    "Sample",
    "Section",
    "Settings",
    "Tuning",
    "UserError",
    "open",
    "run",
    "signal",
]
# Each is imported when it is first used, so that importing jori takes no time.
_DEFINITIONS = {
    **{name: f"api.{name}" for name in ("Output", "Tuning", "open", "run")},
    **{name: f"infra.errors.{name}" for name in ("RunError", "UserError")},
    **{name: f"tasks.engine.samples.{name}" for name in ("Images", "Models", "Reject", "Result", "Sample", "signal")},
    "Recipe": "tasks.engine.recipe.Recipe",
    "Rule": "tasks.engine.rules.Rule",
    "Section": "schemas.base.Settings",
    "Settings": "schemas.recipe.SampleSettings",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _DEFINITIONS:
            raise AttributeError(f"module 'jori' has no attribute {name!r}")
        module, _, attribute = _DEFINITIONS[name].rpartition(".")
        return getattr(import_module(f"jori.{module}"), attribute)

    def __dir__() -> list[str]:
        return __all__
