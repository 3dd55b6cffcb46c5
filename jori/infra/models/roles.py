"""From the `models` settings to the model, servers and limit of each role."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from yarl import URL

from jori.infra.errors import UserError
from jori.schemas.models import EMBEDDED, EMBEDDED_MODEL, VLLM, Models, Role


def choose_roles(models: Models, needed: Sequence[str]) -> dict[str, Role]:
    """Each role with its blanks filled. Its `url` is embedded, vllm or a list of base URLs."""
    return {name: _filled(models, models.section_of(name)) for name in needed}


def is_named(models: Models, name: str) -> bool:
    """For a role that a flow can do without."""
    role = getattr(models, name)
    return bool(role.url or role.name)


def identity(role: Role) -> tuple[Any, ...]:
    """All that a role's replies depend on. Where the model runs is no part of it."""
    return role.replies_of or role.name, role.revision, role.extra


def identities(roles: Mapping[str, Role]) -> dict[str, Any]:
    return {name: identity(role) for name, role in roles.items()}


def api_key(name: str, role: Role) -> str | None:
    if role.api_key_env is None:
        return None
    key = os.environ.get(role.api_key_env, "").strip()
    if not key or not key.isascii() or not key.isprintable():
        raise UserError(f"The {name}'s api_key_env must name an environment variable that is set to its API key.")
    return key


def _filled(models: Models, name: str) -> Role:
    given: Role = getattr(models, name)
    fields = given.model_dump(exclude_defaults=True)
    if name not in models.CHECKING:
        inherited = models.default.model_dump(exclude_defaults=True)
        if given.url and given.url != models.default.url:
            # One server's key never goes to another.
            lent = {"concurrency"} | (set() if given.url == EMBEDDED else {"name", "revision", "replies_of"})
            inherited = {field: value for field, value in inherited.items() if field in lent}
        if given.name and given.name != models.default.name:
            inherited.pop("revision", None)
            inherited.pop("replies_of", None)
        fields = inherited | fields
    role = type(given)(**fields)
    if not role.url:
        raise UserError(_choices(name, "default" if name not in models.CHECKING else name))
    if role.url != EMBEDDED and not role.name:
        raise UserError(f"The {name} has a url but no model. Add --set models.{name}.name=MODEL.")
    return role.model_copy(
        update={
            "url": role.url if role.url in (EMBEDDED, VLLM) else base_urls(name, role.url),
            "name": role.name or EMBEDDED_MODEL,
        }
    )


def _choices(name: str, section: str) -> str:
    self_check = " models.default does not fill it, so that no model checks its own work by accident." * (
        section == name
    )
    return (
        f"No model is set for the {name}.{self_check} Choose one:\n"
        f"  a server or API    --set models.{section}.url=http://HOST:8000/v1 --set models.{section}.name=MODEL\n"
        f"  vLLM on your GPUs  --set models.{section}.url=vllm --set models.{section}.name=MODEL\n"
        f"  a first try        --set models.{section}.url=embedded  ({EMBEDDED_MODEL}: real, and weak)"
    )


def base_urls(name: str, given: str | list[str]) -> list[str]:
    urls = set()
    for text in given.split(",") if isinstance(given, str) else given:
        try:
            url = URL(text.strip())
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise UserError(f"The {name}'s url must be embedded, vllm or an address such as http://HOST:8000/v1.")
        urls.add(str(url.with_path(url.path.rstrip("/").removesuffix("/chat/completions") or "/v1")))
    return sorted(urls)
