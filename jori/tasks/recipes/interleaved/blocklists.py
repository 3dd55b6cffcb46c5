"""The user's URL and word lists. A list is parsed once, and cached by its content for the workers to load."""

import array
import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from jori.infra import cache, storage
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.plurals import count_of
from jori.schemas.interleaved import BlocklistSettings
from jori.tasks.data.readers.formats import PACKED
from jori.tasks.data.readers.sources import is_housekeeping
from jori.tasks.data.readers.streams import ended_early, open_stream
from jori.tasks.data.text.normal import nfc
from jori.tasks.data.url_list import are_listed, entries_of, entry_key
from jori.tasks.engine.run import Run

if TYPE_CHECKING:
    from jori.tasks.data.text.word_list import WordList

_URL_FILES = re.compile(rf"(^|/)(domains|urls|hosts|[^/]*\.txt)({PACKED})?$", re.IGNORECASE)
_WORD_FILES = re.compile(rf"\.txt({PACKED})?$", re.IGNORECASE)
_MAX_PHRASE_CHARS, _MAX_LINE_CHARS = 200, 1 << 16
_ARCHIVE = re.compile(rf"\.(tar({PACKED})?|tgz|zip)$", re.IGNORECASE)


class Blocklists(NamedTuple):
    """Their cache entries."""

    output: str
    urls: str | None
    words: str | None

    @property
    def entries(self) -> list[str]:
        return [entry for entry in (self.urls, self.words) if entry]

    def measure(self, urls: Sequence[str | None], texts: Sequence[str]) -> dict[str, np.ndarray]:
        from jori.tasks.data.text.word_list import count_words

        signals = {}
        if self.urls:
            signals["blocked_url"] = are_listed(urls, _url_keys(self.output, self.urls)).astype(float)
        if self.words:
            signals["blocked_words"] = count_words(texts, _word_list(self.output, self.words))
        return signals


@functools.lru_cache(1)
def _url_keys(output: str, entry: str) -> np.ndarray:
    return cache.get(output, entry)["key"].to_numpy()


@functools.lru_cache(1)
def _word_list(output: str, entry: str) -> "WordList":
    from jori.tasks.data.text.word_list import compile_words

    return compile_words(cache.get(output, entry)["phrase"].to_pylist())


def list_files(settings: BlocklistSettings) -> tuple[list[storage.File], list[storage.File]]:
    return _files("blocklist.urls", settings.urls, _URL_FILES), _files("blocklist.words", settings.words, _WORD_FILES)


def _files(setting: str, paths: Sequence[str], in_a_folder: re.Pattern[str]) -> list[storage.File]:
    def wanted(name: str) -> bool:
        return bool(in_a_folder.search(name)) and not is_housekeeping(f"/{name}")

    files = []
    for path in map(storage.absolute, paths):
        if _ARCHIVE.search(path):
            raise UserError(f"{setting} names the archive {path}. Unpack it, and name the lists that you want.")
        if not (found := [file] if (file := storage.stat(path)) else storage.list_files(path, wanted)):
            raise UserError(f"{setting} names {path}, which does not exist or holds no list.")
        files += found
    return files


def load_blocklists(run: Run, settings: BlocklistSettings) -> Blocklists:
    def load(files: list[storage.File], parse: Callable[[list[storage.File]], tuple[pa.Table, int]]) -> str | None:
        if not files:
            return None
        key = fingerprint(parse.__name__, run.recipe.revisions["signals"], sorted(set(map(_digest, files))))
        named = ", ".join(file.path for file in files[:3]) + ", …" * (len(files) > 3)
        if not (entry := cache.finished(run.output, "lists").get(key)):
            table, unknown = parse(files)
            if len(table) <= unknown:
                raise UserError(f"{named} is no blocklist: it has {len(table):,} entries and {unknown:,} other lines.")
            entry = cache.put(run.output, "lists", key, str(unknown), table)
        if unknown := int(entry.note):
            run.warnings.append(f"Left out {count_of(unknown, 'lines')} of {named}, in no form that jori knows.")
        return entry.name

    urls, words = list_files(settings)
    return Blocklists(run.output, load(urls, _parse_urls), load(words, _parse_words))


def _digest(file: storage.File) -> str:
    digest = xxhash.xxh3_128()
    with storage.open_file(file) as stream:
        while piece := stream.read(8 << 20):
            digest.update(piece)
    return digest.hexdigest()


def _lines(files: list[storage.File], errors: str) -> Iterator[str]:
    for file in files:
        with open_stream(file) as stream:
            opening = stream.peek(100)[:100]
            if opening.startswith(b"version https://git-lfs"):
                raise UserError(f"{file.path} is a Git LFS pointer, not the list. Run git lfs pull.")
            text = io.TextIOWrapper(stream, "utf-8-sig", errors)
            try:
                if b"\0" in opening:  # UTF-16
                    raise UnicodeError
                yield from iter(functools.partial(text.readline, _MAX_LINE_CHARS), "")
            except UnicodeError:
                raise UserError(f"The list {file.path} is not UTF-8 text. Save it as UTF-8.") from None
            if ended_early(stream):
                raise UserError(f"The list {file.path} is cut short.")


def _parse_urls(files: list[storage.File]) -> tuple[pa.Table, int]:
    """Published lists have a few lines in other encodings, which cost only themselves."""
    keys, unknown = array.array("Q"), 0
    for entries in map(entries_of, _lines(files, "replace")):
        unknown += entries is None
        keys.extend(map(entry_key, entries or ()))
    return pa.table({"key": np.sort(np.frombuffer(keys, np.uint64))}), unknown


def _parse_words(files: list[storage.File]) -> tuple[pa.Table, int]:
    lines = (nfc(line.strip()) for line in _lines(files, "strict"))
    phrases = {line for line in lines if line and not re.match(r"#(\s|#|$)", line)}  # #tag is a word
    short = sorted(phrase for phrase in phrases if len(phrase) <= _MAX_PHRASE_CHARS)
    return pa.table({"phrase": pa.array(short, pa.large_string())}), len(phrases) - len(short)
