"""The folders that a file's screenshots may be in."""

import re
from collections.abc import Iterator

_LEVEL = re.compile(r"(-l[123]|_fix|_conversations)$")
_ANNOTATION_FOLDER = re.compile(r"((?:s3://)?[^/]*/.*[^/])/(data|datasets|annotations?|instruction_tuning)(/|$)")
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
