"""The program of each rank that rank 0 starts. It runs until rank 0 ends."""

import sys
from contextlib import suppress

from graphsplit import GraphsplitError
from qwen4exp.engine.lockstep import Follower
from qwen4exp.engine.startup import start_rank
from qwen4exp.parallel.launch import init_worker


def main(rank: int, descriptor: int) -> None:
    with suppress(GraphsplitError):  # Rank 0 reports it.
        init, ranks = init_worker(rank, descriptor)
        engine = start_rank(init.source, init.settings, ranks)
        assert isinstance(engine, Follower)
        engine.follow_to_the_end()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
