"""The peers of `benchmarks.crawl`, in an environment of their own: pip install 'datatrove[io]' trafilatura

python crawl_peers.py trafilatura FOLDER    extracts each .html file, and writes nothing
python crawl_peers.py datatrove FOLDER OUTPUT    WarcReader, Trafilatura and ParquetWriter, with no filter
"""

import multiprocessing
import os
import sys
from pathlib import Path

CORES = len(os.sched_getaffinity(0))


def extract(path: Path) -> bool:
    import trafilatura

    return bool(trafilatura.extract(path.read_bytes(), include_comments=False))


def by_datatrove(source: str, output: str) -> int:
    import pyarrow.parquet as pq
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.extractors import Trafilatura
    from datatrove.pipeline.readers import WarcReader
    from datatrove.pipeline.writers import ParquetWriter

    # Its memory of repeated passages would empty the copies of a page.
    steps = [WarcReader(source), Trafilatura(deduplicate=False), ParquetWriter(f"{output}/kept")]
    LocalPipelineExecutor(steps, tasks=CORES, workers=CORES, logging_dir=f"{output}/logs").run()
    return sum(pq.read_metadata(file).num_rows for file in Path(output, "kept").iterdir())


if __name__ == "__main__":
    if sys.argv[1] == "datatrove":
        print(by_datatrove(*sys.argv[2:]))
    else:
        with multiprocessing.Pool(CORES) as pool:
            print(sum(pool.imap_unordered(extract, sorted(Path(sys.argv[2]).glob("*.html")), 20)))
