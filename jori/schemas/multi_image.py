"""Settings of the multi-image flow."""

from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from jori.schemas.base import Settings
from jori.schemas.models import Role
from jori.schemas.recipe import ImageSettings, ModelRecipeSettings, RecipeModels

METHODS = REPLACE_IMAGE, REMOVE_IMAGE, NONE_OPTION, DELETE_OPTION = (
    "replace_image",
    "remove_image",
    "none_option",
    "delete_option",
)


class MultiImageModels(RecipeModels):
    """The verifier is optional, and `default` does not fill it."""

    verifier: Role = Role()


class MethodWeights(Settings):
    """How likely each method is, among those that suit a row. 0 turns one off."""

    replace_image: float = Field(1, ge=0, le=1000, description="Replace a needed image with an unrelated one.")
    remove_image: float = Field(1, ge=0, le=1000, description="Remove a needed image.")
    none_option: float = Field(1, ge=0, le=1000, description='Turn the right option into "none of these".')
    delete_option: float = Field(1, ge=0, le=1000, description="Delete the right option.")

    @model_validator(mode="after")
    def _one_is_on(self) -> Self:
        if not any(weight for _, weight in self):
            raise ValueError("at least one method needs a weight above 0")
        return self


class OptionSettings(Settings):
    """What keeps the options alone from giving the answer away."""

    shuffle: bool = Field(True, description="Shuffle options, unless something refers to them by letter.")
    disguise: bool = Field(
        True, description='Give answerable rows a wrong "none of these", or one option fewer, as twins have.'
    )


class VerifySettings(Settings):
    """What the verifier is sent."""

    longest_side: int = Field(1024, ge=64, le=4096, description="Larger images are shrunk to this many pixels.")
    max_tokens: int = Field(512, ge=16, le=32_768, description="Longest reply.")


class MultiImageSettings(ModelRecipeSettings):
    """Gives answerable questions about images unanswerable twins."""

    OPERATIONAL: ClassVar[dict[str, Any]] = ModelRecipeSettings.OPERATIONAL | {"images": {"download_timeout"}}

    shard_mb: float = Field(8, ge=0.001, le=256, description="Uncompressed MB of a source file that one task takes.")
    share: float = Field(0.1, ge=0, le=1, description="Share of the answerable rows that are drawn for a twin.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds every choice of rows, methods, images and phrases.")
    models: MultiImageModels = MultiImageModels()
    images: ImageSettings = ImageSettings()
    methods: MethodWeights = MethodWeights()
    options: OptionSettings = OptionSettings()
    verify: VerifySettings = VerifySettings()
