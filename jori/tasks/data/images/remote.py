"""Images given by URL: fetched once, and kept under OUTPUT."""

from collections.abc import Collection, Mapping

import orjson

from jori.infra import storage
from jori.infra.hashing import fingerprint
from jori.schemas.recipe import ImageSettings
from jori.tasks.data.images.find import Look, look_at, store_image
from jori.tasks.data.images.private import store_stripped


def is_url(reference: str) -> bool:
    return reference[:8].lower().startswith(("http://", "https://", "//"))


def receipt_key(url: str) -> str:
    """By URL alone, so that neither a changed shard nor a new jori downloads anything twice."""
    return fingerprint(url)


def _may_pass(look: Look, content: bytes) -> bool:
    """A stopped transfer or an error page may be gone by the next run. An SVG will still be one."""
    opening = content[:2000].lower()
    is_svg = b"<svg" in opening and b"<html" not in opening
    return look.problem == "broken" or (look.problem == "not_an_image" and not is_svg)


def find_urls(
    output: str, urls: Collection[str], settings: ImageSettings, known: Mapping[str, Look], private: bool = False
) -> dict[str, Look]:
    """A `private` image is stored without its metadata."""
    if not urls or not settings.download:
        return dict.fromkeys(urls, Look(problem="not_downloaded"))
    from jori.tasks.data.images.download import download

    max_bytes = round(settings.download_max_mb * (1 << 20))

    def receipt(url: str) -> str:
        key = receipt_key(url)
        return f"{output}/cache/downloads/{key[:2]}/{key}"

    def write_receipt(url: str, look: Look) -> None:
        storage.write(receipt(url), orjson.dumps(look._asdict() | {"private": private}))

    def recall(url: str) -> Look | None:
        look = known.get(url)
        if look is None or look.stamp is None:
            try:
                fields = orjson.loads(storage.read(receipt(url)))
                was_private, look = fields.pop("private", False), Look(**fields)
                if private and not was_private and look.location:  # an earlier jori stored it as it came
                    look = store_stripped(output, storage.read(f"{output}/{look.location}"), look.stamp)
                    write_receipt(url, look)
            except FileNotFoundError:
                return None
        if int(str(look.stamp)) > max_bytes:
            return Look(problem="download_too_large")
        return look if look.location is None or storage.stat(f"{output}/{look.location}") else None

    def keep(address: str, content: bytes) -> None:
        if private:
            look = store_stripped(output, content, str(len(content)))
        elif (look := look_at(content, stamp=str(len(content)))).location:
            store_image(output, str(look.location), content)
        for url in spellings[address]:
            if _may_pass(look, content):
                looks[url] = Look(problem=look.problem)
            else:
                write_receipt(url, look)
                looks[url] = look

    looks = {url: look for url, look in zip(urls, storage.overlapped(output, recall, urls), strict=True) if look}
    spellings: dict[str, list[str]] = {}
    for url in urls:
        if url not in looks:
            spellings.setdefault(f"https:{url}" if url.startswith("//") else url, []).append(url)
    failures = download(
        list(spellings),
        keep,
        timeout=settings.download_timeout,
        max_bytes=max_bytes,
        allow_private=settings.allow_private_hosts,
    )
    return looks | {url: Look(problem=reason) for address, reason in failures.items() for url in spellings[address]}
