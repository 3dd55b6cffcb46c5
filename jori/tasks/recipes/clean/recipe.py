"""Checks, deduplicates and masks a set of captions or conversations, and may score and rewrite what stays."""

import re
import tempfile
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

from jori.infra import storage, versions
from jori.infra.errors import UserError, check_torch
from jori.infra.hashing import fingerprint
from jori.infra.runner import InProcess, Runner
from jori.schemas.clean import CleanSettings
from jori.schemas.lineage import Shard
from jori.schemas.manifest import Manifest, TableTraits
from jori.schemas.tables import REJECTED
from jori.tasks.data.conversations.reader import is_pair
from jori.tasks.data.images.find import ANYWHERE
from jori.tasks.data.images.near_copies import FINGERPRINT_REVISION
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.data.readers.parquet import open_parquet
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine import publish
from jori.tasks.engine.earlier import Earlier, Signed, entries_in, find_earlier, sign_earlier, sign_texts
from jori.tasks.engine.exclude import BenchmarkImages
from jori.tasks.engine.images import with_stored_entries
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.reread import Span, StoredVersion
from jori.tasks.engine.row_groups import RowGroup, group_rows, grouped
from jori.tasks.engine.row_images import check_row_images, store_embedded
from jori.tasks.engine.rules import Rule
from jori.tasks.engine.run import Run, Workspace
from jori.tasks.engine.shards import Measured, Reader, first_records, measure_source, opening_records, peek_at_source
from jori.tasks.engine.tables import TableSpec, Written, file_slots, join_written
from jori.tasks.engine.tune import Forecast
from jori.tasks.engine.user_steps import UserStep
from jori.tasks.recipes.clean.answers import is_file_name, is_refusal, loops, without_thinking
from jori.tasks.recipes.clean.decide import SIGNALS, Group, decide, exclude_benchmarks, find_copies, write_group
from jori.tasks.recipes.clean.earlier import sign_kept
from jori.tasks.recipes.clean.measure import reader
from jori.tasks.recipes.clean.rewrite import rewrite_step
from jori.tasks.recipes.clean.rows import TRAIN_SPLITS, Kind, Layout, Reading, pictures_of, read_rows, split_of
from jori.tasks.recipes.clean.scores import score_steps

_ROWS_PER_GROUP = 50_000
_RULES = (
    ("images.min_side", "shorter_side", "too_small"),
    ("images.max_aspect", "aspect", "extreme_aspect"),
    ("images.min_contrast", "contrast", "blank_image"),
    ("text.min_answer_chars", "answer_chars", "empty_answer"),
    ("text.max_looping_answers", "looping_answers", "loop"),
    ("text.max_refusals", "refusals", "refusal"),
    ("text.max_file_names", "file_names", "file_name"),
    ("text.min_language_score", "language_score", "other_language"),
)


class Clean(Recipe[CleanSettings]):
    name = "clean"
    Settings = CleanSettings
    prompt_folder = Path(__file__).with_name("prompts")
    revisions = {"signals": 3, "images": 1, "copies": 1, "tables": 2}
    stages = dict.fromkeys(("read", "images", "text", "exclude", "dedup", "pii"), "rows")
    layout = Layout()  # until `steps` has looked at the source

    @property
    def tables(self) -> Mapping[str, TableSpec]:
        layout, masked = self.layout, TableTraits(pii_masked=self.settings.pii.enabled)
        # The other tables of a source's OUTPUT do not come along, so neither do the traits that rest on them.
        traits = layout.traits.model_dump(include={"verifiable", "group_by", "test_only"})
        kept = TableSpec(layout.schema, TableTraits(kind=layout.kind, pii_masked=masked.pii_masked, **traits))
        return {"kept": kept, "rejected": TableSpec(REJECTED, masked), "signals": TableSpec(SIGNALS, masked)}

    def rules(self) -> list[Rule]:
        return [self.rule(*rule) for rule in _RULES if self.settings.text.language or rule[1] != "language_score"]

    def check(self, run: Run[CleanSettings]) -> None:
        from jori.tasks.data.text.fasttext_file import check_language

        settings, self.layout = self.settings, _layout_of(run.source, self.settings)
        if settings.text.language:
            check_language("text.language", settings.text.language)
        if settings.scores.image_text_match or settings.scores.classifiers:
            check_torch("Scoring images with a model")
        if settings.rewrite.prompt and self.layout.kind != "conversations":
            raise UserError(f"rewrite is for captions and conversations, and the source holds {self.layout.kind}.")
        peek_at_source(run, self._reader(), even_unchanged=True)

    @staticmethod
    def warm_up() -> None:
        sign_texts(["loads the kernels"])

    def steps(self, run: Run[CleanSettings]) -> Manifest:
        self.layout = _layout_of(run.source, self.settings)
        measured = run.step(measure_source, run, self._reader())
        rows = run.step(group_rows, run, measured, _ROWS_PER_GROUP)
        key_of = partial(self._images_key, run, measured)
        images, rows = run.step(check_row_images, run, measured, rows, True, True, key_of)
        run.warnings[:] = [mask_reference(warning, self.settings.pii.chosen_tokens) for warning in run.warnings]
        if images.embedded:
            run.step(store_embedded, run, measured, rows, partial(pictures_of, self._reading()), True)
        earlier = find_earlier(self, run.output)
        version = publish.version_id(run, self.revisions, images.digest, *earlier.version_inputs)
        if made := versions.finished(run.output, version):
            return made
        groups, signed = run.step(self.compare_images, run.runner, run.workspace, rows, run.benchmarks, earlier)
        written = run.step(self.write, run, version, groups, signed)
        written.entries += entries_in(run.output, signed)
        return run.step(self.seal, run, version, written, measured._replace(shards=images.shards))

    def compare_images(
        self,
        runner: Runner,
        space: Workspace,
        rows: list[RowGroup],
        benchmarks: BenchmarkImages | None,
        earlier: Earlier,
    ) -> tuple[list[Group], list[Signed]]:
        """With the benchmarks', and for dedup with each other and with the earlier rows'."""
        if benchmarks:
            rows = exclude_benchmarks(runner, benchmarks, rows)
        if self.settings.dedup.threshold is None:
            return [Group(group) for group in rows], []
        tokens = self._reading().tokens
        depends_on = self.revisions, tokens, FINGERPRINT_REVISION
        signed = sign_earlier(runner, space.output, space.store, earlier, partial(sign_kept, tokens), depends_on)
        return find_copies(runner, space.output, space.scratch, rows, signed, self.revisions["copies"], space.store)

    def earlier_table(self, manifest: Manifest) -> str | None:
        return "kept" if "kept" in manifest.tables and manifest.traits["kept"].kind in get_args(Kind) else None

    def write(self, run: Run[CleanSettings], version: str, groups: list[Group], earlier: list[Signed]) -> Written:
        decided = decide(run.runner, run.output, run.scratch, groups, earlier, self.settings, self.rules())
        slots = file_slots(run, version, [group.rows.name for group in groups])
        written = run.runner.map("write", partial(write_group, self.layout), groups, decided, slots)
        return join_written(run.output, version, written, self.tables)

    def signals(self) -> list[UserStep]:
        return score_steps(self.settings, self.prompts)

    def rewrite(self) -> UserStep | None:
        return self._rewrite_step

    def reread(self, stored: StoredVersion, signals: Mapping[str, Any]) -> dict[str, Any]:
        record, self.layout = stored.source_record(signals), _layout_of(stored.source, self.settings)
        rows = read_rows(self._reading(), record)
        # A record with several captions gives a row for each, whose id ends in its number.
        return rows[int(re.findall(r"#(\d+)", signals["id"])[-1]) - 1 if len(rows) > 1 else 0].columns

    def marks(self, stored: StoredVersion, signals: Mapping[str, Any], signal: str, text: str) -> list[Span]:
        answer = without_thinking(text)
        counted = {
            "looping_answers": loops(text),
            "refusals": is_refusal(answer),
            "file_names": is_file_name(answer, ""),
        }
        return [(0, len(text))] if counted.get(signal) else []

    def forecast(self, forecast: Forecast) -> None:
        from jori.tasks.evaluation.benchmark_images import read_benchmarks_to_tune  # which workers need not import

        forecast.allow_only(*(setting for setting, _, _ in _RULES), "exclude", "dedup")
        settings, runner, output = self.settings, InProcess(), forecast.output
        with forecast.lineage() as lineage, tempfile.TemporaryDirectory(prefix="jori") as scratch:
            shards = with_stored_entries(output, lineage.shards)
            rows = grouped(runner, output, scratch, shards, _ROWS_PER_GROUP, settings.seed, settings.limit)
            benchmarks = read_benchmarks_to_tune(settings.exclude.benchmarks, output, scratch)
            space = Workspace(output, scratch, scratch)
            groups, signed = self.compare_images(runner, space, rows, benchmarks, find_earlier(self, output))
            for decided in decide(runner, output, scratch, groups, signed, settings, self.rules()):
                forecast.add(decided.signals())

    @cached_property
    def _rewrite_step(self) -> UserStep | None:
        return rewrite_step(self.settings, self.prompts)

    def _reading(self) -> Reading:
        settings = self.settings
        return Reading(self.layout, settings.columns, settings.caption_prompt, settings.pii.chosen_tokens)

    def _reader(self) -> Reader:
        return reader(self._reading(), self.settings.text.language)

    def _images_key(self, run: Run[CleanSettings], measured: Measured, shard: Shard) -> str:
        """Only what decides which images a row has, so that other masking or another language opens none again."""
        files = [(storage.unpinned(file.path), file.stamp) for file in measured.parts[shard.part].files]
        place = shard.chunk, shard.piece, run.chunk_bytes
        return fingerprint(
            self.revisions["signals"],
            files,
            place,
            self.layout.kind,
            self.layout.drops_test_rows,
            self.settings.columns,
        )


def _layout_of(source: Source, settings: CleanSettings) -> Layout:
    """One table holds one kind of rows, so the first file decides between conversations and preference pairs."""
    if source.root != ANYWHERE:
        rows = [record.fields for record in first_records(opening_records(source.parts[0]))]
        objects = [fields for fields in rows if isinstance(fields, dict)]
        kind: Kind = "preferences" if 2 * sum(map(is_pair, objects)) > len(objects) else "conversations"
        has_train_rows = any(split_of(fields) in TRAIN_SPLITS for fields in objects)
        return Layout(kind, drops_test_rows=has_train_rows and not settings.keep_test_rows)
    traits = versions.current(source.given).traits["kept"]
    if traits.kind not in ("conversations", "preferences", "documents"):
        raise UserError(f"The table `kept` of {source.given} holds no captions, conversations or documents.")
    with open_parquet(source.parts[0].files[0]) as parquet:
        return Layout(traits.kind, True, parquet.schema_arrow.remove_metadata(), traits, source.given)
