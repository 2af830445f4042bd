"""The models of the quantised rows, and the precisions at which Lockstep runs them."""

import argparse
import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import models
import peers
from ceilings import features
from contenders import Lockstep, Workload
from installs import call, environment
from roofline import Decoder
from workloads import LARGE

REAL = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
SIZES = (*REAL, "1B")  # the last has random weights
WIDTHS = (8, 4)  # in bits
PACKER = ("compressed-tensors==0.21.0", "transformers==5.27.1", *peers.TORCH)
PASSAGES = Path(__file__).parents[1] / "reference" / "passages.py"
SAMPLES, SAMPLE_TOKENS = 4, 128  # for calibration


def model(size: str) -> Path:
    return models.folder(REAL[size]) if size in REAL else models.random_model(LARGE)


def passages(source: Path) -> Any:
    """What passages.py writes for a model."""

    def write(folder: Path) -> None:
        call(sys.executable, PASSAGES, source, folder / "passages.json")

    return json.loads((peers.converted("passages", source, PASSAGES.read_text(), write) / "passages.json").read_text())


def contest(size: str, context: int, bits: int) -> peers.Contest:
    """A peer calibrates on some of the text that it is scored on, which is to its advantage."""
    source = model(size)
    if size in REAL:
        samples = [passage["tokens"][:SAMPLE_TOKENS] for passage in passages(source)[:SAMPLES]]
    else:
        samples = Workload.random(SAMPLES, SAMPLE_TOKENS, 0, models.vocabulary(source), seed=0).prompts
    dtype = "bfloat16" if "avx512_bf16" in features() else "float32"  # emulated bf16 would slow OpenVINO
    return peers.Contest(source, dtype, context, False, [], bits, samples)


def packed(source: Path) -> Path:
    """A folder with the 4-bit checkpoints of pack_int4.py."""
    script, group = Path(__file__).with_name("pack_int4.py"), str(peers.group_size(source))

    def pack(folder: Path) -> None:
        call(environment("packer", PACKER) / "python", script, source, folder, group, env=peers.PRIVATE)

    return peers.converted("int4-model", source, (PACKER, script.read_text(), group), pack)


@dataclass(frozen=True)
class Precision:
    name: str
    bits: int  # of most weights
    arithmetic: str  # the ceiling that bounds its matrix multiplies
    flag: str = "--dtype=auto"
    kv_width: int = 2  # bytes of an element in the KV cache
    head_width: float = 2  # and of a weight of the head

    def checkpoint(self, source: Path) -> Path:
        return packed(source) / self.name if self.bits == 4 else source

    def lockstep(self, source: Path, args: argparse.Namespace) -> Lockstep:
        return Lockstep(args.lockstep, self.checkpoint(source), ["--device=cpu", self.flag, *args.flags])

    def weight_width(self, source: Path) -> float:
        """The mean bytes of a weight that a step reads. Scales count only where there is one for each group."""
        decoder = Decoder.read(source)
        body = decoder.attention + decoder.expert
        width = 0.5 + 2 / peers.group_size(source) if self.bits == 4 else self.bits / 8
        return (body * width + decoder.head * self.head_width) / (body + decoder.head)

    def stored_bytes(self, source: Path) -> float:
        """Of the checkpoint's weights, or of what they become as they load."""
        files = sum(file.stat().st_size for file in self.checkpoint(source).glob("*.safetensors"))
        return files * self.weight_width(source) / 2 if self.bits == 8 else files


PRECISIONS = {
    each.name: each
    for each in (
        Precision("float32", 16, "float32", "--dtype=float32", kv_width=4),
        Precision("auto", 16, "bfloat16"),
        Precision("kv-fp8", 16, "bfloat16", "--kv-cache-dtype=fp8", kv_width=1),
        Precision("int8", 8, "int8", "--quantization=int8", head_width=1 + 4 / 32),
        Precision("fp8", 8, "bfloat16", "--quantization=fp8"),
        Precision("W4A8", 4, "int8", head_width=1),
        Precision("W4A16", 4, "bfloat16", head_width=1),
    )
}


def chosen(args: argparse.Namespace, usual: Iterable[str] = PRECISIONS) -> list[Precision]:
    """Those of --precisions, or else the usual ones, whose weights have one of --widths or are not quantised."""
    return [PRECISIONS[name] for name in args.precisions or usual if PRECISIONS[name].bits in (16, *args.widths)]


def peer_setups(contest: peers.Contest, args: argparse.Namespace) -> list[peers.Setup]:
    return [setup for name in args.peers if name in peers.QUANTIZING for setup in peers.PEERS[name](contest)]
