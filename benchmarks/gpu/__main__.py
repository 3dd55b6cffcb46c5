"""Checks and times the trainer on one GPU of 80 GB, in under ten minutes: python -m benchmarks.gpu [--tiny] [PART ...]

It uses random weights, and needs no network, Ray or Prefect. --tiny runs the same code on a small shape, also on a CPU.
Each part is a process of its own with a deadline, so a crash or a hang costs only that part's remaining results.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.results import Part, Results, Round, run_rounds

# What a machine with torch and transformers may lack, by the name under which pip knows it.
_NEEDED = {name: name for name in ("torch", "transformers", "pydantic", "orjson", "isal", "psutil", "pyarrow", "rich")}
_NEEDED |= {name: name for name in ("xxhash", "yarl", "urllib3")} | {"PIL": "pillow", "re2": "google-re2"}
_NEEDED |= {"cykooz_resizer": "cykooz-resizer", "backports": "backports.zstd"}

_CHECKS = [
    Part("gradients", "benchmarks.gpu.checks:gradients", ("gradients, one sample", "gradients, packed")),
    *(Part(name, f"benchmarks.gpu.checks:{name}", (name,)) for name in ("sft", "dpo", "grpo", "resume")),
]
_JORI = Part("jori", "benchmarks.gpu.timing:jori", ("jori, 32K", "jori, 32K packed", "jori, 64K"))
_PEER = Part("peer", "benchmarks.gpu.peer:peer", ("peer, 32K", "peer, 32K packed"))
# The checks mostly compile, so they share the card. They also fill the compiler's cache for the timing.
ROUNDS = [Round(_CHECKS, ends_at=0.4), Round([_JORI], ends_at=0.77), Round([_PEER], ends_at=1)]
_MAX_LOSS_GAP, _MAX_NORM_GAP = 0.01, 0.1


def compare(results: Results) -> None:
    """Both sides take their first step on the same weights and pack, so it must come out the same."""
    for pack in ("32K", "32K packed"):
        ours, theirs = results.figures(f"jori, {pack}"), results.figures(f"peer, {pack}")
        if ours and theirs:
            loss, norm = (abs(ours[name] / theirs[name] - 1) for name in ("loss", "grad_norm"))
            status = "passed" if loss <= _MAX_LOSS_GAP and norm <= _MAX_NORM_GAP else "failed"
            results.add(f"same step as the peer, {pack}", status=status, loss_gap=loss, grad_norm_gap=norm)


def judge_goals(results: Results, tiny: bool) -> None:
    """A goal that is missed is a finding, and no failure of the command."""

    def goal(name: str, value: float | None, least: float, missing: str = "its part gave no figure") -> None:
        if tiny or value is None:
            results.add(f"goal: {name}", status="not measured", why="--tiny" if tiny else missing)
        else:
            results.add(f"goal: {name}", status="met" if value >= least else "missed", value=value)

    goal("400 model TFLOP/s at 32K", results.figures("jori, 32K").get("model_tflops"), 400)
    fits = {"measured": 1, "out of memory": 0}.get(results.status("jori, 64K"))
    goal("64K on one card", fits, 1)
    for pack in ("32K", "32K packed"):
        ours, theirs = results.figures(f"jori, {pack}"), results.figures(f"peer, {pack}")
        lead = theirs["seconds"] / ours["seconds"] if ours and theirs.get("liger") else None
        goal(f"1.5x the peer, {pack}", lead, 1.5, "it needs jori's figure and that of the peer with Liger")


def main() -> int:
    names = [part.name for parts, _ in ROUNDS for part in parts]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--tiny", action="store_true", help="check the command itself, on a small shape")
    parser.add_argument("--output", type=Path, default=Path("output/gpu"), help="the folder for results.json and logs")
    parser.add_argument("--minutes", type=float, help="the time limit; 9.5, or 30 with --tiny")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    if missing := [package for module, package in _NEEDED.items() if not find_spec(module)]:
        parser.error(f"first install {' '.join(missing)}")

    results = Results(arguments.output)
    machine = Part("machine", "benchmarks.gpu.checks:machine", ("machine",))
    seconds = 60 * (arguments.minutes or (30 if arguments.tiny else 9.5))
    run_rounds([Round([machine], ends_at=0.2)], results, seconds, arguments.tiny)
    has_gpu = bool(results.figures("machine").get("gpu"))
    if not has_gpu and not arguments.tiny:
        parser.error("this needs a GPU; --tiny checks the command without one")
    wanted = arguments.parts or names
    rounds = [Round([part for part in parts if part.name in wanted], end) for parts, end in ROUNDS]
    rounds = [round_ for round_ in rounds if round_.parts]
    rounds[-1] = rounds[-1]._replace(ends_at=1)
    if not has_gpu:  # a few cores gain nothing from running parts together
        rounds = [Round([part], 1) for round_ in rounds for part in round_.parts]
    run_rounds(rounds, results, seconds, arguments.tiny)
    compare(results)
    judge_goals(results, arguments.tiny)
    print(f"{'Some parts failed' if results.has_failed else 'No part failed'}. The results are in {results.file}")
    return int(results.has_failed)


if __name__ == "__main__":
    sys.exit(main())
