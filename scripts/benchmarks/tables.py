"""Jobs from table to table: what a table's size costs, and judging, labelling and reranking beside the peers.

To judge and to label, a peer is warm, is given token ids and the lengths of Lockstep's answers, and follows no schema.
For a label it picks one token. All of that is to its advantage.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sentence_transformers import CrossEncoder
from transformers import PreTrainedTokenizerFast

import models
from ceilings import CORES
from embeddings import BATCH_SIZES, random_texts
from inputs import start_job
from peer_protocol import Request
from peers import PEERS, Contest, conversation
from report import spread, verdict

ROWS = ("table", "judge", "labels", "rerank")

FEW_ROWS, MANY_ROWS = 100_000, 10_000_000
TINY = Path(__file__).parents[2] / "testdata" / "llama-bf16"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LABELS = ("sports", "politics", "science", "travel", "food")
VERDICT = {
    "type": "object",
    "properties": {
        "score": {"type": "integer", "minimum": 1, "maximum": 5},
        "on_topic": {"type": "boolean"},
        "tone": {"enum": ["positive", "neutral", "negative"]},
        "reason": {"type": "string", "maxLength": 80},
    },
    "required": ["score", "on_topic", "tone", "reason"],
}


def answer(command: list[str], columns: dict[str, list[str]], files: dict[str, str]) -> tuple[float, Any]:
    """Runs a job on a table, with a file for each of some flags. Returns the command's seconds, and the output."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in.parquet"), Path(folder, "out.parquet")
        pq.write_table(pa.table(columns), source)
        flags = ["-i", str(source), "-o", str(out)]
        for flag, text in ({"template": "{{ text }}"} | files).items():
            Path(folder, flag).write_text(text)
            flags += [f"--{flag}", str(Path(folder, flag))]
        start = time.perf_counter()
        done = subprocess.run([*command, *flags], stderr=subprocess.PIPE, text=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr)
        return time.perf_counter() - start, pq.read_table(out)


def questions(rows: int) -> list[str]:
    return [f"What is {i} plus one?" for i in range(rows)]


def size(args: argparse.Namespace) -> None:
    command = [str(args.lockstep), "run", "--model", str(TINY), "--params", '{"max_tokens": 1}', *args.flags]
    with tempfile.TemporaryDirectory() as folder:
        template, requests = Path(folder, "template"), Path(folder, "requests.jsonl")
        template.write_text("Answer with a number. {{ text }}")
        runs = []
        for rows in (FEW_ROWS, MANY_ROWS):
            source = Path(folder, f"{rows}.parquet")
            pq.write_table(pa.table({"text": questions(rows)}), source)
            stored = "out.jsonl.lockstep/answers.jsonl"
            runs.append(
                [start_job([*command, "--template", str(template)], source, stored) for _ in range(args.rounds)]
            )
            firsts = [first for first, _ in runs[-1]]
            print(
                f"table: {rows:,} rows: first result after {spread(firsts, 2)} s; {verdict(firsts, 10, 's', most=True)}"
            )
        more = [(large - small) / (MANY_ROWS - FEW_ROWS) for (_, small), (_, large) in zip(*runs, strict=True)]
        print(f"  {spread(more)} bytes more for each row; {verdict(more, 100, most=True)}", flush=True)

        texts, shares = questions(FEW_ROWS), []
        requests.write_text("".join(json.dumps({"messages": [{"role": "user", "content": t}]}) + "\n" for t in texts))
        for i in range(args.rounds):
            start = time.perf_counter()
            subprocess.run(
                [*command, "-i", requests, "-o", Path(folder, f"{i}.jsonl")], capture_output=True, check=True
            )
            shares.append(100 * (time.perf_counter() - start) / answer(command, {"text": texts}, {})[0])
        print(f"  on a tiny model, {spread(shares)}% of a request file's rate; {verdict(shares, 80, '%')}", flush=True)


def generate(row: str, args: argparse.Namespace) -> None:
    model = models.folder(args.model)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    words = sorted(
        word[1:] for word in tokenizer.get_vocab() if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha()
    )
    rows, shared, own = (64, 1500, 150) if row == "judge" else (128, 40, 60)
    flags = ["--params", '{"max_tokens": 200}'] if row == "judge" else ["--labels", ",".join(LABELS)]
    command = [str(args.lockstep), "run", "--model", str(model), *flags, *args.flags]

    def job(seed: int) -> tuple[float, Request]:
        rng = random.Random(seed)
        system, texts = (
            " ".join(rng.choices(words, k=shared)),
            [" ".join(rng.choices(words, k=own)) for _ in range(rows)],
        )
        files = {"system": system} | ({"schema": json.dumps(VERDICT)} if row == "judge" else {})
        seconds, out = answer(command, {"text": texts}, files)
        chats = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in texts]
        prompts: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        return seconds, Request(
            prompts, out["completion_tokens"].to_pylist() if row == "judge" else [1] * rows, 2048, True
        )

    _, warming = job(args.seed + args.rounds)
    jobs = [job(args.seed + i) for i in range(args.rounds)]
    print(f"{row}: {rows} rows of {own} tokens after {shared} shared ones; {CORES} cores")
    print(
        f"  Lockstep, from the command to the table: {spread([rows / seconds for seconds, _ in jobs], 2)} rows/s",
        flush=True,
    )
    contest = Contest(model, "bfloat16", 2048, avx2=False, modes=args.modes)
    for setup in (setup for name in args.peers for setup in PEERS[name](contest)):
        with conversation(setup, contest) as ask:
            ask(warming._replace(prompts=warming.prompts[:8], lengths=warming.lengths[:8]))
            theirs = [ask(request)[0] for _, request in jobs]
        ratios = [peer / ours for peer, (ours, _) in zip(theirs, jobs, strict=True)]
        print(
            f"  {setup.name}: {spread([rows / s for s in theirs], 2)} rows/s; Lockstep is {spread(ratios, 2)}x",
            flush=True,
        )


def rerank(args: argparse.Namespace) -> None:
    model = models.folder(RERANKER)
    texts, query = random_texts(model, args.seed), "how long does it take to boil an egg"
    torch.set_num_threads(CORES)
    peer = CrossEncoder(str(model), device="cpu")

    def predict(batch: int) -> float:
        start = time.perf_counter()
        peer.predict([(query, text) for text in texts], batch_size=batch)
        return time.perf_counter() - start

    predict(BATCH_SIZES[-1])  # warms it
    batch = min(BATCH_SIZES, key=predict)
    command = [str(args.lockstep), "run", "--model", str(model), *args.flags]
    ours = partial(answer, command, {"query": [query] * len(texts), "text": texts}, {})
    rounds = [(ours()[0], predict(batch)) for _ in range(args.rounds)]
    print(f"rerank: {len(texts)} pairs of mixed lengths; float32; {CORES} cores")
    print(f"  Lockstep, from the command to the table: {spread([len(texts) / a for a, _ in rounds])} pairs/s")
    print(f"  sentence-transformers, warm, batches of {batch}: {spread([len(texts) / b for _, b in rounds])} pairs/s")
    print(f"  Lockstep is {spread([b / a for a, b in rounds], 2)}x", flush=True)


def run(rows: list[str], args: argparse.Namespace) -> None:
    measures: dict[str, Callable[[argparse.Namespace], None]] = {"table": size, "rerank": rerank}
    for row in rows:
        measures.get(row, partial(generate, row))(args)
