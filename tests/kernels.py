"""Numba's kernels take half a minute to compile. As a script, this fills their cache for the tests."""

import shutil
import tempfile
from pathlib import Path

import jori
from jori.tasks.data.readers.html import read_html
from tests.helpers import EXAMPLE, curate

PACKAGE = Path(jori.__file__).parent
LEFT_OUT = "minhash._minima"  # quick to compile, and needed by every interleaved run


def lend_kernels(cache_folder_of):
    """Fills another cache from this checkout's, given its folder for each folder of the package.

    One kernel is left out, so that its file shows who used that cache.
    """
    for file in PACKAGE.rglob("__pycache__/*.nb[ic]"):
        if not file.name.startswith(LEFT_OUT):
            folder = cache_folder_of(file.parents[1])
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output:
        curate(EXAMPLE, output)
    read_html(b"<h1>Title</h1><p>Text</p>")
