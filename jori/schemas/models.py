"""Settings of the flows that call models."""

from typing import Any, ClassVar

from pydantic import Field, JsonValue

from jori.schemas.base import FlowSettings, Settings

EMBEDDED, VLLM = "embedded", "vllm"
EMBEDDED_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_CONCURRENCY = 64


class Role(Settings):
    """A model, and where it runs."""

    url: str | list[str] | None = Field(
        None, description="An OpenAI-style server such as http://host:8000/v1, a list of replicas, embedded or vllm."
    )
    name: str | None = Field(None, description="The model, as its server or the Hugging Face Hub names it.")
    revision: str | None = Field(None, description="Change it when the weights change; stored replies go by it.")
    api_key_env: str | None = Field(None, description="Name of the environment variable that holds the API key.")
    concurrency: int | None = Field(
        None,
        ge=1,
        le=4096,
        description=f"Most requests at its servers at once; null is models.concurrency, or {DEFAULT_CONCURRENCY}.",
    )
    extra: dict[str, JsonValue] = Field({}, description="Further fields for every request; null removes a field.")
    gpus: list[int] | None = Field(None, min_length=1, description="For url=vllm: the GPUs to use; null is GPU 0.")
    vllm_args: list[str] = Field([], description="For url=vllm: further arguments of `vllm serve`.")


class Models(Settings):
    """The models by role. `default` fills the roles that write, never those that check."""

    # A model checks its own work only if the user names it twice.
    CHECKING: ClassVar[tuple[str, ...]] = ("verifier", "second")

    concurrency: int | None = Field(
        None, ge=1, le=4096, description="Most requests at once in the whole run; null leaves it to each role."
    )
    patience: float = Field(60, gt=0, le=86_400, description="Seconds that a server may be down before the run fails.")
    timeout: float = Field(900, gt=0, le=86_400, description="Seconds that one reply may take.")
    attempts: int = Field(3, ge=1, le=10, description="Tries at a request whose reply is cut, looping or off schema.")
    default: Role = Role()


class ModelFlowSettings(FlowSettings):
    # What does matter about the models goes into a version's id by way of their identities.
    OPERATIONAL: ClassVar[dict[str, Any]] = FlowSettings.OPERATIONAL | {"models": True}

    limit: int | None = Field(
        None, ge=1, description="Try the flow on this many records, and estimate what the whole source would take."
    )
    prompts: str | None = Field(None, description="A folder of prompt files that replace jori's of the same name.")
    models: Models = Models()
