"""A request for a page, with the version that it is about and the means to link to other pages of that."""

import copy
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.view.rendering import render
from jori.view.version import Version


class Visit:
    def __init__(self, request: Request) -> None:
        self.request, self.query, self.state = request, request.query_params, request.app.state
        self.output, self.prefix, self.part, named = self.state.output, "", None, self.query.get("version")
        if "part" in request.path_params:
            parts, number = versions.current(self.output).parts, request.path_params["part"]
            if number >= len(parts):
                raise HTTPException(404, "The current version has no such part.")
            self.part, self.prefix = parts[number], f"/parts/{number}"
            self.output = storage.resolve(self.output, self.part.output)
        self.version = request.state.version = self.open(named or (self.part and self.part.version))
        self._pinned = named or None

    def open(self, version: str | None) -> Version:
        return self.state.versions.get(self.output, version)

    def at(self, version: str | None) -> "Visit":
        """The same visit, to another version."""
        other = copy.copy(self)
        other.version, other._pinned = self.open(version), version
        return other

    def link(self, page: str = "", /, **query: Any) -> str:
        """To a page of the same version. A list repeats its parameter, and None leaves it out."""
        given = {name: value for name, value in ({"version": self._pinned} | query).items() if value is not None}
        return f"{self.prefix}/{page}{'?' * bool(given)}{urlencode(given, doseq=True, safe=':')}"

    def changed(self, **query: Any) -> str:
        """This page with other parameters, from its first page of rows."""
        page = self.request.url.path.removeprefix(f"{self.prefix}/")
        now = {name: self.query.getlist(name) for name in self.query if name != "page"}
        return self.link(page, **(now | query))

    def record_link(self, id: str, **query: Any) -> str:
        """An id that is stored unmasked must not reach the browser in an address, so its row's place stands for it."""
        if self.version.needs_masking and self.version.shown(id) != id:
            return self.link("record", row=self.version.signals.places_of([id]).get(id, -1), **query)
        return self.link("record", id=id, **query)

    def image_address(self, image: str | bytes) -> str | None:
        if isinstance(image, bytes):
            return self.state.images.address_of_bytes(image)
        return self.state.images.address(storage.resolve(self.output, image))

    def whole_number(self, name: str, default: int) -> int:
        try:
            return int(self.query.get(name) or default)
        except ValueError:
            raise UserError(f"{name} must be a whole number.") from None

    def render(self, template: str, **values: Any) -> Response:
        version = self.version
        return render(template, visit=self, version=version, manifest=version.manifest, shown=version.shown, **values)
