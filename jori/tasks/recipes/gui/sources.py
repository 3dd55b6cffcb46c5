"""Finds the annotation files in the source, the dataset that each belongs to, and the folders of its screenshots."""

import codecs
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.plurals import count_of
from jori.schemas.gui import Dataset, GuiColumns, GuiSettings
from jori.tasks.data.readers.jsonl import parse_json
from jori.tasks.data.readers.records import Part
from jori.tasks.data.readers.sources import Listing, Source, bundles, is_housekeeping, list_tables, table_parts


class PartSettings(Dataset):
    """The settings of one part, which carries them in its `name`."""

    name: str
    # From a meta file: the folder that its paths start from, and the path of the images.
    meta_root: tuple[str, str] | None = None


class _MetaEntry(NamedTuple):
    """A dataset in ScaleCUA's meta file."""

    name: str
    annotation: storage.File | None
    folder: str  # that its paths start from
    root: str


def settings_of(part: Part) -> PartSettings:
    return PartSettings.model_validate_json(part.name)


def _with_settings(part: Part, dataset: Dataset, name: str, meta_root: tuple[str, str] | None = None) -> Part:
    settings = PartSettings(**dataset.model_dump() | {"name": dataset.name or name, "meta_root": meta_root})
    return part._replace(name=settings.model_dump_json(exclude_defaults=True))


def find_datasets(source: str, output: str, settings: GuiSettings) -> Source:
    listing = list_tables(source, output)
    predictions = set(_prediction_files(output, settings))
    files = [
        file
        for file in listing.files
        if file.path not in predictions and (file.path == listing.given or not is_housekeeping(file.path))
    ]
    datasets = _files_by_dataset(listing._replace(files=files), output, settings)
    taken = {file.path for _, subset in datasets for file in subset.files}
    warnings: list[str] = []
    if left_out := [file for file in files if file.path not in taken]:
        warnings.append(f"Left out {listing.some(left_out)}: no dataset's `files` names them.")

    parts: list[Part] = []
    tables: list[tuple[Dataset, Part]] = []
    for dataset, subset in datasets:
        whole_files = _whole_files(subset.files, dataset)
        parts += _whole_file_bundles(subset, dataset, whole_files)
        others = [file for file in subset.files if file not in whole_files]
        tables += [(dataset, part) for part in table_parts(subset._replace(files=sorted(others)))]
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


def _files_by_dataset(listing: Listing, output: str, settings: GuiSettings) -> list[tuple[Dataset, Listing]]:
    """Each dataset's settings, with its files."""
    if not settings.datasets and not settings.dataset.files:
        return [(settings.dataset, listing)]
    datasets = []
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
        dataset = Dataset(**settings.dataset.model_dump() | entry.model_dump(exclude_defaults=True))
        datasets.append((dataset, listing._replace(files=files)))
    return datasets


def _whole_file_bundles(listing: Listing, dataset: Dataset, layouts: Mapping[storage.File, str]) -> Iterator[Part]:
    """The files of one layout form a dataset, which is named after it."""
    for layout in sorted(set(layouts.values())):
        named = {listing.name(file): file for file in sorted(layouts) if layouts[file] == layout}
        of_layout = dataset.model_copy(update={"layout": layout})
        name = "episodes" if layout == "jori" else layout
        yield from (_with_settings(part, of_layout, name) for part in bundles("json_lists", named))


def _table_datasets(
    listing: Listing, tables: list[tuple[Dataset, Part]], taken: set[str], warnings: list[str]
) -> list[Part]:
    """A meta file is not data. It names files of the source, and brings in those beyond it."""
    metas = storage.overlapped(listing.root, _read_meta, [part for _, part in tables])
    data = [table for table, meta in zip(tables, metas, strict=True) if not meta]
    meta_entries: dict[str, _MetaEntry] = {}
    for (dataset, part), meta in zip(tables, metas, strict=True):
        absent = [entry.name for entry in meta if not entry.annotation]
        if absent:
            datasets = count_of(len(absent), "datasets")
            lack = f"{part.names[0]} names {datasets} whose annotations are not there, such as {absent[0]}."
            if len(absent) == len(meta) and not data:
                raise UserError(lack)
            warnings.append(lack)
        for entry in meta:
            if (
                (file := entry.annotation)
                and meta_entries.setdefault(file.path, entry) is entry
                and file.path not in taken
            ):
                beyond = listing._replace(root=file.path.rpartition("/")[0], files=[file])
                name = file.path.removeprefix(f"{listing.root}/")
                data += [(dataset, found._replace(names=(name,))) for found in table_parts(beyond)]

    names = _dataset_names(listing.root, [part.files[0].path for _, part in data])
    parts = []
    for dataset, part in data:
        if found := meta_entries.get(part.files[0].path):
            layout = "scalecua" if dataset.layout == "auto" else dataset.layout
            parts.append(_with_settings(part, dataset.model_copy(update={"layout": layout}), found.name, found[2:]))
        else:
            parts.append(_with_settings(part, dataset, names[part.files[0].path]))
    return parts


_ENDINGS = re.compile(r"\.\w+(\.(gz|zst|zstd|bz2|xz))?$", re.IGNORECASE)
_SHARD = re.compile(r"(^|[-_.])((part|shard|chunk)[-_.]?)?\d{1,6}([-_]of[-_]\d+(-[0-9a-f]{6,})?)?$", re.IGNORECASE)


def stem_of(path: str) -> str:
    """Without its shard's number. A file that has no other name takes its folder's."""
    file = PurePosixPath(path)
    return _SHARD.sub("", _ENDINGS.sub("", file.name)) or file.parent.name


def _dataset_names(root: str, paths: Sequence[str]) -> dict[str, str]:
    """Files with one stem in several folders are told apart by the folder."""
    folders = defaultdict(set)
    for path in paths:
        folders[stem_of(path)].add(path.rpartition("/")[0])
    names = {}
    for path in paths:
        stem, folder = stem_of(path), path.removeprefix(f"{root}/").rpartition("/")[0]
        names[path] = f"{folder}/{stem}" if folder and len(folders[stem]) > 1 else stem
    return names


_SNIFFED_BYTES, _SNIFFED_FILES, _MAX_ELEMENT_BYTES = 4096, 8, 16 << 20
_OF_ANOTHER_LAYOUT = re.compile(rb'(instructions?|conversations|messages|prompt_to_evaluate|img_filename)"\s*:')
_KEY = re.compile(rb'"(\w+)"\s*:')
_SPREAD_OBJECT = re.compile(rb"\{[ \t\r]*\n")
# A field near the start of a file that is one episode, and its layout.
_EPISODE_KEYS = {b"traj": "agentnet", b"user_task_description": "agentnet", b"device_info": "gui-odyssey"}
_EPISODE_KEYS |= {b"step_instructions": "androidcontrol", b"goal": "jori"}


def _whole_files(files: Sequence[storage.File], dataset: Dataset) -> dict[storage.File, str]:
    """The files that are one record each, such as a screenshot's elements or an episode, with their layouts.

    There are tens of thousands, so a few stand for their folder where they agree.
    """
    small = sorted(
        (file for file in files if file.path.lower().endswith(".json") and file.size <= _MAX_ELEMENT_BYTES), key=_folder
    )
    folders = [list(group) for _, group in itertools.groupby(small, _folder)]
    sniff = partial(_layout_of_whole_file, dataset)
    samples = [file for folder in folders for file in folder[:: max(len(folder) // _SNIFFED_FILES, 1)]]
    sniffed = dict(zip(samples, storage.overlapped(samples[0].path, sniff, samples), strict=True)) if samples else {}
    found: dict[storage.File, str | None] = {}
    for folder in folders:
        verdicts = {sniffed.get(file) for file in folder} - {None}
        if len(verdicts) == 1:
            found |= dict.fromkeys(folder, verdicts.pop())
        elif verdicts:
            found |= zip(folder, storage.overlapped(folder[0].path, sniff, folder), strict=True)
    return {file: layout for file, layout in found.items() if layout}


def _folder(file: storage.File) -> str:
    return file.path.rpartition("/")[0]


def _layout_of_whole_file(dataset: Dataset, file: storage.File) -> str | None:
    """Empty for a table of rows, and None for an empty file, which could be anything."""
    opening = storage.read(file.path, 0, _SNIFFED_BYTES).removeprefix(codecs.BOM_UTF8).lstrip() if file.size else b""
    if not opening.strip(b"[] \t\r\n"):
        return None
    keys = set(_KEY.findall(opening))
    is_mapped = dataset.columns != GuiColumns()
    layout = ""
    if opening.startswith(b"["):
        if keys >= {b"bbox", b"text"} and not _OF_ANOTHER_LAYOUT.search(opening):
            layout = "groundcua"
        elif keys >= {b"episode_id", b"episode_length", b"step_id"}:
            layout = "aitz"
        layout = "" if is_mapped else layout
    elif _SPREAD_OBJECT.match(opening) or (
        opening.startswith(b"{") and b"device_info" in keys and b"\n{" not in opening
    ):
        layout = "jori" if is_mapped else next((name for key, name in _EPISODE_KEYS.items() if key in keys), "")
    return layout if dataset.layout in ("auto", layout) else ""


_MAX_META_BYTES = 4 << 20


def _read_meta(part: Part) -> list[_MetaEntry]:
    """ScaleCUA's meta file names each dataset with its annotations and the root of its images. Others give nothing."""
    file = part.files[0]
    if part.kind != "jsonl" or not file.path.lower().endswith(".json") or file.size > _MAX_META_BYTES:
        return []
    entries = parse_json(storage.read(file.path).removeprefix(codecs.BOM_UTF8))
    datasets = []
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        match entry:
            case {"annotation": str(annotation), "root": str(root)}:
                datasets.append(_locate_entry(file.path, name, annotation, root))
    return datasets


def _locate_entry(meta: str, name: str, annotation: str, root: str) -> _MetaEntry:
    """Its trainer resolves paths from where it is started: beside the meta file, or a folder up."""
    beside = meta.rpartition("/")[0]
    for folder in (beside, beside.rpartition("/")[0]):
        is_above_the_store = re.fullmatch(r"\w+:/|hf://datasets/[^/]+", folder)
        if not is_above_the_store and (file := storage.stat(storage.absolute(storage.resolve(folder, annotation)))):
            return _MetaEntry(name, file, folder, root)
    return _MetaEntry(name, None, beside, root)


_LEVEL = re.compile(r"(-l[123]|_fix|_conversations)$")
_ANNOTATION_FOLDER = re.compile(r"((?:\w+://)?[^/]*/.*[^/])/(data|datasets|annotations?|instruction_tuning)(/|$)")
# Where the archives of Aguvis and Jedi unpack, if not under the name of their annotations.
_PUBLISHED = {
    "guienv": "guienvs",
    "seeclick": "seeclick/seeclick_web_imgs",
    "seeclick_mi": "seeclick/seeclick_web_imgs",
    "aitw": "aitw-v1",
    "guide": "guide-v2",
    "guiact-web-multi": "guiact-web-multi-v2",
    "component_final_1.5m_cleaned_split": "final_1.5m",
    "component_library_snap_icon_data_grounding": "component_library_snap_icon_data",
    "icon_v0222_grounding": "icons_v0222",
    "training_data_icon_conversations-images_grounded_merged": "icons_v0122",
    "ethercalc_v1": "ethercalc_data",
    "doc_data_new": "doc_images",
    "doc_scroll_data_new": "doc_scroll",
    "os_layout_v1_grounding": "os_layout_data",
}


def roots_under(folder: str, stem: str) -> list[str]:
    name = _LEVEL.sub("", stem)
    names = dict.fromkeys([stem, name, _PUBLISHED.get(name, name)])
    named = [below for name in names for below in (f"{name}/images", name, f"images/{name}")]
    return [folder, *(f"{folder}/{below}" for below in (*named, "images", "screenshots"))]


def likely_roots(source_root: str, folder: str, stem: str) -> Iterator[str]:
    """From the annotations' folder up to the source's, and then the `images` beside a folder such as `data`."""
    while folder and f"{folder}/".startswith(f"{source_root}/"):
        yield from roots_under(folder, stem)
        folder = folder.rpartition("/")[0]
    if above := _ANNOTATION_FOLDER.match(source_root):
        yield from (root for root in roots_under(above[1], stem) if root.startswith(f"{above[1]}/images"))
        if above.end(2) == len(source_root):
            yield above[1]
