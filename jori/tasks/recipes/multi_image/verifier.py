"""Has the verifier try each twin, and say which images a question needs where its words do not."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pydantic import BaseModel

from jori.infra import storage
from jori.infra.models.client import Bill, Client
from jori.infra.models.requests import Picture, Request
from jori.infra.models.service import BadReply
from jori.infra.runner import batches
from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.data.prompts import fill
from jori.tasks.data.questions.wording import numbered_image
from jori.tasks.engine.models import ModelStep, ask_groups
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.engine.row_images import Image
from jori.tasks.engine.run import Run
from jori.tasks.engine.samples import Reject, read_jpeg
from jori.tasks.engine.tables import FileSlot, Written
from jori.tasks.recipes.multi_image.replacements import Pool
from jori.tasks.recipes.multi_image.rows import Row, load_table, rows_of
from jori.tasks.recipes.multi_image.twins import Twin, draft_twin
from jori.tasks.recipes.multi_image.write import write_group

_ROWS_PER_BATCH = 16  # a worker drafts these while the servers work on the batches before


class Verification(BaseModel):
    check: str = ""  # first, so that the verifier works it out before it decides
    answerable: bool


class Needs(BaseModel):
    check: str = ""
    needed_images: list[int]


class _Verifier(NamedTuple):
    """Request context for one row."""

    client: Client
    recipe: Recipe[MultiImageSettings]
    pool: Pool
    bill: Bill

    def request(self, purpose: str, language: str, images: Sequence[Image], question: str, **values: str) -> Request:
        settings = self.recipe.settings.verify
        parts: list[str | Picture] = []
        names = [f"[{numbered_image(number, language)}]" for number in range(1, len(images) + 1)]
        for name, image in zip(names, images, strict=True):
            path = storage.resolve(self.pool.output, image["location"])
            load = partial(self.client.compute, read_jpeg, path, settings.longest_side)
            parts += [name, Picture(f"{image['hash']}-{settings.longest_side}", load)]
        question = "".join(itertools.chain(*itertools.zip_longest(question.split(IMAGE_MARK), names, fillvalue="")))
        prompt = fill(self.recipe.prompts, purpose, language, question=question, **values)
        return Request(purpose, [*parts, prompt], settings.max_tokens)

    async def needs(self, row: Row) -> list[int]:
        turn = row.sample.turns[0]
        images = row.images[: turn.image_count]
        request = self.request("needs", row.language or "en", images, turn.question, answer=turn.answer)
        said = await self.client.ask_for(self.bill, "verifier", request, Needs)
        return [number - 1 for number in sorted(set(said.needed_images)) if 1 <= number <= len(images)]

    async def verify(self, twin: Twin) -> Twin:
        """The verifier sees neither the original nor the twin's answer, so it cannot just agree."""
        assert twin.exchange and twin.language
        request = self.request("verify", twin.language, twin.images, twin.exchange.question)
        said = await self.client.ask_for(self.bill, "verifier", request, Verification)
        twin = twin._replace(check=said.check)
        rejected = twin._replace(stage="verify", reason="still_answerable", detail="The verifier can answer it.")
        return rejected if said.answerable else twin

    async def settle(self, row: Row, twin: Twin | None) -> Twin:
        try:
            if twin is None:
                needed = await self.needs(row)
                twin = await self.client.compute(draft_twin, self.recipe, self.pool, row, needed)
            assert twin
            return twin if twin.stage else await self.verify(twin)
        except (BadReply, Reject) as bad:
            reason, detail = bad.reason, bad.detail
        return (twin or Twin())._replace(stage="verify" if twin else "twin", reason=reason, detail=detail)


@dataclass
class _Batch:
    """Rows whose twins one task drafts, when the first of them is due."""

    rows: list[Row]
    drafts: asyncio.Task[list[Twin | None]] | None = None


def verify_and_write(run: Run, pool: Pool, jobs: Sequence[tuple[RowGroup, FileSlot]]) -> list[Written]:
    recipe, share = run.recipe, run.settings.share
    rows = sum(shard.rows for group, _ in jobs for shard in group.shards)
    tried = min((run.settings.limit or rows) / rows, 1)

    async def verify(client: Client, item: tuple[_Batch, int]) -> tuple[str, Twin, Bill]:
        (batch, index), verifier = item, _Verifier(client, recipe, pool, Counter())
        batch.drafts = batch.drafts or asyncio.create_task(client.compute(_draft, recipe, pool, batch.rows))
        twin = await verifier.settle(batch.rows[index], (await batch.drafts)[index])
        return batch.rows[index].id, twin, verifier.bill

    def expected_twins(job: tuple[RowGroup, FileSlot]) -> int:
        return round(share * tried * sum(shard.rows for shard in job[0].shards))

    drawn, write = partial(_drawn_rows, share), partial(write_group, recipe, pool)
    return ask_groups(run, recipe.models, ModelStep("verify", "twins", expected_twins, drawn, verify, write), jobs)


def _drawn_rows(share: float, job: tuple[RowGroup, FileSlot]) -> list[tuple[_Batch, int]]:
    table = load_table(job[1].output, job[0])
    drawn = (row for row in rows_of(table.filter(table["luck"].to_numpy() < share)) if row.may_get_twin)
    batched = map(_Batch, batches(drawn, lambda _: 1, _ROWS_PER_BATCH))
    return [(batch, index) for batch in batched for index in range(len(batch.rows))]


def _draft(recipe: Recipe[MultiImageSettings], pool: Pool, rows: Sequence[Row]) -> list[Twin | None]:
    return [draft_twin(recipe, pool, row) for row in rows]
