"""Has the verifier try each twin, and say which images a question needs where its words do not."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pydantic import BaseModel

from jori.infra import storage
from jori.infra.gates import Gate
from jori.infra.models.client import Bill, Client
from jori.infra.models.requests import Picture, Request
from jori.infra.models.service import BadReply
from jori.infra.progress import progress
from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.prompts import fill
from jori.tasks.data.questions.wording import numbered_image
from jori.tasks.engine.models import converse
from jori.tasks.engine.pieces import Piece, Place
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.engine.run import Run
from jori.tasks.recipes.multi_image.drafts import Twin, draft_twin
from jori.tasks.recipes.multi_image.pixels import Undecodable, read_jpeg
from jori.tasks.recipes.multi_image.replacements import Pool
from jori.tasks.recipes.multi_image.rows import Image, Row, load_table, rows_of
from jori.tasks.recipes.multi_image.setup import Setup
from jori.tasks.recipes.multi_image.write import write_group

_ROWS_A_BATCH = 16  # a worker drafts these while the servers work on the batches before


class Verification(BaseModel):
    check: str = ""  # first, so that the verifier works it out before it decides
    answerable: bool


class Needs(BaseModel):
    check: str = ""
    needed_images: list[int]


class _Verifier(NamedTuple):
    """At one group of rows."""

    client: Client
    setup: Setup
    pool: Pool
    bill: Bill

    def request(self, purpose: str, language: str, images: Sequence[Image], question: str, **values: str) -> Request:
        settings = self.setup.settings.verify
        parts: list[str | Picture] = []
        names = [f"[{numbered_image(number, language)}]" for number in range(1, len(images) + 1)]
        for name, image in zip(names, images, strict=True):
            path = storage.resolve(self.pool.output, image["location"])
            load = partial(self.client.compute, read_jpeg, path, settings.longest_side)
            parts += [name, Picture(f"{image['hash']}-{settings.longest_side}", load)]
        question = "".join(itertools.chain(*itertools.zip_longest(question.split(IMAGE_MARK), names, fillvalue="")))
        prompt = fill(self.setup.prompts, purpose, language, question=question, **values)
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
                twin = await self.client.compute(draft_twin, self.setup, self.pool, row, needed)
            assert twin
            return twin if twin.stage else await self.verify(twin)
        except BadReply as bad:
            reason, detail = bad.reason, bad.detail
        except Undecodable:
            reason, detail = "broken_image", "One of its images cannot be decoded."
        return (twin or Twin())._replace(stage="verify" if twin else "twin", reason=reason, detail=detail)


def verify_and_write(run: Run, setup: Setup, pool: Pool, jobs: Sequence[tuple[RowGroup, Place]]) -> list[Piece]:
    rows = run.settings.limit or sum(shard.rows for group, _ in jobs for shard in group.shards)

    async def verify_all(client: Client) -> list[Piece]:
        twins, drafting = Gate(client.window), Gate(run.runner.in_flight + client.window // _ROWS_A_BATCH + 1)

        async def verify_group(job: tuple[RowGroup, Place]) -> Piece:
            verifier = _Verifier(client, setup, pool, Counter())

            async def settle(pair: tuple[Row, Twin | None]) -> tuple[str, Twin]:
                twin = await verifier.settle(*pair)
                advance()
                return pair[0].id, twin

            async def verify_batch(batch: list[Row]) -> list[tuple[str, Twin]]:
                drafts = await client.compute(_draft, setup, pool, batch)
                return await twins.map(settle, zip(batch, drafts, strict=True))

            drawn = await client.compute(_drawn_rows, run.output, setup.settings.share, job[0])
            batches = (drawn[start : start + _ROWS_A_BATCH] for start in range(0, len(drawn), _ROWS_A_BATCH))
            settled = dict(itertools.chain(*await drafting.map(verify_batch, batches)))
            piece = await client.compute(write_group, setup, pool, *job, settled)
            return piece._replace(bill=verifier.bill)

        # A small group may hold fewer twins than it takes to fill the servers.
        expected = round(rows * setup.settings.share)
        at_once = 3 + 2 * client.window * len(jobs) // max(expected, client.window)
        with progress("verify", expected, "twins") as advance:
            return await Gate(at_once).map(verify_group, jobs)

    return converse(run, setup.roles, verify_all)


def _drawn_rows(output: str, share: float, group: RowGroup) -> list[Row]:
    table = load_table(output, group)
    return [row for row in rows_of(table.filter(table["luck"].to_numpy() < share)) if row.may_get_twin]


def _draft(setup: Setup, pool: Pool, rows: Sequence[Row]) -> list[Twin | None]:
    return [draft_twin(setup, pool, row) for row in rows]
