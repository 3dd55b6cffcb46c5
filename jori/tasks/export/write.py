"""Exports one table of the current version as a folder that needs nothing outside itself."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.locks import version_lease
from jori.infra.runner import Runner
from jori.tasks.data.coordinates.conventions import Convention
from jori.tasks.export.card import dataset_card, trial_notice
from jori.tasks.export.folder import CARD, DATA, check_folder, commit_export, is_within, staging_in
from jori.tasks.export.formats import check_format, choose_layout, convention_for
from jori.tasks.export.privacy import row_scrubber
from jori.tasks.export.shards import plan_shards, write_shard
from jori.tasks.export.table import Table, find_table

if TYPE_CHECKING:
    from jori.tasks.export.hub import Target

SHARD_BYTES = 128 << 20


class Export(NamedTuple):
    output: str
    format: str
    to: str
    table: Table
    convention: Convention | None
    hub: "Target | None" = None

    @property
    def size(self) -> int:
        """The table's bytes, which leave out images."""
        return sum(file.size for file in self.table.files)


class Exported(NamedTuple):
    rows: int
    images: int  # an image counts each time that a row uses it
    files: int  # shards
    warnings: list[str]


def export_table(
    runner_for: Callable[[int], AbstractContextManager[Runner]],
    output: str,
    format: str,
    to: str,
    table: str = "kept",
    coordinates: str | None = None,
    max_pixels: int | None = None,
    public: bool = False,
) -> Exported:
    """`runner_for` takes the table's size in bytes."""
    with version_lease(output):  # before the version is chosen, since a run may replace it at any time
        export = prepare_export(output, format, to, table, coordinates, max_pixels, public)
        with runner_for(export.size) as runner:
            return write_export(runner, export)


def prepare_export(
    output: str,
    format: str,
    to: str,
    table: str = "kept",
    coordinates: str | None = None,
    max_pixels: int | None = None,
    public: bool = False,
) -> Export:
    """Raises for each mistake that shows without reading rows. Writes nothing."""
    found = find_table(output, table)
    check_format(format, found)
    export = Export(output, format, to, found, convention_for(found, format, coordinates, max_pixels))
    if storage.is_on_hub(to):
        from jori.tasks.export.hub import check_target

        return export._replace(hub=check_target(to, public))
    if public:
        raise UserError("--public is for an export to hf://datasets/OWNER/NAME.")
    check_folder(output, found.manifest.source, to)
    return export


def write_export(runner: Runner, export: Export) -> Exported:
    if not export.hub:
        return _write_folder(runner, export)
    from jori.tasks.export import hub

    with hub.scratch_folder(export.output) as folder:
        exported = _write_folder(runner, export._replace(to=folder), hub.refuse_many_files)
        message = f"Export {export.table.name} of version {export.table.manifest.version} as {export.format} with jori"
        warnings = hub.upload(folder, export.hub, message)
    return exported._replace(warnings=exported.warnings + warnings)


def _write_folder(runner: Runner, export: Export, check_file_count: Callable[[int], None] | None = None) -> Exported:
    output, format, to, found, convention, _ = export
    shards = plan_shards(runner, output, found, to, SHARD_BYTES)
    rows_with_images = sum(piece.rows_with_images for shard in shards for piece in shard)
    layout = choose_layout(format, found, rows_with_images, convention)
    if check_file_count and layout.container.images_beside:
        check_file_count(rows_with_images)

    with staging_in(runner, to) as (staging, confirm_lock):
        write = partial(
            write_shard, output, found.kind, row_scrubber(output, found), layout, convention, staging, SHARD_BYTES
        )
        written = runner.map("export", write, range(len(shards)), shards)

        rows, images = sum(shard.rows for shard in written), sum(shard.images for shard in written)
        left_out = sum((shard.left_out for shard in written), Counter[str]())
        examples = {what: example for shard in reversed(written) for what, example in shard.examples.items()}
        warnings = [f"Left out {what}: {count:,}, such as {examples[what]}." for what, count in left_out.items()]
        if not rows:
            raise UserError(" ".join([f"No row of the table {found.name} can be exported as {format}.", *warnings]))

        digests = {label: digest for shard in written for label, digest in shard.staged.items()}
        ending = f"of-{len(digests):05}.{layout.container.extension}"
        names = {f"{DATA}/{found.split}-{number:05}-{ending}": label for number, label in enumerate(digests)}
        card = dataset_card(found, format, layout, convention, fingerprint(digests), rows, images, left_out)
        commit_export(runner, staging, confirm_lock, names, {**layout.extra_files, CARD: card.encode()})

    if found.manifest.is_trial:
        warnings.append(f"{trial_notice(found.manifest)} Run the flow without limit, and export again.")
    if is_within(to, found.manifest.source) and not is_within(to, output):
        warnings.append(f"{to} is inside the source, so the next run may read this export as input.")
    return Exported(rows, images, len(names), warnings)
