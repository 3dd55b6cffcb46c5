"""Serves the images that records name. An address holds a key and no path, and the pixels go without metadata."""

import hmac
import secrets
import threading

from cachetools import LRUCache
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from jori.infra import storage
from jori.infra.errors import RunError
from jori.tasks.data.images.formats import MAX_BYTES
from jori.tasks.data.images.load import clean_image, thumbnail

_SIDES = {"small": 320, "medium": 1400}
_HEADERS = {
    "Cache-Control": "private, max-age=3600",
    # A browser centres and zooms an image that it shows alone with styles of its own.
    "Content-Security-Policy": "default-src 'none'; img-src 'self'; style-src 'unsafe-inline'; frame-ancestors 'none'",
}
_REMEMBERED, _EMBEDDED_BYTES = 200_000, 2 * MAX_BYTES
_decoding = threading.Semaphore(3)  # a decoded image may take 300 MB


class ShownImages:
    """The paths of the images that pages have shown, by key. No other file can be asked for."""

    def __init__(self) -> None:
        self._paths: LRUCache[str, str] = LRUCache(_REMEMBERED)
        self._embedded: LRUCache[str, bytes] = LRUCache(_EMBEDDED_BYTES, len)
        self._secret, self._lock = secrets.token_bytes(), threading.Lock()

    def address(self, path: str) -> str:
        key = hmac.digest(self._secret, path.encode(), "sha256").hex()[:32]
        with self._lock:
            self._paths[key] = path
        return f"/images/{key}"

    def address_of_bytes(self, content: bytes) -> str | None:
        """For an image inside a record, which has no file."""
        if len(content) > MAX_BYTES:
            return None
        key = hmac.digest(self._secret, content, "sha256").hex()[:32]
        with self._lock:
            self._embedded[key] = content
        return f"/images/{key}"

    def respond(self, request: Request) -> Response:
        key, side = request.path_params["key"], _SIDES.get(request.query_params.get("size", ""))
        with self._lock:
            image = self._paths.get(key) or self._embedded.get(key)
        if image is None:
            raise HTTPException(404, "No page has shown this image since jori started. Open its record again.")
        try:
            return image_response(image, side) if isinstance(image, str) else _pixels(image, side, "It")
        except (RunError, OSError):  # their messages name the file
            raise HTTPException(404, "This image has gone, or cannot be decoded.") from None


def image_response(path: str, side: int | None = None) -> Response:
    if (file := storage.stat(path)) and file.size > MAX_BYTES:
        raise RunError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB.")
    return _pixels(storage.read(path), side, path)


def _pixels(content: bytes, side: int | None, name: str) -> Response:
    try:
        with _decoding:
            content, extension = (thumbnail(content, side), "jpg") if side else clean_image(content)
    except Exception:  # Pillow raises a dozen unrelated types on bad data.
        raise RunError(f"{name} is not a readable image.") from None
    media_type = "image/jpeg" if extension == "jpg" else f"image/{extension}"
    return Response(content, media_type=media_type, headers=_HEADERS)
