"""What each kind of request costs the host through `run`, with a model so small that it costs next to nothing.

A figure is the processor time of all of Lockstep's processes, less that of a job of one request.
"""

import argparse
import json
import re
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from installs import call
from report import spread
from synthetic import LARGE_VOCABULARY, SMALL_VOCABULARY, Prose, tiny_model

ROWS = ("host", "sampling")
FLAGS = ("--device=cpu", "--threads=1", "--max-num-seqs=256")  # one thread, so that none spins

Body = dict[str, Any]


def chat(text: str, tokens: int, turns: int = 1, **more: object) -> Body:
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn in range(turns)]
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, **more}


def batch_file(bodies: list[Body], url: str = "") -> str:
    """Without a url, each line is only a body."""
    lines = [{"custom_id": str(i), "url": url, "body": body} for i, body in enumerate(bodies)] if url else bodies
    return "".join(json.dumps(line) + "\n" for line in lines)


def job_seconds(lockstep: Path, model: Path, bodies: list[Body]) -> tuple[float, int]:
    """The processor time of a whole job, and its tokens."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text(batch_file(bodies))
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        call(lockstep, "run", "--model", model, *FLAGS, "-i", source, "-o", out)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        tokens = sum(map(int, re.findall(rb'"total_tokens":(\d+)', out.read_bytes())))
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, tokens


def work_seconds(lockstep: Path, model: Path, bodies: list[Body]) -> tuple[float, int]:
    """The same for all requests but the first."""
    (start, first), (whole, tokens) = job_seconds(lockstep, model, bodies[:1]), job_seconds(lockstep, model, bodies)
    return whole - start, tokens - first


def host(args: argparse.Namespace) -> None:
    model, prose = tiny_model(SMALL_VOCABULARY, args.seed), Prose(args.seed)
    print("host: microseconds a token, in or out, for requests of the usual length and of ten times that", flush=True)
    # How many requests of the usual length, and one of n times that.
    cases: dict[str, tuple[int, Callable[[int], Body]]] = {
        "200 tokens out": (500, lambda n: chat(prose(2 * n), 200 * n)),
        "with stop strings and penalties": (
            500,
            lambda n: chat(prose(2 * n), 200 * n, stop=["\n\nQ:", "END"], repetition_penalty=1.1),
        ),
        "with 20 logprobs": (200, lambda n: chat(prose(2 * n), 200 * n, logprobs=True, top_logprobs=20)),
        "2,000 words in": (100, lambda n: chat(prose(2000 * n), 1)),
        "20 turns in": (500, lambda n: chat(prose(10), 1, turns=20 * n)),
        "200 words scored": (200, lambda n: {"prompt": prose(200 * n), "max_tokens": 0, "echo": True, "logprobs": 1}),
    }
    for name, (requests, body) in cases.items():
        figures = []
        for n in (1, 10):
            bodies = [body(n) for _ in range(1 + requests // n)]
            rounds = [work_seconds(args.lockstep, model, bodies) for _ in range(args.rounds)]
            figures.append(spread([1e6 * seconds / tokens for seconds, tokens in rounds], 1))
        print(f"  {name}: {'; '.join(figures)}", flush=True)


def sampling(args: argparse.Namespace) -> None:
    model, prose, requests, tokens = tiny_model(LARGE_VOCABULARY, args.seed), Prose(args.seed), 128, 24
    print(f"sampling: microseconds for each pick from {LARGE_VOCABULARY:,} tokens, with its logits", flush=True)

    def schema(name: str) -> Body:
        """Its strings outlast the answer, which is then as long as the others."""
        fields = {name: {"type": "string", "pattern": "^[a-z ]{1,40}$"}, "rest": {"type": "string", "minLength": 999}}
        return {"ignore_eos": False, "guided_json": {"properties": fields, "required": list(fields)}}

    cases: dict[str, Callable[[int], Body]] = {
        "greedy": lambda _: {"temperature": 0},
        "top-p": lambda _: {"temperature": 0.7, "top_p": 0.9},
        "top-k and penalties": lambda _: {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1},
        "20 logprobs": lambda _: {"logprobs": True, "top_logprobs": 20},
        "one schema": lambda _: schema("name"),
        "a new schema in each request": lambda i: schema(f"name{i}"),
    }
    for name, parameters in cases.items():
        bodies = [chat(prose(10), tokens) | parameters(i) for i in range(1 + requests)]
        rounds = [work_seconds(args.lockstep, model, bodies)[0] for _ in range(args.rounds)]
        print(f"  {name}: {spread([1e6 * seconds / (requests * tokens) for seconds in rounds])}", flush=True)


def run(rows: list[str], args: argparse.Namespace) -> None:
    if "host" in rows:
        host(args)
    if "sampling" in rows:
        sampling(args)
