"""A peer's side of the conversation with peers.py. It imports nothing that a peer's environment may lack.

A peer is started with its model and a JSON object of settings, and answers each line of stdin with one of stdout.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Tokens = list[list[int]]
Logprobs = list[list[float]]  # of each prompt's tokens, but for the first
Job = Callable[[], Tokens | Logprobs]  # the part that is timed


class Request(NamedTuple):
    prompts: Tokens
    lengths: list[int]  # of the answers
    context: int  # a length that no sequence will pass
    prefixes: bool  # whether the prompts share any

    @property
    def scores(self) -> bool:
        """Answers of no tokens ask for the prompts' logprobs, which only the quantised peers give."""
        return not any(self.lengths)


Engine = Callable[[Request], Job]


def serve(load: Callable[[str, dict[str, Any]], Engine]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print there too
    engine = load(sys.argv[1], json.loads(sys.argv[2]))
    for line in sys.stdin:
        job = engine(Request(*json.loads(line)))
        start = time.perf_counter()
        outputs = job()
        print(json.dumps([time.perf_counter() - start, outputs]), file=replies, flush=True)
