"""The other OUTPUTs that a run reads, which `jori gc` must leave alone until it ends."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from jori.infra import storage, versions
from jori.infra.dotted import texts_named
from jori.infra.errors import UserError
from jori.schemas.base import FlowSettings
from jori.tasks.export.locks import version_lease

_MAY_NAME_AN_OUTPUT = {"source", "benchmarks", "trained_on", "model", "name", "root", "image_root"}
_INSIDE_A_VERSION = re.compile(rf"/versions/[0-9a-f]{{{versions.ID_LENGTH}}}(/.*)?$")


@contextmanager
def leasing_inputs(source: str | None, settings: FlowSettings) -> Iterator[None]:
    """Enter before choosing which of their versions to read."""
    paths = filter(None, [source, *texts_named(_MAY_NAME_AN_OUTPUT, settings.model_dump(mode="json"))])
    with ExitStack() as stack:
        for folder in sorted({_INSIDE_A_VERSION.sub("", path) for path in paths}):
            if output := _as_output(folder):
                stack.enter_context(version_lease(output))
        yield


def _as_output(path: str) -> str | None:
    """Whatever is wrong with a path is reported by the code that reads it."""
    with suppress(UserError, OSError):
        if versions.manifest_if_output(path := storage.absolute(path)):
            return path
    return None
