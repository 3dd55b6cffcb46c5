"""Filters, deduplicates and masks interleaved image-text documents."""

import tempfile
from collections.abc import Mapping
from functools import partial
from typing import Any

import pyarrow.compute as pc

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.infra.plurals import count_of
from jori.infra.runner import InProcess
from jori.schemas.interleaved import InterleavedSettings
from jori.schemas.manifest import Manifest, TableTraits
from jori.schemas.tables import DOCUMENTS, MASKED, REJECTED, VERDICT
from jori.tasks.data.documents import read_document
from jori.tasks.data.images.find import locate_files
from jori.tasks.data.images.remote import is_url
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.data.readers.formats import WARC_KINDS
from jori.tasks.data.readers.sources import Source, find_source
from jori.tasks.engine.earlier import entries_in, find_earlier, sign_earlier
from jori.tasks.engine.images import CheckedImages, check_images, explain, with_stored_entries
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.reread import Span, StoredVersion
from jori.tasks.engine.row_groups import grouped
from jori.tasks.engine.row_images import store_embedded
from jori.tasks.engine.rules import Rule
from jori.tasks.engine.run import Run, Workspace
from jori.tasks.engine.shards import ROWS_PER_TASK, Measured, measure_source, peek_at_source
from jori.tasks.engine.source_tables import write_from_source
from jori.tasks.engine.tables import TableSpec
from jori.tasks.engine.tune import Forecast, refuse_changes
from jori.tasks.recipes.interleaved.blocklists import Blocklists, list_files, load_blocklists
from jori.tasks.recipes.interleaved.decide import all_rules, decide, text_rules
from jori.tasks.recipes.interleaved.measure import judged_text, measuring, reader, sign_kept
from jori.tasks.recipes.interleaved.write import build_tables, image_sources, masked_whole

_STAGES = ("read", "language", "blocklist", "repetition", "quality", "sentences", "lines", "images", "dedup", "pii")
_OR_GO_WITHOUT = "To keep documents without images, add --set images.min_images=0."


class Interleaved(Recipe[InterleavedSettings]):
    name = "interleaved"
    Settings = InterleavedSettings
    revisions = {"signals": 2, "images": 1, "tables": 1}
    excludes_after = "images"
    tables = {
        "kept": TableSpec(DOCUMENTS.with_metadata(MASKED), TableTraits(kind="documents", pii_masked=True)),
        "rejected": TableSpec(REJECTED, TableTraits(pii_masked=True)),
        "signals": TableSpec(VERDICT, TableTraits(pii_masked=True)),  # followed by a column per signal
    }

    @property
    def stages(self) -> dict[str, str]:
        has_lists = self.settings.blocklist.urls or self.settings.blocklist.words
        return {stage: "documents" for stage in _STAGES if has_lists or stage != "blocklist"}

    def rules(self) -> list[Rule]:
        return all_rules(self.settings)

    def find(self, source: str, output: str) -> Source:
        found, language = find_source(source, output), self.settings.language
        wanted = language.code if language.prefilter and language.min_score else None
        parts = [part._replace(language=wanted) if part.kind in WARC_KINDS else part for part in found.parts]
        return found._replace(parts=parts)

    def check(self, run: Run[InterleavedSettings]) -> None:
        from jori.tasks.data.text.fasttext_file import check_language

        check_language("language.code", self.settings.language.code)
        list_files(self.settings.blocklist)
        remapped = run.head is not None and run.head.manifest.settings["columns"] != self.settings.columns.model_dump()
        peek_at_source(run, reader(self.settings), even_unchanged=remapped)

    @staticmethod
    def warm_up() -> None:
        reader(InterleavedSettings()).measure(iter(()))

    def steps(self, run: Run[InterleavedSettings]) -> Manifest:
        lists = load_blocklists(run, self.settings.blocklist)
        measured = run.step(measure_source, run, reader(self.settings, lists))
        images = run.step(self.check_images, run, measured)
        earlier = find_earlier(self, run.output)
        version = self.version_id(run, images.digest, *lists.entries, *earlier.version_inputs)
        made = versions.finished(run.output, version)
        # Only writing can bring back an embedded image that has gone from OUTPUT.
        if made and not images.embedded:
            return made
        measured, tokens = measured._replace(shards=images.shards), self.settings.pii.tokens.model_dump()
        signed = sign_earlier(run.runner, run.output, run.output, earlier, sign_kept, self.revisions)
        # Pixels are compared before any row is written.
        if images.embedded and (run.benchmarks or self.settings.images.near_copies):
            groups = grouped(run.runner, run.output, run.scratch, measured.shards, ROWS_PER_TASK, 0, None)
            run.step(store_embedded, run, measured, groups, partial(image_sources, self.settings.columns))
        decided = run.step(decide, run.runner, run.workspace, measured.shards, self.settings, signed, run.benchmarks)
        build, depends_on = partial(build_tables, run.output, self.settings.columns, tokens), (self.revisions, tokens)
        written = run.step(write_from_source, run, version, measured, decided, self.tables, build, depends_on)
        written.entries += entries_in(run.output, signed) + lists.entries
        return made or run.step(self.seal, run, version, written, measured)

    def check_images(self, run: Run[InterleavedSettings], measured: Measured) -> CheckedImages:
        settings = self.settings.images
        crawled = any(part.kind in WARC_KINDS for part in run.source.parts)  # all its pages may be unparsed
        if settings.min_images and not crawled and not any(shard.images for shard in measured.shards):
            raise UserError(
                f"No document in {run.source.given} names an image. If a field holds them, name it with "
                f"--set columns.images=FIELD. {_OR_GO_WITHOUT}"
            )
        checked = check_images(run, measured, text_rules(self.settings), settings, private=True)
        causes = [cause for cause, _ in checked.unfound.most_common()]
        if settings.min_images and causes and not checked.found:
            example = checked.examples[causes[0]]
            raise UserError(f"No image was found: {explain(causes[0], checked)} One is {example!r}. {_OR_GO_WITHOUT}")
        run.warnings += [explain(cause, checked) for cause in causes]
        # These are the last warnings that name a file.
        run.warnings[:] = [mask_reference(warning, self.settings.pii.tokens.model_dump()) for warning in run.warnings]
        return checked

    def earlier_table(self, manifest: Manifest) -> str | None:
        return "kept" if "kept" in manifest.tables and manifest.traits["kept"].kind == "documents" else None

    def reread(self, stored: StoredVersion, signals: Mapping[str, Any]) -> dict[str, Any]:
        fields = stored.source_record(signals).fields
        assert isinstance(fields, dict)
        return masked_whole(read_document(fields, self.settings.columns), self.settings.pii.tokens.model_dump())

    def unopened_images(self, stored: StoredVersion, signals: Mapping[str, Any]) -> list[str | bytes | None]:
        """Files are looked for under the run's root, and nothing is downloaded."""
        sources, root = image_sources(self.settings.columns, stored.source_record(signals)), self.settings.images.root
        references = {source for source in sources if isinstance(source, str) and source and not is_url(source)}
        located = locate_files(storage.absolute(root) if root else stored.source.root, references)
        paths = {reference: file.path for reference, file in located.items() if isinstance(file, storage.File)}
        return [source if isinstance(source, bytes) else paths.get(source) for source in sources]

    def marks(self, stored: StoredVersion, signals: Mapping[str, Any], signal: str, text: str) -> list[Span]:
        from jori.tasks.recipes.interleaved.marks import find_marks  # Numba takes a while to import

        def count_blocked(texts: list[str]) -> Any:
            *_, words = (name for name in stored.lineage.entries if name.startswith("cache/lists/"))
            return Blocklists(stored.output, None, words).measure([], texts)["blocked_words"]

        return find_marks(signal, text, judged_text(signals["source_file"], text), self.settings, count_blocked)

    def forecast(self, forecast: Forecast) -> None:
        from jori.tasks.evaluation.benchmark_images import read_benchmarks_to_tune  # which workers need not import

        refuse_changes(_measured_by(forecast.before), _measured_by(self.settings))
        unopened = kept_unopened = unparsed = 0
        with forecast.lineage() as lineage, tempfile.TemporaryDirectory(prefix="jori") as scratch:
            shards = with_stored_entries(forecast.output, lineage.shards)
            earlier = find_earlier(self, forecast.output)
            signed = sign_earlier(InProcess(), forecast.output, scratch, earlier, sign_kept, self.revisions)
            benchmarks = read_benchmarks_to_tune(self.settings.exclude.benchmarks, forecast.output, scratch)
            space = Workspace(forecast.output, scratch, scratch)
            for decided in decide(InProcess(), space, shards, self.settings, signed, benchmarks):
                forecast.add(signals := decided.signals())
                unparsed += signals["words"].null_count - signals["language_score"].null_count
                stages = signals["stage"].filter(signals["usable_images"].is_null())
                kept_unopened += stages.null_count
                unopened += stages.null_count + len(stages.filter(pc.equal(stages, "dedup")))
        if bool(forecast.before.dedup.against) != bool(self.settings.dedup.against):
            forecast.unknown.append(
                "A run compares masked text if dedup.against is set, and unmasked text if not. This version's "
                "signatures are of the other kind, so documents with much personal data may fare differently."
            )
        if unparsed and not (self.settings.language.prefilter and self.settings.language.min_score):
            forecast.unknown.append(
                f"A run would now parse {count_of(unparsed, 'pages')} left unparsed for being in another language. "
                "Such pages are counted as if they had no text rule to fail and no image."
            )
        if unopened and self.settings.images.min_images:
            forecast.unknown.append(
                f"{count_of(unopened, 'documents')} would now pass on text, with images that have never been opened. "
                f"Such documents are counted as passing the images stage, and {kept_unopened:,} as kept."
            )


def _measured_by(settings: InterleavedSettings) -> dict[str, object]:
    finding = settings.images.model_dump(include={"root", "download", "download_max_mb", "allow_private_hosts"})
    lists = {"blocklist.urls": settings.blocklist.urls, "blocklist.words": settings.blocklist.words}
    return {"preset": settings.preset, **measuring(settings)._asdict(), **finding, **lists}
