"""What the settings of every flow share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator


def merged(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """Merge key by key, at every depth."""
    result = dict(base)
    for key, value in override.items():
        if isinstance(result.get(key), Mapping) and isinstance(value, Mapping):
            value = merged(result[key], value)
        result[key] = value
    return result


class Settings(BaseModel):
    """A group of settings. A subclass's docstring describes it in `jori settings` and in the form."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class FlowSettings(Settings):
    # Settings that change how a run goes, but none of its rows, in the form of pydantic's `exclude`.
    OPERATIONAL: ClassVar[dict[str, Any]] = {"workers": True, "allow_shrink": True, "unnamed_settings": True}
    # Other sets of defaults, chosen by a flow's `preset` setting.
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {}

    workers: int | None = Field(None, ge=1, le=10_000, description="Most tasks at once; null uses every CPU.")
    shard_mb: float = Field(32, ge=0.001, le=256, description="Uncompressed MB of a source file that one task takes.")
    allow_shrink: bool = Field(
        False,
        description="Go on even if over half of the current version's rows or files are lost, or a file is cut short.",
    )
    unnamed_settings: Literal["stop", "keep", "reset"] = Field(
        "stop",
        description="If the current version was made with settings that this run does not name: stop, keep them, or "
        "reset them to their defaults.",
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return merged(cls.PRESETS.get(str(given.get("preset")), {}), given)
        return given
