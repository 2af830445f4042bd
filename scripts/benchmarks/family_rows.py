"""A batch on each newer family, beside every peer that runs it."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import gpu_steps
import models
import peers
import synthetic
import workloads
from contenders import Lockstep
from family_shapes import FAMILIES
from installs import cached
from roofline import Decoder

ROWS = ("families",)


class Comparison(models.Comparison):
    def decoder(self) -> Decoder:
        """With so few layers, the last one's unneeded rows would loosen the limit by a tenth."""
        return replace(super().decoder(), spares_last=True)


def random_model(shape: dict[str, Any]) -> Path:
    """Its tokenizer has all of the vocabulary, since llama.cpp cuts Gemma's embedding down to that."""

    def make(folder: Path) -> None:
        gpu_steps.make(folder, shape)
        (folder / "tokenizer.json").write_text(json.dumps(synthetic.tokenizer(shape["vocab_size"], seed=0)))

    return cached("family-model", shape, make)


def compare(family: str, args: argparse.Namespace) -> None:
    model = random_model(FAMILIES[family])
    row = replace(workloads.ROWS["large"], title="16 requests, 96 tokens in, 32 out", times=1, share=80)
    lockstep = Lockstep(args.lockstep, model, ["--device=cpu", *args.flags])
    comparison = Comparison(f"families/{family}", row, model, "bfloat16", lockstep, args.seed)
    contest = peers.Contest(model, "bfloat16", comparison.work.context, False, args.modes, newer=True)
    # One peer at a time, so that one which cannot run the family costs only its own figure.
    ran = False
    for name in args.peers:
        try:
            setups = list(peers.PEERS[name](contest))
            models.compete(setups, contest, [] if args.prepare else [comparison], lockstep, args.rounds)
            ran = True
        except SystemExit as failure:
            print(f"{comparison.key}: {name} does not run it:\n{str(failure)[-1500:]}", flush=True)
        comparison.heats.clear()
    if not ran and not args.prepare:
        comparison.final({}, args.rounds)


def run(_rows: list[str], args: argparse.Namespace) -> None:
    for family in args.families:
        compare(family, args)
