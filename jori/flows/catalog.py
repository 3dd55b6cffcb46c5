"""The flows by name. Importing this loads none of them, nor Prefect."""

from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from jori.infra.errors import UserError


class Flow(NamedTuple):
    """Each part is named as module:name, so that a command imports only what it needs."""

    settings: str
    recipe: str | None = None
    check: str = "jori.flows.checks:check_curation"
    make_version: str = "jori.flows.curation:make_version"
    start: str = "jori.flows.skeleton:start_on_cluster"
    find: str = "jori.tasks.pipeline.subflows:no_files"  # for a flow that is no recipe
    warm_up: str | None = None  # likewise
    prompt_folder: str | None = None  # likewise
    needs: tuple[str, ...] = ()  # settings that the form asks for first; a recipe's roles come before these


def _recipe(package: str, name: str, settings_module: str | None = None) -> Flow:
    return Flow(
        f"jori.schemas.{settings_module or package}:{name}Settings", f"jori.tasks.recipes.{package}.recipe:{name}"
    )


FLOWS = {
    "clean": _recipe("clean", "Clean"),
    "interleaved": _recipe("interleaved", "Interleaved"),
    "pdf": _recipe("pdf", "Pdf"),
    "benchmark": _recipe("benchmark", "Benchmark", settings_module="pdf"),
    "gui": _recipe("gui", "Gui")._replace(
        needs=("models.first.url", "models.first.name", "models.second.url", "models.second.name")
    ),
    "reasoning": _recipe("reasoning", "Reasoning"),
    "multi-image": _recipe("multi_image", "MultiImage"),
    "train": Flow(
        "jori.schemas.train:TrainSettings",
        check="jori.flows.checks:check_training",
        start="jori.flows.train:train",
        needs=("model",),
    ),
    "evaluate": Flow(
        "jori.schemas.evaluate:EvaluateSettings",
        check="jori.flows.checks:check_evaluation",
        make_version="jori.flows.evaluate:make_version",
        find="jori.tasks.evaluation.sources:find_benchmarks",
        warm_up="jori.tasks.evaluation.version:warm_up",
        prompt_folder="jori.tasks.evaluation.setup:PROMPTS",
        needs=("models.default.url", "models.default.name"),
    ),
    "ablation": Flow(
        "jori.schemas.ablation:AblationSettings",
        check="jori.flows.checks:check_ablation",
        make_version="jori.flows.ablation:make_version",
        needs=("train.model", "variants"),
    ),
    "pipeline": Flow(
        "jori.schemas.pipeline:PipelineSettings",
        check="jori.flows.checks:check_pipeline",
        make_version="jori.flows.pipeline:make_version",
        needs=("curate", "train.model"),
    ),
}
Part = Literal["settings", "recipe", "check", "make_version", "start", "find", "warm_up", "prompt_folder"]


def use_plugins(plugins: Any) -> list[str]:
    """Takes a value of the setting `plugins`. Makes its recipes known by name, and returns those names."""
    if not plugins:
        return []
    from jori.infra.settings import overridden
    from jori.schemas.recipe import RecipeSettings
    from jori.tasks.engine.plugins import load_plugins, recipes_in

    modules = load_plugins(overridden(RecipeSettings, {"plugins": plugins}, []).plugins)
    names = [name for module in modules for name in recipes_in(module)]
    if taken := FLOWS.keys() & names:
        raise UserError(f"A plugin's recipe cannot take the name of the built-in flow {min(taken)}.")
    return names


def installed_recipes() -> dict[str, Any]:
    from jori.tasks.engine import plugins

    return {name: recipe for name, recipe in plugins.installed_recipes().items() if name not in FLOWS}


def _plugin_recipe(flow: str) -> Any:
    from jori.tasks.engine.plugins import recipes

    if recipe := recipes.get(flow) or installed_recipes().get(flow):
        return recipe
    known = ", ".join({**FLOWS, **recipes, **installed_recipes()})
    raise UserError(f"Unknown flow {flow}. The flows are: {known}. For a plugin's, add --set plugins=FILE.")


def load(flow: str, part: Part) -> Any:
    """Imports one part of a flow. None if it has no such part."""
    if flow in FLOWS:
        names = FLOWS[flow]
        recipe = names.recipe and part in ("warm_up", "prompt_folder") and resolve_name(names.recipe)
    else:
        names, recipe = Flow(""), _plugin_recipe(flow)
    if recipe and part in ("settings", "recipe", "warm_up", "prompt_folder"):
        return recipe if part == "recipe" else getattr(recipe, "Settings" if part == "settings" else part)
    name = getattr(names, part)
    return name and resolve_name(name)


def settings_class(flow: str, plugins: Any = None) -> Any:
    use_plugins(plugins)
    return load(flow, "settings")


def declared_tables(flow: str) -> dict[str, Any]:
    """The traits of a recipe's tables."""
    recipe = load(flow, "recipe")
    return {name: spec.traits for name, spec in recipe(recipe.Settings()).tables.items()}
