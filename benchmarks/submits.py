"""Whether `jori serve` takes 50 submits while two runs load the machine: python -m benchmarks.submits"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.helpers import article, document, write_jsonl
from tests.served import Served

SUBMITS = 50
_LONG = {"shard_mb": 0.001, "images.min_images": 0}


def submit_under_load(served: Served) -> tuple[Counter[int], list[float]]:
    """The HTTP statuses and the seconds. As in the UI, a request that fails is not repeated."""
    asked = [served.ask("interleaved/default", source="posts", output=name, settings=_LONG) for name in "ab"]
    runs = [response.raise_for_status().json() for response in asked]
    served.wait(lambda: all(served.of_run("artifacts", run) for run in runs))
    path = f"/deployments/{served.deployment('interleaved/default')['id']}/create_flow_run"
    statuses: Counter[int] = Counter()
    seconds = []
    for _ in range(SUBMITS):
        start = time.monotonic()
        statuses[served.client.post(path, json={"parameters": {"source": "posts", "output": "a"}}).status_code] += 1
        seconds.append(time.monotonic() - start)
        time.sleep(0.3)
    assert [served.state(run)["type"] for run in runs] == ["RUNNING"] * 2, "The load ended early."
    return statuses, seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_jsonl(Path(folder, "posts/all.jsonl"), [document(number, article(number)) for number in range(10_000)])
        served = Served(Path(folder), {})
        try:
            served.start()
            statuses, seconds = submit_under_load(served)
        finally:
            served.close()
    print(f"{statuses[201]} of {SUBMITS} submits succeeded; statuses {dict(statuses)}")
    print(f"median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")
    sys.exit(statuses[201] != SUBMITS)


if __name__ == "__main__":
    main()
