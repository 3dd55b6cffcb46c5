"""From --source to the annotation files, and the dataset that each belongs to."""

from collections.abc import Iterator
from contextlib import suppress

from jori.infra import storage
from jori.infra.errors import UserError
from jori.schemas.gui import Dataset, GuiSettings
from jori.tasks.data.readers.records import Part
from jori.tasks.data.readers.sources import Listing, Source, bundles, is_housekeeping, list_tables, table_parts
from jori.tasks.recipes.gui.layouts.groundcua import element_files
from jori.tasks.recipes.gui.layouts.names import dataset_names
from jori.tasks.recipes.gui.layouts.scalecua_meta import Described, read_meta


class Claim(Dataset):
    """The settings of one part, which carries them in its `name`."""

    name: str
    # From a meta file: the folder that its paths start from, and the path of the images.
    described_root: tuple[str, str] | None = None


def claim_of(part: Part) -> Claim:
    return Claim.model_validate_json(part.name)


def _claimed(part: Part, dataset: Dataset, name: str, described_root: tuple[str, str] | None = None) -> Part:
    claim = Claim(**dataset.model_dump() | {"name": dataset.name or name, "described_root": described_root})
    return part._replace(name=claim.model_dump_json(exclude_defaults=True))


def find_datasets(source: str, output: str, settings: GuiSettings) -> Source:
    listing = list_tables(source, output)
    predictions = set(_prediction_files(output, settings))
    files = [
        file
        for file in listing.files
        if file.path not in predictions and (file.path == listing.given or not is_housekeeping(file.path))
    ]
    shares = _shares(listing._replace(files=files), output, settings)
    taken = {file.path for _, share in shares for file in share.files}
    warnings: list[str] = []
    if unclaimed := [file for file in files if file.path not in taken]:
        warnings.append(f"Left out {listing.some(unclaimed)}: no dataset's `files` names them.")

    parts: list[Part] = []
    tables: list[tuple[Dataset, Part]] = []
    for dataset, share in shares:
        elements = element_files(share.files) if dataset.layout in ("auto", "groundcua") else []
        parts += _element_bundles(share._replace(files=elements), dataset)
        tables += [(dataset, part) for part in table_parts(share._replace(files=sorted({*share.files} - {*elements})))]
    parts += _table_datasets(listing, tables, taken | predictions, warnings)
    if not parts:
        raise UserError(
            f"The source {listing.given} has no annotations, apart from predictions and housekeeping files."
        )
    return listing.source(sorted(parts, key=lambda part: part.names), warnings)


def _prediction_files(output: str, settings: GuiSettings) -> Iterator[str]:
    for verifier in (settings.models.first, settings.models.second):
        if verifier.predictions:
            with suppress(UserError):  # it is for the cross-check to say that they are missing
                yield from (file.path for file in list_tables(verifier.predictions, output).files)


def _shares(listing: Listing, output: str, settings: GuiSettings) -> list[tuple[Dataset, Listing]]:
    """Each dataset's settings, with its files."""
    if not settings.datasets and not settings.dataset.files:
        return [(settings.dataset, listing)]
    shares = []
    owners: dict[str, str] = {}
    for number, entry in enumerate(settings.datasets or [settings.dataset]):
        setting = f"datasets[{number}].files" if settings.datasets else "dataset.files"
        if not entry.files:
            raise UserError(f"Set {setting} to a file, folder or glob below the source.")
        matches: set[str] = set()
        with suppress(UserError):
            matches = {file.path for file in list_tables(storage.resolve(listing.root, entry.files), output).files}
        if not (files := [file for file in listing.files if file.path in matches]):
            raise UserError(f"{setting} is {entry.files}, which matches no annotation file in {listing.given}.")
        for file in files:
            if owners.setdefault(file.path, setting) != setting:
                raise UserError(f"{listing.name(file)} is named by both {owners[file.path]} and {setting}.")
        dataset = settings.dataset.model_copy(update=entry.model_dump(exclude_defaults=True))
        shares.append((dataset, listing._replace(files=files)))
    return shares


def _element_bundles(listing: Listing, dataset: Dataset) -> Iterator[Part]:
    named = {listing.name(file): file for file in listing.files}
    return (_claimed(part, dataset, "groundcua") for part in bundles("json_lists", named))


def _table_datasets(
    listing: Listing, tables: list[tuple[Dataset, Part]], taken: set[str], warnings: list[str]
) -> list[Part]:
    """A meta file is not data. It names files of the source, and brings in those beyond it."""
    metas = storage.overlapped(listing.root, read_meta, [part for _, part in tables])
    data = [table for table, meta in zip(tables, metas, strict=True) if not meta]
    described: dict[str, Described] = {}
    for (dataset, part), meta in zip(tables, metas, strict=True):
        absent = [entry.name for entry in meta if not entry.annotation]
        if absent:
            lack = f"{part.names[0]} names {len(absent)} datasets whose annotations are not there, such as {absent[0]}."
            if len(absent) == len(meta) and not data:
                raise UserError(lack)
            warnings.append(lack)
        for entry in meta:
            if (
                (file := entry.annotation)
                and described.setdefault(file.path, entry) is entry
                and file.path not in taken
            ):
                own = listing._replace(root=file.path.rpartition("/")[0], files=[file])
                name = file.path.removeprefix(f"{listing.root}/")
                data += [(dataset, found._replace(names=(name,))) for found in table_parts(own)]

    names = dataset_names(listing.root, [part.files[0].path for _, part in data])
    parts = []
    for dataset, part in data:
        if found := described.get(part.files[0].path):
            layout = "scalecua" if dataset.layout == "auto" else dataset.layout
            parts.append(_claimed(part, dataset.model_copy(update={"layout": layout}), found.name, found[2:]))
        else:
            parts.append(_claimed(part, dataset, names[part.files[0].path]))
    return parts
