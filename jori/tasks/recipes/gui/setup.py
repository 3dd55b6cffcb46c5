"""The verifiers, writer and prompts of a gui run."""

import re
from typing import NamedTuple

from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.models.roles import choose_roles, identity, is_named
from jori.schemas.gui import GuiSettings, Profile, Verifier
from jori.schemas.models import EMBEDDED, Role
from jori.tasks.data.coordinates.profiles import GUI_PROMPTS, PROFILES_BY_NAME
from jori.tasks.data.prompts import Prompts, load_prompts

PROMPTS = GUI_PROMPTS
VERIFIERS = ("first", "second")


class Setup(NamedTuple):
    settings: GuiSettings
    roles: dict[str, Role]  # those that are asked
    profiles: dict[str, Profile | None]  # of each verifier; empty without the second stage
    prompts: Prompts
    salts: dict[str, str]  # all that a live verifier's points depend on, besides the screenshot and the instruction

    @property
    def live(self) -> list[str]:
        return list(self.salts)

    @property
    def files(self) -> dict[str, str]:
        return {
            name: getattr(self.settings.models, name).predictions for name in self.profiles if name not in self.salts
        }


def set_up(settings: GuiSettings) -> Setup:
    models, prompts = settings.models, load_prompts(PROMPTS, settings.prompts)
    given: dict[str, Verifier] = {name: getattr(models, name) for name in VERIFIERS if settings.cross_check.enabled}
    for name, verifier in given.items():
        if verifier.predictions and verifier.url:
            raise UserError(f"models.{name} has both a url and predictions. Give one of them.")
        if not (verifier.predictions or is_named(models, name) or is_named(models, "default")):
            raise UserError(
                f"The cross-check has no {name} verifier. Set models.{name}.url (a server, vllm or embedded) and "
                f"models.{name}.name, or models.{name}.predictions. "
                "cross_check.enabled=false runs the first stage alone."
            )
    live = [name for name, verifier in given.items() if not verifier.predictions]
    roles = choose_roles(models, [*live, *["writer"] * (settings.translate.share > 0)])
    profiles = {
        name: own.profile or (_profile(name, roles[name]) if name in live else None) for name, own in given.items()
    }
    salts = {
        name: fingerprint(
            identity(roles[name]),
            models.retry_key,
            profiles[name],
            {file: text for file, text in prompts.items() if file.startswith(str(profiles[name]))},
        )
        for name in live
    }
    return Setup(settings, roles, profiles, prompts, salts)


def _profile(name: str, role: Role) -> Profile:
    for profile, pattern in PROFILES_BY_NAME.items():
        if re.search(pattern, role.name or "", re.IGNORECASE):
            return profile
    if role.url == EMBEDDED:  # it resizes images itself, which only this profile's coordinates survive
        return "qwen3-vl"
    raise UserError(f"Say how {role.name} points: --set models.{name}.profile= one of {', '.join(PROFILES_BY_NAME)}.")
