"""Gives answerable questions about images unanswerable twins."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.models.hosting import check_installed
from jori.infra.models.roles import is_named
from jori.schemas.manifest import Manifest
from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.data.readers.sources import Source, find_tables
from jori.tasks.engine.exclude import checked_uses, exclude_rows
from jori.tasks.engine.models import check_servers_for_new_input
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.report.page import Report
from jori.tasks.engine.reread import StoredVersion
from jori.tasks.engine.row_groups import RowGroup, group_rows, load_rows
from jori.tasks.engine.row_images import check_row_images, store_embedded
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import measure_source, peek_at_source, with_columns
from jori.tasks.engine.tables import Written, file_slots, join_written
from jori.tasks.engine.tune import Forecast
from jori.tasks.recipes.multi_image.replacements import gather_pool
from jori.tasks.recipes.multi_image.report import twins_report
from jori.tasks.recipes.multi_image.rows import READER, image_sources
from jori.tasks.recipes.multi_image.verifier import verify_and_write
from jori.tasks.recipes.multi_image.write import TABLES, with_units, write_group

_ROWS_PER_GROUP = 4000


class MultiImage(Recipe[MultiImageSettings]):
    name = "multi-image"
    Settings = MultiImageSettings
    prompt_folder = Path(__file__).with_name("prompts")
    revisions = {"signals": 1, "images": 1, "tables": 1}
    tables = TABLES
    excludes_after = "images"

    @property
    def roles(self) -> Sequence[str]:
        return ["verifier"] if is_named(self.settings.models, "verifier") else []

    @property
    def stages(self) -> Mapping[str, str]:
        return {"read": "rows", "images": "rows", "twin": "twins"} | ({"verify": "twins"} if self.roles else {})

    def find(self, source: str, output: str) -> Source:
        return find_tables(source, output)

    def check(self, run: Run[MultiImageSettings]) -> None:
        check_installed(self.models)
        peek_at_source(run, READER, even_unchanged=False)
        check_servers_for_new_input(run, self.models)

    @staticmethod
    def warm_up() -> None:
        READER.measure(iter(()))

    def steps(self, run: Run[MultiImageSettings]) -> Manifest:
        measured = run.step(measure_source, run, READER)
        groups = run.step(group_rows, run, measured, _ROWS_PER_GROUP)
        if not any(shard.images for shard in measured.shards):
            raise _no_images(run, groups[0])
        images, groups = run.step(check_row_images, run, measured, groups)
        if images.embedded:
            run.step(store_embedded, run, measured, groups, image_sources)
        version = self.version_id(run, images.digest)
        if made := versions.finished(run.output, version):
            return made
        if run.benchmarks:
            groups = run.step(exclude_rows, run, groups, checked_uses)
        written = run.step(self.write_twins, run, version, groups)
        return run.step(self.seal, run, version, written, measured._replace(shards=images.shards))

    def write_twins(self, run: Run[MultiImageSettings], version: str, groups: Sequence[RowGroup]) -> Written:
        pool, slots = gather_pool(run, groups), file_slots(run, version, [group.name for group in groups])
        jobs = list(zip(groups, slots, strict=True))
        if self.roles:
            written = verify_and_write(run, pool, jobs)
        else:
            written = run.runner.map("twins", partial(write_group, self, pool), jobs)
        return join_written(run.output, version, written, self.tables)

    def report(self, run: Run[MultiImageSettings], manifest: Manifest) -> Report:
        return twins_report(run, manifest)

    def reread(self, stored: StoredVersion, signals: Mapping[str, Any]) -> dict[str, Any]:
        from jori.tasks.engine.per_sample import reread_sample  # which workers need not import

        return {} if signals["twin"] else reread_sample(self, stored, signals)

    def forecast(self, forecast: Forecast) -> None:
        """A row's twin is the same at every share that draws it, so a lower share is exact."""
        forecast.allow_only("share")
        undrawn = 0
        for signals in forecast.signals("twin", "luck"):
            is_twin, luck = signals["twin"].to_numpy(), signals["luck"].to_numpy()
            is_drawn = luck < self.settings.share
            undrawn += int((~is_twin & is_drawn & (luck >= forecast.before.share)).sum())
            forecast.add(with_units(signals.filter(~is_twin | is_drawn)))
        if undrawn:
            twins = forecast.reasons["twins"]
            drawn = twins.total()
            failing = Counter({verdict: undrawn * count // drawn for verdict, count in twins.items() if verdict[0]})
            twins += failing + Counter({(None, None): undrawn - failing.total()})
            forecast.unknown.append(
                f"{undrawn:,} more rows would be drawn. Their twins are taken to fail as often as the {drawn:,} so far."
            )

    def drop_dependents(self, tables: dict[str, pa.Table], rejected: pa.Table) -> dict[str, pa.Table]:
        kept = tables["kept"]
        is_gone = pc.is_in(kept["counterpart"], rejected["id"].combine_chunks())
        return tables | {"kept": with_columns(kept, counterpart=pc.if_else(is_gone, None, kept["counterpart"]))}


def _no_images(run: Run[MultiImageSettings], first_group: RowGroup) -> UserError:
    rows = load_rows(run.output, first_group)
    unread = rows.filter(rows["problem"].is_valid())[:1].to_pylist()
    example = "".join(f" Row {row['source_row']} of {row['source_file']}: {row['detail']}" for row in unread)
    return UserError(
        f"No readable row in {run.source.given} has an image. A row gives them in image, images, image_list or "
        f"image_1, image_2 and so on, as bytes or as paths under images.root.{example}"
    )
