"""The file that `jori serve` takes."""

from typing import Annotated, Any

from pydantic import Field

from jori.schemas.base import Settings

# An address with user:password@, also inside JSON. A secret key may hold a slash.
PASSWORD_IN_ADDRESS = r'://[^/"]*(:[^"]*)?@'


class Deployment(Settings):
    flow: str
    source: str | None = None
    output: str | None = None
    settings: dict[str, Any] | str = Field({})  # or the name of a file that holds them
    cron: str | None = None
    timezone: str = "UTC"


class ServeConfig(Settings):
    runs_at_once: int = Field(4, ge=1)
    plugins: list[str] = Field([])  # each of their recipes gets a deployment, as the built-in flows do
    deployments: dict[Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")], Deployment] = Field({})
