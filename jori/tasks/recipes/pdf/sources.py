"""From --source to documents: PDFs, multi-page TIFFs and sets of page images, or WARCs and lists that have PDFs."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import re2

from jori.infra import storage
from jori.infra.errors import UserError
from jori.schemas.pdf import DocumentSettings
from jori.tasks.data.pdf.render import has_several_pages
from jori.tasks.data.pdf.url_lists import LIST_FILE, read_list
from jori.tasks.data.readers.formats import WARC, format_of
from jori.tasks.data.readers.records import Part
from jori.tasks.data.readers.sources import Listing, Source, is_housekeeping, list_source, reader_of

_LAST_NUMBER = re.compile(r"(.*?)(\d+)\D*", re.DOTALL)
_FIRST_NUMBER = re.compile(r"(\D*)(\d+)")
_PAGE_TOTAL = re.compile(r"(?<=\d)[ _-]*of[ _-]*\d+\W*$", re.IGNORECASE)
_PAGE_WORD = re.compile(r"([ _.-]+(pages?|pg|p|페이지))?[ _.(\[#-]*$", re.IGNORECASE)
_TIME_TAKEN = re.compile(r"(19|20)\d\d\D?[01]\d\D?[0-3]\d\D*\d\d?\D?\d\d\D?\d\d")
_COVER = re.compile(r"(front|title|cover|(앞 ?)?표지)[ _-]?(cover|page)?", re.IGNORECASE)


class _Numbered(NamedTuple):
    series: str
    number: int | None


def natural(text: str) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", text.casefold()))]


def _numbered(stem: str) -> _Numbered:
    match = _LAST_NUMBER.fullmatch(_PAGE_TOTAL.sub("", stem))
    return _Numbered(_PAGE_WORD.sub("", match[1]), int(match[2])) if match else _Numbered(stem, None)


def has_number(stem: str) -> bool:
    return _numbered(stem).number is not None


def split_folder(stems: Sequence[str]) -> dict[str, list[str]] | None:
    """The documents in one folder, each in page order: by series, or under "" if all is one. None if it is unclear."""
    series: dict[str, list[tuple[int, str]]] = {}
    titles: dict[str, str] = {}
    for stem in sorted(stems):
        title, number = _numbered(stem)
        if number is not None:
            series.setdefault(titles.setdefault(title.casefold(), title), []).append((number, stem))
    numbered = [stem for pages in series.values() for _, stem in pages]
    loose = []
    for stem in sorted(set(stems) - set(numbered), key=lambda stem: (natural(stem), stem)):
        if stem.casefold() in titles:  # scan, scan (2), scan (3)
            series[titles[stem.casefold()]].append((-1, stem))
        else:
            loose.append(stem)

    in_order = {title: [stem for _, stem in sorted(pages)] for title, pages in series.items()}
    no_repeats = all(len(dict(pages)) == len(pages) for pages in series.values())
    each_starts_anew = all(title and min(pages)[0] <= 1 for title, pages in series.items())
    if len(series) > 1 and no_repeats and each_starts_anew:
        return None if loose else in_order
    pages = [stem for pages in in_order.values() for stem in pages]
    if len(series) > 1 or not no_repeats:
        if not (_first_numbers_count(numbered) or all(map(_TIME_TAKEN.search, numbered))):
            return None
        pages.sort(key=natural)
    covers = [stem for stem in loose if _COVER.fullmatch(stem)]
    return {"": covers + pages + [stem for stem in loose if stem not in covers]}


def _first_numbers_count(stems: Sequence[str]) -> bool:
    """As in 01_intro, 02_table_1, 03_table_2."""
    starts = {(match[1].casefold(), int(match[2])) for match in map(_FIRST_NUMBER.match, stems) if match}
    return len(starts) == len(stems) and len({word for word, _ in starts}) == 1


URL_LIST = "url_list"
_KNOWN_FILES = (
    ".pdf, .warc(.gz) and page images (.jpg, .png, .tif, .webp, .bmp, .gif and .avif), or, where it finds none of "
    "those, lists of addresses (.parquet, .jsonl, .csv, .tsv and .txt)"
)
_READABLE = re.compile(r"\.(pdf|jpe?g|jfif|png|tiff?|webp|bmp|gif|avif)$", re.IGNORECASE)
_OTHER_DOCUMENTS = re.compile(
    r"\.(docx?|hwpx?|pptx?|xlsx?|od[tp]|rtf|epub|djvu|xps|ps|hei[cf]|jp2|jxl|zip|7z|rar|tar|t?gz|zst|parquet)$",
    re.IGNORECASE,
)
# The output of another run may lie inside the source too.
_STORED_BY_JORI = re.compile(r"(^|/)(images|pages)/([0-9a-f]{2})/\3[0-9a-f]{30}\.\w+$")
_EXPORT_SUFFIX = re.compile(r"(\.pdf)?([ _-](pages|images|files))?$", re.IGNORECASE)
_LISTS_TRIED = 3
_EXAMPLE = r"--set 'render.pattern=(?P<document>[^/]+)_(?P<page>\d+)\.'"

Files = list[storage.File]
Warnings = defaultdict[str, Files]  # a sentence with {} for the files that it is about


def find_documents(source: str, output: str, settings: DocumentSettings) -> Source:
    """One part per document, WARC or list, sorted by name."""
    pattern = _compiled(settings.render.pattern) if settings.render.pattern else None
    try:
        listing = list_source(source, output, _is_readable, _OTHER_DOCUMENTS, _KNOWN_FILES)
    except UserError:  # Beside documents, text files and tables are their labels.
        if lists := _find_lists(source, output):
            return lists
        raise
    pdfs = [file for file in listing.files if file.path.lower().endswith(".pdf")]
    archives = [file for file in listing.files if format_of(file.path) == WARC]
    images = sorted(set(listing.files) - {*pdfs, *archives})
    several = storage.overlapped(listing.root, has_several_pages, images)
    whole = [file for file, is_whole in zip(images, several, strict=True) if is_whole or file.path == listing.given]
    warnings: Warnings = defaultdict(list)
    pages = _one_of_each(sorted(set(images) - set(whole)), warnings)

    documents = [("pdf", _path(listing, file), [file]) for file in pdfs]
    documents += [("pages", _path(listing, file), [file]) for file in whole]
    kinds = storage.overlapped(listing.root, reader_of, archives)
    documents += [(kind, _path(listing, file), [file]) for kind, file in zip(kinds, archives, strict=True)]
    pdf_stems = {_path(listing, file)[: -len(".pdf")] for file in pdfs}
    groups = (
        _by_pattern(listing, pages, pattern, warnings)
        if pattern
        else _by_folder(listing, pages, pdfs + archives, warnings)
    )
    for name, files in groups:
        if name in pdf_stems or _EXPORT_SUFFIX.sub("", name) in pdf_stems:
            warnings["Left out {}: a PDF of the same name is read instead."] += files
        else:
            documents.append(("pages", name, files))
    if not documents:
        raise UserError(f"render.pattern matches none of the page images: {listing.some(pages)}.")
    return listing.source(
        _uniquely_named(listing, documents),
        [sentence.replace("{}", listing.some(files)) for sentence, files in warnings.items() if files],
    )


def _is_readable(path: str) -> bool:
    return format_of(path) == WARC or (bool(_READABLE.search(path)) and not _STORED_BY_JORI.search(path))


def _find_lists(source: str, output: str) -> Source | None:
    try:
        listing = list_source(source, output, _is_list, _OTHER_DOCUMENTS, _KNOWN_FILES)
    except UserError:
        return None
    for file in listing.files[:_LISTS_TRIED]:  # before any engine starts
        read_list(file)
    return listing.source(
        _uniquely_named(listing, [(URL_LIST, _path(listing, file), [file]) for file in listing.files]), []
    )


def _is_list(path: str) -> bool:
    return bool(LIST_FILE.search(path)) and not is_housekeeping(f"/{path}")


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _path(listing: Listing, file: storage.File) -> str:
    return _nfc(listing.name(file))


def _stem(file: storage.File) -> str:
    return _nfc(posixpath.basename(file.path).rpartition(".")[0])


def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(_nfc(pattern), options)
    except re2.error as error:
        raise UserError(f"render.pattern is not an RE2 expression: {error.args[0].decode()}.") from None
    if not compiled.groupindex or compiled.groupindex.keys() - {"document", "page"}:
        raise UserError(f"render.pattern takes the named groups document and page, or one of them, as in {_EXAMPLE}")
    return compiled


def _one_of_each(images: Files, warnings: Warnings) -> Files:
    kept: dict[tuple[str, str], storage.File] = {}
    for file in images:
        if kept.setdefault((posixpath.dirname(file.path), _stem(file)), file) is not file:
            warnings["Left out {}: the same page is read from another file."].append(file)
    return list(kept.values())


def _folder_name(listing: Listing, folder: str) -> str:
    return folder or _nfc(posixpath.basename(listing.root))


def _by_pattern(listing: Listing, images: Files, pattern: Any, warnings: Warnings) -> Iterator[tuple[str, Files]]:
    documents: defaultdict[str, dict[str, storage.File]] = defaultdict(dict)
    for file in images:
        path = _path(listing, file)
        match = pattern.search(path)
        if not match:
            warnings["Left out {}: no match for render.pattern."].append(file)
            continue
        groups = match.groupdict()
        name = _folder_name(listing, posixpath.dirname(path))
        if groups.get("document"):
            before = path[: match.start(pattern.groupindex["document"])]
            name = posixpath.join(posixpath.dirname(before), groups["document"].strip("/"))
        page = (groups["page"] or "") if "page" in groups else path.rpartition(".")[0]
        if (other := documents[name].setdefault(page, file)) is not file:
            raise UserError(f"render.pattern makes {listing.some([other, file])} the same page of {name}.")
    for name, pages in documents.items():
        yield name, [pages[page] for page in sorted(pages, key=natural)]


def _by_folder(listing: Listing, images: Files, pdfs: Files, warnings: Warnings) -> Iterator[tuple[str, Files]]:
    folders: defaultdict[str, dict[str, storage.File]] = defaultdict(dict)
    for file in images:
        folders[posixpath.dirname(file.path)][_stem(file)] = file
    pdf_folders = {posixpath.dirname(file.path) for file in pdfs}
    for place, by_stem in folders.items():
        files = list(by_stem.values())
        unnumbered = [file for stem, file in by_stem.items() if not has_number(stem)]
        if place in pdf_folders or (pdfs and unnumbered == files):
            warnings["Left out {} as pictures among PDFs. To read them as pages, set render.pattern."] += files
            continue
        documents = split_folder(list(by_stem))
        if documents is None:
            raise UserError(
                f"The names in {place} do not show which page belongs to which document: {listing.some(files)}. "
                f"Say so with render.pattern, as in {_EXAMPLE}, or with --set 'render.pattern=(?P<page>[^/]+)$' "
                "if each folder is one document."
            )
        if len(documents) > 1:
            warnings["Took {} for several documents to a folder, by their names. render.pattern overrides it."] += files
        elif len(files) > 1:
            warnings["Read {} as pages, though without a page number. render.pattern can leave files out."] += (
                unnumbered
            )
        folder = posixpath.dirname(_path(listing, files[0]))
        for series, stems in documents.items():
            name = posixpath.join(folder, series) if series else _folder_name(listing, folder)
            yield name, [by_stem[stem] for stem in stems]


def _uniquely_named(listing: Listing, documents: Sequence[tuple[str, str, Files]]) -> list[Part]:
    """Two names may differ only in how their Hangul is composed, and a folder may hold one of its own name."""
    names = unique_names([name for _, name, _ in documents])
    parts = (
        Part(kind, tuple(map(listing.name, files)), tuple(files), name)
        for (kind, _, files), name in zip(documents, names, strict=True)
    )
    return sorted(parts, key=lambda part: part.name)


def unique_names(names: Sequence[str]) -> list[str]:
    """A name that comes again gets (2), (3) and so on, unless another has that name of its own."""
    own, copies, unique = set(names), Counter[str](), []
    for name in names:
        copies[name] += 1
        while copies[name] > 1 and f"{name} ({copies[name]})" in own:
            copies[name] += 1
        unique.append(f"{name} ({copies[name]})" if copies[name] > 1 else name)
    return unique
