"""Settings of the flows that call models."""

import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, JsonValue, PrivateAttr

from jori.schemas.base import FlowSettings, Settings

EMBEDDED, VLLM = "embedded", "vllm"
EMBEDDED_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDED_BATCH = 8
DEFAULT_CONCURRENCY = 64


# Settings are stored with the run, so a key must never get in.
def _holds_no_key(url: str | list[str] | None) -> str | list[str] | None:
    if re.search("[@?]", str(url)):
        raise ValueError("it is stored with the run, so it cannot hold a key or a query. Use api_key_env")
    return url


def _is_no_key(name: str | None) -> str | None:
    if name is not None and not re.fullmatch("[A-Z_][A-Z0-9_]{0,63}", name):
        raise ValueError("it takes the name of a variable, in capitals, such as OPENAI_API_KEY; never the key")
    return name


Url = Annotated[str | list[str] | None, AfterValidator(_holds_no_key)]
KeyVariable = Annotated[str | None, AfterValidator(_is_no_key)]


class Role(Settings):
    """A model, and where it runs."""

    url: Url = Field(
        None, description="An OpenAI-style server such as http://host:8000/v1, a list of replicas, embedded or vllm."
    )
    name: str | None = Field(None, description="The model, as its server or the Hugging Face Hub names it.")
    revision: str | None = Field(None, description="Change it when the weights change; stored replies go by it.")
    replies_of: str | None = Field(
        None, description="The name that the same weights had before, so that their stored replies are still used."
    )
    api_key_env: KeyVariable = Field(None, description="Name of the environment variable that holds the API key.")
    concurrency: int | None = Field(
        None,
        ge=1,
        le=4096,
        description=f"Most requests at its servers at once; null is models.concurrency, or {DEFAULT_CONCURRENCY}.",
    )
    extra: dict[str, JsonValue] = Field({}, description="Further fields for every request; null removes a field.")
    gpus: list[int] | None = Field(None, min_length=1, description="For url=vllm: the GPUs to use; null is GPU 0.")
    vllm_args: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = Field(
        [], description="For url=vllm: further arguments of `vllm serve`."
    )


class Models(Settings):
    """The models by role. `default` fills the roles that write, never those that check."""

    # A model checks its own work only if the user names it twice.
    CHECKING: ClassVar[tuple[str, ...]] = ("verifier", "second", "judge")

    concurrency: int | None = Field(
        None, ge=1, le=4096, description="Most requests at once in the whole run; null leaves it to each role."
    )
    patience: float = Field(60, gt=0, le=86_400, description="Seconds that a server may be down before the run fails.")
    timeout: float = Field(900, gt=0, le=86_400, description="Seconds that one reply may take.")
    attempts: int = Field(3, ge=1, le=10, description="Tries at a request whose reply is cut, looping or off schema.")
    give_up_after: int | None = Field(
        20, ge=1, description="A first run stops if a role fails on this many records before it succeeds on any."
    )
    same_weights: list[str] = Field(
        [], description="Paths or fingerprints of weights that are the same as those behind the stored replies."
    )
    default: Role = Role()
    _times_mended: int = PrivateAttr(0)

    def section_of(self, role: str) -> str:
        """The section that sets a role's model. A recipe may let one role stand in for another."""
        return role

    @property
    def retry_key(self) -> tuple[int, int]:
        """Part of the key of whatever holds a rejection for want of a reply. When it changes, that is done again."""
        return self.attempts, self._times_mended

    def mended(self, times: int) -> Self:
        """For an OUTPUT whose servers were found, this many times, to answer what they had refused."""
        models = self.model_copy()
        models._times_mended = times
        return models


class ModelFlowSettings(FlowSettings):
    # What does matter about the models goes into a version's id by way of their identities.
    OPERATIONAL: ClassVar[dict[str, Any]] = FlowSettings.OPERATIONAL | {"models": True}

    models: Models = Models()
