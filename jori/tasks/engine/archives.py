"""The images that a source's web archives hold, by URL. A page's image may be in any shard of any of them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from jori.infra import cache, storage
from jori.infra.hashing import fingerprint
from jori.infra.runner import shares
from jori.tasks.data.images.find import ImageInfo, inspect_image, store_image, with_fingerprint
from jori.tasks.data.images.private import store_stripped
from jori.tasks.data.readers.formats import WARC_KINDS
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured

# The fields of `warc.IMAGE_PLACE`, and which archive it is in.
_NOTED = np.dtype([(name, "<u8") for name in ("key", "offset", "inner_offset", "target")])
_PLACE = np.dtype([*_NOTED.descr, ("archive", "<u4")])
_SHARDS_PER_TASK, _MOST_REDIRECTS = 256, 5
ARCHIVED = "archive"  # how the stamp of such an image starts


class Archives(NamedTuple):
    files: list[tuple[storage.File, str]]  # each with its kind
    places: str  # a file, sorted by key

    def find(
        self, output: str, urls: Collection[str], known: Mapping[str, ImageInfo], private: bool, fingerprints: bool
    ) -> dict[str, ImageInfo]:
        """Those of the URLs that are archived. Their images are stored under OUTPUT, as downloads are."""
        from jori.tasks.data.readers.warc import read_images, url_key

        infos, unread = {}, defaultdict(list)
        keys, places = _load(self.places)
        for url in urls:
            if (place := _follow(keys, places, url_key(url))) is not None:
                _, offset, inner_offset, _, archive = place.item()
                file = self.files[archive][0]
                stamp = f"{ARCHIVED} {fingerprint(file.path, file.stamp)[:16]} {offset} {inner_offset}"
                before = known.get(url, ImageInfo())
                if before.stamp == stamp and (not before.location or storage.stat(f"{output}/{before.location}")):
                    infos[url] = before
                else:
                    unread[archive].append(((offset, inner_offset), url, stamp))

        def keep(image: tuple[tuple[object, str, str], bytes]) -> None:
            (_, url, stamp), content = image
            if private:
                info = store_stripped(output, content, stamp)
            elif (info := inspect_image(content, stamp=stamp)).location:
                store_image(output, str(info.location), content)
            infos[url] = with_fingerprint(info, content) if fingerprints else info

        for archive, wanted in unread.items():
            wanted.sort()
            images = zip(wanted, read_images(*self.files[archive], [place for place, _, _ in wanted]), strict=True)
            while some := list(itertools.islice(images, storage.REQUESTS_AT_ONCE)):
                storage.overlapped(output, keep, some)
        return infos


def index_archives(run: Run, measured: Measured) -> Archives | None:
    """None unless the source has a web archive with an image in it."""
    parts = {key: part for key, part in measured.parts.items() if part.kind in WARC_KINDS}
    numbers = {key: number for number, key in enumerate(parts)}
    entries = [(numbers[shard.part], shard.signals) for shard in measured.shards if shard.part in parts]
    if not entries:
        return None
    tasks = shares(entries, lambda _: 1, _SHARDS_PER_TASK, run.runner.workers)
    paths = [f"{run.scratch}/archived-{number}" for number in range(len(tasks))]
    run.runner.map("archived images", partial(_collect, run.output), tasks, paths)
    index = f"{run.scratch}/archived"
    (has_images,) = run.runner.map("archived images", _merge, [paths], [index])
    return Archives([(part.files[0], part.kind) for part in parts.values()], index) if has_images else None


def _collect(output: str, entries: list[tuple[int, str]], path: str) -> None:
    found = []
    for archive, name in entries:
        noted = np.frombuffer(cache.attachment(output, name), _NOTED)
        found.append(places := np.full(len(noted), archive, _PLACE))
        places[list(_NOTED.names or ())] = noted
    storage.write(path, np.concatenate(found).tobytes(), durable=False)


def _merge(paths: list[str], index: str) -> bool:
    """Of several records for one URL, the first image counts, or else the first redirect."""
    places = np.frombuffer(b"".join(storage.overlapped(index, storage.read, paths)), _PLACE)
    places = places[np.lexsort((places["target"] != 0, places["key"]))]
    storage.write(index, places[np.unique(places["key"], return_index=True)[1]].tobytes(), durable=False)
    return bool((places["target"] == 0).any())


@functools.lru_cache(1)
def _load(index: str) -> tuple[np.ndarray, np.ndarray]:
    places = np.frombuffer(storage.read(index), _PLACE)
    return places["key"].copy(), places


def _follow(keys: np.ndarray, places: np.ndarray, key: int) -> np.void | None:
    for _ in range(_MOST_REDIRECTS + 1):
        at = np.searchsorted(keys, np.uint64(key))
        if at == len(keys) or keys[at] != key:
            break
        if not (key := int(places[at]["target"])):
            return places[at]
    return None
