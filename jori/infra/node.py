"""`python -m jori.infra.node FLAGS` is `ray start --block FLAGS`, without the API server that calls out."""

import sys

from jori.infra.cluster import run_node

if __name__ == "__main__":
    run_node(sys.argv[1:])
