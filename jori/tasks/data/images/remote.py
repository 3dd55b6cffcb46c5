"""Images given by URL: fetched once, and kept under OUTPUT."""

from collections.abc import Collection, Mapping

import orjson

from jori.infra import storage
from jori.infra.hashing import fingerprint
from jori.schemas.recipe import ImageSettings
from jori.tasks.data.images.find import ImageInfo, inspect_image, store_image, with_fingerprint
from jori.tasks.data.images.private import store_stripped


def is_url(reference: str) -> bool:
    return reference[:8].lower().startswith(("http://", "https://", "//"))


def receipt_key(url: str) -> str:
    """By URL alone, so that neither a changed shard nor a new jori downloads anything twice."""
    return fingerprint(url)


def _is_transient(info: ImageInfo, content: bytes) -> bool:
    """A stopped transfer or an error page may be gone by the next run. An SVG will still be one."""
    opening = content[:2000].lower()
    is_svg = b"<svg" in opening and b"<html" not in opening
    return info.problem == "broken" or (info.problem == "not_an_image" and not is_svg)


def find_urls(
    output: str,
    urls: Collection[str],
    settings: ImageSettings,
    known: Mapping[str, ImageInfo],
    private: bool = False,
    fingerprints: bool = False,
) -> dict[str, ImageInfo]:
    """A `private` image is stored without its metadata."""
    if not urls or not settings.download:
        return dict.fromkeys(urls, ImageInfo(problem="not_downloaded"))
    from jori.tasks.data.images.download import download

    max_bytes = round(settings.download_max_mb * (1 << 20))

    def receipt(url: str) -> str:
        key = receipt_key(url)
        return f"{output}/cache/downloads/{key[:2]}/{key}"

    def write_receipt(url: str, info: ImageInfo) -> None:
        storage.write(receipt(url), orjson.dumps(info.basic_fields() | {"private": private}))

    def read_receipt(url: str) -> ImageInfo | None:
        info = known.get(url)
        if info is None or info.stamp is None:
            try:
                fields = orjson.loads(storage.read(receipt(url)))
                was_private, info = fields.pop("private", False), ImageInfo(**fields)
                if private and not was_private and info.location:  # an earlier jori stored it as it came
                    info = store_stripped(output, storage.read(f"{output}/{info.location}"), info.stamp)
                    write_receipt(url, info)
            except FileNotFoundError:
                return None
        if int(str(info.stamp)) > max_bytes:
            return ImageInfo(problem="download_too_large")
        if info.location and not storage.stat(f"{output}/{info.location}"):
            return None
        if fingerprints and not (info.fingerprint or info.problem):
            return with_fingerprint(info, storage.read(f"{output}/{info.location}"))
        return info

    def keep(address: str, content: bytes) -> None:
        if private:
            info = store_stripped(output, content, str(len(content)))
        elif (info := inspect_image(content, stamp=str(len(content)))).location:
            store_image(output, str(info.location), content)
        decoded = with_fingerprint(info, content) if fingerprints else info
        for url in spellings[address]:
            if _is_transient(info, content):
                infos[url] = ImageInfo(problem=info.problem)
            else:
                write_receipt(url, info)
                infos[url] = decoded

    infos = {url: info for url, info in zip(urls, storage.overlapped(output, read_receipt, urls), strict=True) if info}
    spellings: dict[str, list[str]] = {}
    for url in urls:
        if url not in infos:
            spellings.setdefault(f"https:{url}" if url.startswith("//") else url, []).append(url)
    failures = download(
        list(spellings),
        keep,
        timeout=settings.download_timeout,
        max_bytes=max_bytes,
        allow_private=settings.allow_private_hosts,
    )
    return infos | {
        url: ImageInfo(problem=reason) for address, reason in failures.items() for url in spellings[address]
    }
