"""What comes before the steps of the evaluate flow: finding and checking the input, and warming up workers."""

from jori.tasks.evaluation.sources import find_benchmarks
from jori.tasks.evaluation.version import check_input, warm_up

__all__ = ["check_input", "find", "warm_up"]

find = find_benchmarks
