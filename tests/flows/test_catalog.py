from typing import get_args

import pytest

from jori.flows.catalog import FLOWS, load
from jori.schemas.pipeline import Curation


@pytest.mark.parametrize("flow", get_args(Curation))
def test_a_recipe_fills_every_role(flow):
    for role in ("check", "start", "make_version", "find", "check_input", "warm_up", "rules", "forecast"):
        assert callable(load(flow, role)), role


@pytest.mark.parametrize("flow", FLOWS)
def test_a_flow_has_prompts_if_its_settings_can_replace_them(flow):
    folder = load(flow, "prompts")
    assert bool(folder and any(folder.glob("*.txt"))) == ("prompts" in load(flow, "settings").model_fields)
