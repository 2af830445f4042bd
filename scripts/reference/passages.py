"""Write passages of a book as a model's tokens, with what Transformers predicts for each of them in float32.

The book is Isaac Newton's Opticks (fourth edition, 1730), as Project Gutenberg's Distributed Proofreaders transcribed
it. It is in the public domain, and comes with every installation of Go.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

import greedy

PASSAGES, LENGTH = 16, 512  # the second is in tokens
ALTERNATIVES = 20  # as many as Lockstep reports
PROSE = 200  # characters, below which a paragraph is a heading or a caption


def paragraphs() -> list[str]:
    """The book's prose, without its tables, its line breaks and the marks for italics."""
    root = subprocess.run(["go", "env", "GOROOT"], check=True, capture_output=True, text=True).stdout.strip()
    book = Path(root, "src", "testdata", "Isaac.Newton-Opticks.txt").read_text(encoding="utf-8")
    prose = [block for block in book.split("\n\n") if len(block) >= PROSE and "   " not in block]
    return [" ".join(block.replace("_", "").split()) for block in prose]


def passages(tokenizer: PreTrainedTokenizerFast) -> Iterator[list[int]]:
    """They are spread evenly over the book, and each starts with a paragraph."""
    prose = paragraphs()
    stride = len(prose) // PASSAGES
    for start in range(0, PASSAGES * stride, stride):
        yield tokenizer.encode("\n\n".join(prose[start : start + stride]), truncation=True, max_length=LENGTH)


def scored(model: PreTrainedModel, tokens: list[int]) -> dict[str, Any]:
    """For each token but the first: its logprob, and the likeliest tokens in its place with theirs."""
    with torch.inference_mode():
        logprobs = model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0].log_softmax(-1)
    values, ids = logprobs.topk(ALTERNATIVES)
    return {
        "tokens": tokens,
        "logprobs": logprobs[range(len(logprobs)), tokens[1:]].tolist(),
        "top": [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL_DIR")
    parser.add_argument("out", type=Path, metavar="OUT.json")
    args = parser.parse_args()
    model, tokenizer = greedy.load(args.model), PreTrainedTokenizerFast.from_pretrained(args.model)
    args.out.write_text(json.dumps([scored(model, tokens) for tokens in passages(tokenizer)]))


if __name__ == "__main__":
    main()
