"""Where a table of captions keeps what jori reads."""

from pydantic import ConfigDict, Field

from jori.schemas.base import Settings


class CaptionColumns(Settings):
    """Your names for a table's fields. A dot reaches into an object, and a number counts columns from 1."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str | None = Field(None, min_length=1, description="The row's id; null takes the field id.")
    image: str | None = Field(
        None,
        min_length=1,
        description="The image, its path or its URL, or a list of those; null tries the usual names.",
    )
    text: str | None = Field(
        None, min_length=1, description="The caption, a list of captions, or the answer; null tries the usual names."
    )
    question: str | None = Field(None, min_length=1, description="The question, in a table of questions and answers.")
