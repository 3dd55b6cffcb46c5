"""From --source and `benchmarks` to the files to read."""

import re
from typing import NamedTuple

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.schemas.benchmarks import Benchmark
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.manifest import Manifest, TableTraits
from jori.tasks.data.readers.formats import PACKED, format_of
from jori.tasks.data.readers.records import Part
from jori.tasks.data.readers.sources import Source, list_source, table_parts
from jori.tasks.evaluation.layouts import FILE_LAYOUTS
from jori.tasks.training.data.plan import trainable_tables

_DELIMITED = re.compile(rf"\.[ct]sv({PACKED})?$", re.IGNORECASE)
_UNREAD = re.compile(r"\.(xlsx?|arrow|avro|orc|tfrecord)$", re.IGNORECASE)
_KNOWN_FILES = ".jsonl, .json, .tsv and .csv (also with .gz, .zst, .bz2 or .xz) and .parquet"
_READING = {"layout", "image_root", "space", "box", "columns", "first_option", "translate", "translations"}


class Input(NamedTuple):
    given: Benchmark  # with absolute paths, and for an OUTPUT its layout
    found: Source
    version: str | None = None  # of an OUTPUT


def list_inputs(source: str, output: str, settings: EvaluateSettings) -> list[Input]:
    """--source counts once, even if `benchmarks` has it too."""
    listed = list(settings.benchmarks)
    if storage.absolute(source) not in [storage.absolute(benchmark.source) for benchmark in listed]:
        listed.insert(0, Benchmark(source=source, **settings.model_dump(include=_READING)))
    return [find_input(benchmark, output, settings) for benchmark in listed]


def find_benchmarks(source: str, output: str, settings: EvaluateSettings) -> Source:
    inputs = list_inputs(source, output, settings)
    parts = [
        part._replace(names=(f"{storage.unpinned(benchmark.found.root)}/{part.names[0]}",)) if place else part
        for place, benchmark in enumerate(inputs)
        for part in benchmark.found.parts
    ]
    warnings = tuple(warning for benchmark in inputs for warning in benchmark.found.warnings)
    return Source(storage.absolute(source), inputs[0].found.root, parts, warnings)


def find_input(given: Benchmark, output: str, settings: EvaluateSettings) -> Input:
    source = storage.absolute(given.source)
    root = given.image_root and storage.absolute(given.image_root)
    given = given.model_copy(update={"source": source, "image_root": root})
    if manifest := versions.manifest_if_output(source):
        return _output(given, manifest, settings.pages.unreviewed)
    if given.layout and given.layout not in FILE_LAYOUTS:
        raise UserError(f"layout={given.layout} is for the OUTPUT of a jori flow, and {source} is none.")
    return Input(given, find_files(source, output))


def find_files(source: str, output: str) -> Source:
    """A TSV or CSV beside JSON or Parquet is left out: it is a second copy of the benchmark, or someone's results."""

    def is_table(name: str) -> bool:
        return format_of(name) in ("jsonl", "parquet") or bool(_DELIMITED.search(name))

    listing = list_source(source, output, is_table, _UNREAD, _KNOWN_FILES)
    delimited = [file for file in listing.files if _DELIMITED.search(file.path)]
    if parts := table_parts(listing):
        left_out = f"Left out {listing.some(delimited)}. To read such files instead, name them with a glob."
        return listing.source(parts, [left_out] * bool(delimited))
    if not delimited:
        raise listing.nothing_to_read()
    return listing.source([Part("delimited", (listing.name(file),), (file,)) for file in delimited], [])


def output_layouts(manifest: Manifest) -> list[str]:
    """The ways in which an OUTPUT can be scored, the usual one first."""
    questions = manifest.traits.get("kept", TableTraits()).evaluation_layout
    return [*filter(None, [questions]), *["loss"] * bool(trainable_tables("sft", manifest.traits))]


def scored_table(manifest: Manifest, layout: str, unreviewed: bool) -> str:
    """A benchmark that people review has all its drafts in `items`, and the accepted ones in `kept`."""
    if layout == "loss":
        return trainable_tables("sft", manifest.traits)[0]
    return "items" if unreviewed and manifest.traits.get("items", TableTraits()).evaluation_layout else "kept"


def _output(given: Benchmark, manifest: Manifest, unreviewed: bool) -> Input:
    source, layouts = given.source, output_layouts(manifest)
    if not layouts:
        raise UserError(f"{source} is the output of `{manifest.flow}`, which holds nothing to score a model on.")
    if given.layout and given.layout not in layouts:
        raise UserError(f"{source} is the output of `{manifest.flow}`, so its layout is {' or '.join(layouts)}.")
    layout = given.layout or layouts[0]
    table = scored_table(manifest, layout, unreviewed)
    if not manifest.tables[table].rows:
        is_unreviewed = table != scored_table(manifest, layout, unreviewed=True)
        advice = " Review its items with `jori review`, or set pages.unreviewed=true." * is_unreviewed
        raise UserError(f"The table `{table}` of {source} is empty.{advice}")
    parts = []
    for name in manifest.tables[table].files:
        if not (file := storage.stat(f"{source}/{name}")):
            raise UserError(f"{source}/{name} has gone. Run the {manifest.flow} flow again.")
        parts.append(Part("parquet", (name.split("/", 2)[2],), (file,)))  # a name that the next version has too
    given = given.model_copy(update={"layout": layout})
    return Input(given, Source(source, source, parts), manifest.version)
