"""Outputs of the curation flows on the real data, to train on. The pdf flow's models are scripted."""

from tests.helpers import TEXT_ONLY, curate
from tests.model_server import ModelServer
from tests.pdf_runs import run_flow, run_pdf, script


def curate_all(data, folder):
    curate(data / "interleaved/opensource_guide.jsonl.gz", folder / "interleaved", TEXT_ONLY)
    run_flow("gui", data / "gui", folder / "gui", "cross_check.enabled=false")
    run_flow("multi-image", data / "multi_image/mantis", folder / "multi-image", "share=1")
    with ModelServer(script()) as server:
        run_pdf(data / "pdf/ko_press*", folder / "pdf", server, "chunks.max_pages=1")
    return [{"source": str(folder / name)} for name in ("interleaved", "gui", "multi-image", "pdf")]
