"""The flows by name. Importing this loads none of them, nor Prefect."""

from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, NamedTuple

from jori.infra.errors import UserError


class Flow(NamedTuple):
    settings: str  # below jori.schemas
    folder: str | None  # below jori.tasks, laid out as _IN_ITS_FOLDER says
    check: str = "check_curation"  # in jori.flows.checks
    start: str = "skeleton:curate"  # below jori.flows


FLOWS = {
    "interleaved": Flow("interleaved:InterleavedSettings", "recipes.interleaved"),
    "pdf": Flow("pdf:PdfSettings", "recipes.pdf"),
    "benchmark": Flow("pdf:BenchmarkSettings", "recipes.pdf"),
    "gui": Flow("gui:GuiSettings", "recipes.gui"),
    "reasoning": Flow("reasoning:ReasoningSettings", "recipes.reasoning"),
    "multi-image": Flow("multi_image:MultiImageSettings", "recipes.multi_image"),
    "train": Flow("train:TrainSettings", None, "check_training", "train:train"),
    "evaluate": Flow("evaluate:EvaluateSettings", "evaluation", "check_evaluation"),
    "ablation": Flow("ablation:AblationSettings", None, "check_ablation"),
    "pipeline": Flow("pipeline:PipelineSettings", None, "check_pipeline"),
}
# Several modules, so that each command imports only what it needs.
_IN_ITS_FOLDER = {
    "find": "recipe:find",
    "check_input": "recipe:check_input",
    "warm_up": "recipe:warm_up",
    "rules": "rules:all_rules",
    "forecast": "tune:forecast",
    "prompts": "setup:PROMPTS",
}


def load(flow: str, field: str) -> Any:
    """Imports one part of a flow. None if its folder has no module for that."""
    if flow not in FLOWS:
        raise UserError(f"Unknown flow {flow}. The flows are: {', '.join(FLOWS)}.")
    entry = FLOWS[flow]
    if field in _IN_ITS_FOLDER:
        name = f"jori.tasks.{entry.folder}.{_IN_ITS_FOLDER[field]}"
        return resolve_name(name) if entry.folder and find_spec(name.partition(":")[0]) else None
    names = {
        "settings": f"jori.schemas.{entry.settings}",
        "check": f"jori.flows.checks:{entry.check}",
        "start": f"jori.flows.{entry.start}",
        "make_version": f"jori.flows.{flow.replace('-', '_')}:make_version",
    }
    return resolve_name(names[field])
