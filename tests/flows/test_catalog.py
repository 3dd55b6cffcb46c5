import pytest

from jori.flows.catalog import FLOWS, load
from jori.schemas.manifest import released_traits

RECIPES = [flow for flow in FLOWS if FLOWS[flow].recipe]


@pytest.mark.parametrize("flow", RECIPES)
def test_a_recipe_is_listed_under_its_name_and_settings(flow):
    recipe = load(flow, "recipe")
    assert (recipe.name, recipe.Settings) == (flow, load(flow, "settings"))
    assert all(callable(load(flow, part)) for part in ("check", "start", "make_version", "warm_up"))


@pytest.mark.parametrize("flow", [flow for flow in RECIPES if flow != "clean"])  # whose manifests all have traits
def test_released_tables_are_read_with_the_traits_that_their_recipe_declares(flow):
    recipe = load(flow, "recipe")
    declared = {name: spec.traits for name, spec in recipe(recipe.Settings()).tables.items()}
    if flow == "gui":  # whose released rows have no episode
        declared["kept"] = declared["kept"].model_copy(update={"group_by": None})
    released = declared.keys() - {"traces", "planning", "solved_problems"}  # which came after the first release
    assert {name: declared[name] for name in released} == {name: released_traits(flow, name) for name in released}


@pytest.mark.parametrize("flow", FLOWS)
def test_a_flow_has_prompts_if_its_settings_can_replace_them(flow):
    folder = load(flow, "prompt_folder")
    assert bool(folder and any(folder.glob("*.txt"))) == ("prompts" in load(flow, "settings").model_fields)
