"""Time a whole command that loads a cached model and answers one prompt with one token, beside Transformers."""

import argparse
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable

import ceilings
import models
from contenders import Lockstep
from peers import PRIVATE
from report import record, spread, verdict

ROWS = ("first-token",)

# Its clock stops at the token, while Lockstep's runs on until its output is safe and every process has ended.
TRANSFORMERS = """
import os, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokens = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1, do_sample=False)
print(tokenizer.decode(tokens[0, -1:]), flush=True)
os._exit(0)
"""


def transformers_seconds(model: str, prompt: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-c", TRANSFORMERS, model, prompt]
    with subprocess.Popen(command, env=os.environ | PRIVATE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as peer:
        assert peer.stdout
        if not peer.stdout.readline():
            raise SystemExit(f"Transformers could not run {model}")
        return time.perf_counter() - start


def run(_rows: list[str], args: argparse.Namespace) -> None:
    print("first-token: from the start of a command to its first token, with the model in the page cache", flush=True)
    model, prompt = models.folder(args.model), f"The number after {random.Random(args.seed).randrange(1000)} is"
    lockstep = Lockstep(args.lockstep, model, ["--device=cpu", *args.flags])
    line = {"custom_id": "0", "url": "/v1/completions", "body": {"prompt": prompt, "max_tokens": 1, "temperature": 0}}
    contenders: dict[str, Callable[[], float]] = {
        "Lockstep": lambda: lockstep.answer([line])[1],
        "Transformers": lambda: transformers_seconds(str(model), prompt),
    }
    values: dict[str, list[float]] = {name: [] for name in contenders}
    for seconds in contenders.values():
        seconds()  # warms the page cache
    for _ in range(args.rounds):
        for name, seconds in contenders.items():
            ceilings.measure()  # for the memory that it frees
            values[name].append(seconds())
    for name, each in values.items():
        print(f"  {name}: {spread(each, 2)} s")
    ratios = [theirs / ours for ours, theirs in zip(*values.values(), strict=True)]
    print(f"  {spread(ratios, 1)} times sooner; {verdict(ratios, 10, 'x')}", flush=True)
    record("first-token", "start to first token", "s", values)
