"""What markdown.text_layer saves and costs: python -m benchmarks.pdf_text_layer [FOLDER_OF_PDFS ...]

Each page that it takes is saved as an image, beside its Markdown and PDFium's plain text, to be judged by eye.
"""

import math
import sys
import time
from collections import Counter
from pathlib import Path

import pypdfium2

from benchmarks.measuring import SHARED, work_folder
from jori.schemas.pdf import RenderSettings
from jori.tasks.data.pdf.renderer_child import draw_page

LONGEST_SIDE = RenderSettings().longest_side
MAX_PAGES = 800  # of a folder; beyond that, every second page is measured, or every third, and so on
PIXELS_PER_TOKEN = 32 * 32  # Qwen3-VL's


def measure_page(document: pypdfium2.PdfDocument, number: int, saved: Path) -> Counter[str]:
    page, seconds = draw_page(document, number, LONGEST_SIDE, False), {}  # untimed, since it loads the fonts
    if page.blank or page.problem:
        return Counter()
    for text_layer in (False, True):
        start = time.process_time()
        page = draw_page(document, number, LONGEST_SIDE, text_layer)
        seconds[text_layer] = time.process_time() - start
    counts = Counter(pages=1, with_text=len(page.text.split()) >= 20, characters=len(page.text))
    counts.update(drawing_us=round(1e6 * seconds[False]), extra_us=round(1e6 * (seconds[True] - seconds[False])))
    if page.markdown:
        counts.update(taken=1, taken_characters=len(page.text), tokens=page.width * page.height // PIXELS_PER_TOKEN)
        Path(f"{saved}.jpg").write_bytes(page.jpeg)
        Path(f"{saved}.md").write_text(page.markdown)
        Path(f"{saved}.txt").write_text(page.text)
    return counts


def measure(folder: Path) -> None:
    total, files = Counter[str](), sorted(folder.glob("*.pdf"))
    (saved := work_folder() / "text-layer" / folder.name).mkdir(parents=True, exist_ok=True)
    places = [(path, number) for path in files for number in range(1, len(pypdfium2.PdfDocument(path)) + 1)]
    for path, number in places[:: math.ceil(len(places) / MAX_PAGES)]:
        with pypdfium2.PdfDocument(path) as document:
            document.init_forms()
            total.update(measure_page(document, number, saved / f"{path.stem}-{number}"))
    pages, taken = total["pages"], total["taken"]
    print(
        f"{folder.name}: {len(files)} files, {pages:,} of {len(places):,} pages. "
        f"{total['with_text'] / pages:.1%} have 20 words or more of plain text.\n"
        f"  It takes {taken:,} ({taken / pages:.1%}), with {total['taken_characters'] / total['characters']:.1%} of "
        f"the text and {total['tokens']:,} image tokens. They are in {saved}.\n"
        f"  CPU per page: {total['drawing_us'] / pages / 1000:.1f} ms to draw and get the plain text, and "
        f"{total['extra_us'] / pages / 1000:.1f} ms more.",
        flush=True,
    )


if __name__ == "__main__":
    for folder in sys.argv[1:] or [SHARED / "data/pdf"]:
        measure(Path(folder))
