"""A recipe that has a vision-language model caption images, and keeps the captions of a useful length.

jori run captioning --source examples/interleaved/images --output out/captions \
    --set plugins=examples/plugins/captioning.py --set models.default.url=embedded
"""

from pydantic import Field

import jori


class Length(jori.Section):
    """Bounds on a caption. `jori tune` moves them without asking the model again."""

    min_words: int | None = Field(5, ge=0, description="Fewest words.")
    max_words: int | None = Field(300, ge=1, description="Most words.")


class Captioning(jori.Recipe):
    name = "captioning"
    roles = ("captioner",)

    class Settings(jori.Settings):
        """Captions images with a vision-language model."""

        prompt: str = Field("Describe this image in two sentences.", description="What the model is asked.")
        max_tokens: int = Field(512, ge=1, description="Most tokens of a caption.")
        length: Length = Length()

    def rules(self) -> list[jori.Rule]:
        return [
            self.rule("length.min_words", signal="words", reason="too_short"),
            self.rule("length.max_words", signal="words", reason="too_long"),
        ]

    async def process(self, sample: jori.Sample, models: jori.Models) -> jori.Result:
        if not sample.images:
            raise jori.Reject("no_image", "The record has no image to caption.")
        caption = await models.ask(self.settings.prompt, sample.images, max_tokens=self.settings.max_tokens)
        return jori.Result(
            messages=[{"role": "user", "content": self.settings.prompt}, {"role": "assistant", "content": caption}],
            signals={"words": len(caption.split())},
            metadata={"original_text": sample.text} if sample.text else {},
        )
