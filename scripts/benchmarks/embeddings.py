"""Embed texts of mixed lengths beside sentence-transformers and ONNX Runtime.

Each peer is warm, sorts the texts by length, and uses its fastest batch size. All times include tokenizing.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

import models
from ceilings import CORES
from contenders import Lockstep
from installs import environment
from report import record, spread, verdict

ROWS = ("embed",)

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ONNX_PACKAGES = ("onnxruntime==1.32.0", "tokenizers==0.23.3")
TEXTS, FEWEST_WORDS, MOST_WORDS = 256, 4, 250
BATCH_SIZES = (1, 4, 16, 64)

Timed = tuple[float, NDArray[np.float32]]  # seconds, and embeddings
Peer = Callable[[int], Timed]  # of a batch size


def random_texts(model: Path, seed: int) -> list[str]:
    """Words of one token each, in numbers that are spread evenly on a logarithmic scale."""
    rng = random.Random(seed)
    vocabulary = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha()]
    lengths = (round(FEWEST_WORDS * (MOST_WORDS / FEWEST_WORDS) ** rng.random()) for _ in range(TEXTS))
    return [" ".join(rng.choices(words, k=length)) for length in lengths]


def encode(model: SentenceTransformer, texts: list[str], size: int) -> Timed:
    start = time.perf_counter()
    vectors = model.encode(texts, batch_size=size)
    return time.perf_counter() - start, np.asarray(vectors, np.float32)


@contextmanager
def onnx_runtime(texts: list[str], work: Path) -> Iterator[Peer]:
    python = environment("onnxruntime", ONNX_PACKAGES) / "python"
    folder = snapshot_download(ONNX_MODEL, allow_patterns=["tokenizer.json", "onnx/model.onnx"])
    source, out = work / "texts.json", work / "onnx.npy"
    source.write_text(json.dumps(texts))
    command = [python, Path(__file__).with_name("embeddings_onnx.py"), folder, source, out, CORES]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def run_peer(size: int) -> Timed:
            assert peer.stdin and peer.stdout
            print(size, file=peer.stdin, flush=True)
            return float(peer.stdout.readline()), np.load(out)

        yield run_peer


def run_lockstep(lockstep: Lockstep, texts: list[str]) -> Timed:
    rate, _, bodies = lockstep.answer([{"input": text} for text in texts])
    tokens = sum(body["usage"]["prompt_tokens"] for body in bodies)
    return tokens / rate, np.array([body["data"][0]["embedding"] for body in bodies], np.float32)


def compare(peers: dict[str, Peer], ours: dict[str, Callable[[], Timed]], dtype: str, rounds: int) -> None:
    theirs: dict[str, Callable[[], Timed]] = {}
    for name, peer in peers.items():
        peer(BATCH_SIZES[-1])  # warms it
        size = min((peer(size)[0], size) for size in BATCH_SIZES)[1]
        theirs[f"{name}, batches of {size}"] = partial(peer, size)
    results = [{name: timed() for name, timed in (theirs | ours).items()} for _ in range(rounds)]
    reference = results[0][next(iter(theirs))][1]
    for name in theirs | ours:
        cosine = (results[0][name][1] * reference).sum(axis=1).min()
        if not cosine > 0.98:
            raise SystemExit(f"{name} gives other embeddings (cosine {cosine}), so the rates are not comparable")
        line = f"  {name}: {spread([TEXTS / each[name][0] for each in results])} texts/s"
        if name in ours:
            ratios = [min(each[peer][0] for peer in theirs) / each[name][0] for each in results]
            line += f", {spread(ratios, 2)} times the faster peer; {verdict(ratios, 1.5, 'x', 1)}"
        print(line, flush=True)
    rates = {name: [TEXTS / each[name][0] for each in results] for name in ours | theirs}
    record(f"embed/{dtype}", f"{TEXTS} texts of mixed lengths; {dtype}", "texts/s", rates)


def run(rows: list[str], args: argparse.Namespace) -> None:
    torch.set_num_threads(CORES)
    published = models.folder(MODEL)
    texts = random_texts(published, args.seed)
    tokens = sum(len(text.split()) + 2 for text in texts)
    with tempfile.TemporaryDirectory() as work, onnx_runtime(texts, Path(work)) as onnx:
        for dtype in args.dtypes:
            model = SentenceTransformer(str(published), device="cpu", model_kwargs={"dtype": getattr(torch, dtype)})
            # Lockstep multiplies in the weights' type, so it gets the weights that the peer has rounded.
            folder = Path(work, dtype)
            model.save(str(folder), create_model_card=False)
            flags = ["--dtype", models.DTYPES[dtype], *args.flags]
            ours: dict[str, Callable[[], Timed]] = {
                f"Lockstep, {ranks} x {CORES // ranks} threads": partial(
                    run_lockstep, Lockstep(args.lockstep, folder, [*flags, f"--nproc-per-node={ranks}"]), texts
                )
                for ranks in (1, 2)
                if ranks <= CORES
            }
            print(f"embed: {TEXTS} texts, {tokens:,} tokens; {dtype}; {CORES} cores", flush=True)
            peers: dict[str, Peer] = {"sentence-transformers": partial(encode, model, texts)}
            compare(peers | {"ONNX Runtime in float32": onnx}, ours, dtype, args.rounds)
