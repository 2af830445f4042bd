"""What each lossy mode costs in accuracy, on passages of a book, against Transformers in float32."""

import argparse
import json
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import peers
import precisions
from contenders import Lockstep
from installs import cached
from peer_protocol import Logprobs, Request, Tokens
from report import record, verdict

ROWS = ("perplexity",)
ALTERNATIVES = 20
EARLY = 32  # positions. The first tokens have huge activations, which rounded inputs serve worst.
MOST_FOR_INT8 = 1  # percent more perplexity

T = TypeVar("T")
Top = dict[str, float]  # the logprobs of the likeliest tokens, by their ids


@dataclass(frozen=True)
class Scores:
    """For each passage, and each of its tokens but the first."""

    logprobs: Logprobs
    top: list[list[Top]] | None = None


def reference(model: Path) -> tuple[Tokens, Scores]:
    found = precisions.passages(model)
    tokens, logprobs, top = ([passage[key] for passage in found] for key in ("tokens", "logprobs", "top"))
    return tokens, Scores(logprobs, top)


def lockstep_scores(lockstep: Lockstep, passages: Tokens) -> Scores:
    lines = [{"prompt": tokens, "max_tokens": 0, "prompt_logprobs": ALTERNATIVES} for tokens in passages]
    _, _, answers = lockstep.answer(lines)
    logprobs, top = [], []
    for tokens, answer in zip(passages, answers, strict=True):
        places = answer["choices"][0]["prompt_logprobs"][1:]
        logprobs.append([place[str(token)]["logprob"] for token, place in zip(tokens[1:], places, strict=True)])
        top.append([{token: each["logprob"] for token, each in place.items() if each["rank"]} for place in places])
    return Scores(logprobs, top)


def peer_scores(setup: peers.Setup, contest: peers.Contest, passages: Tokens) -> Scores:
    """They depend on nothing of Lockstep's, so they are kept."""

    def write(folder: Path) -> None:
        with peers.conversation(setup, contest) as ask:
            _, logprobs = ask(Request(passages, [0] * len(passages), contest.context, False))
        (folder / "logprobs.json").write_text(json.dumps(logprobs))

    return Scores(json.loads((cached("peer-scores", (setup, passages), write) / "logprobs.json").read_text()))


def divergence(exact: Top, other: Top) -> float:
    """KL(exact || other) in nats, over the tokens that both list and one bin for all others.

    Pooling tokens can only hide differences, so the divergence over the whole vocabulary is at least this.
    """
    bins = [(math.exp(exact[token]), math.exp(other[token])) for token in exact.keys() & other.keys()]
    rest = (1 - sum(p for p, _ in bins), 1 - sum(q for _, q in bins))
    return sum(p * math.log(p / q) for p, q in [*bins, rest] if min(p, q) > 0)


def same_first(exact: Top, other: Top) -> bool:
    return max(exact, key=exact.__getitem__) == max(other, key=other.__getitem__)


def paired(measure: Callable[[T, T], float], exact: list[list[T]], other: list[list[T]]) -> list[list[float]]:
    return [[measure(a, b) for a, b in zip(*passage, strict=True)] for passage in zip(exact, other, strict=True)]


def mean(passages: list[list[float]], positions: int | None = None) -> float:
    return statistics.fmean(value for passage in passages for value in passage[:positions])


def report(size: str, name: str, exact: Scores, found: Scores) -> float:
    """Prints a contender's figures, and returns its perplexity."""
    perplexity = math.exp(-mean(found.logprobs))
    losses = paired(lambda a, b: a - b, exact.logprobs, found.logprobs)
    rise = 100 * math.expm1(mean(losses))
    # Passages are independent of each other, and the tokens of one are not.
    error = (100 + rise) * statistics.stdev(map(statistics.fmean, losses)) / math.sqrt(len(losses))
    moves = paired(lambda a, b: abs(a - b), exact.logprobs, found.logprobs)
    line = f"  {name}: {perplexity:.3f}, {rise:+.2f}% ± {error:.2f}"
    line += f"; logprobs move {mean(moves):.4f} [{mean(moves, EARLY):.4f}]"
    if exact.top and found.top:
        nats, same = paired(divergence, exact.top, found.top), paired(same_first, exact.top, found.top)
        line += f"; KL {mean(nats):.5f} [{mean(nats, EARLY):.5f}]; top-1 {mean(same):.1%}"
        record(f"divergence/{size}/{name}", f"from float32; {size}", "nats", {name: [mean(nats)]}, top1=mean(same))
    if name == "Lockstep, int8":
        line += f"; {verdict([rise], MOST_FOR_INT8, '%', most=True)}"
    print(line, flush=True)
    return perplexity


def compare(size: str, args: argparse.Namespace) -> None:
    model = precisions.model(size)
    passages, exact = reference(model)
    length = max(map(len, passages))
    print(f"perplexity: {size}, {len(passages)} passages of {length} tokens; in brackets, their first {EARLY} alone")
    figures = {"Transformers, float32": math.exp(-mean(exact.logprobs))}
    print(f"  Transformers, float32: {figures['Transformers, float32']:.3f}", flush=True)
    for bits in args.widths:
        contest = precisions.contest(size, length, bits)
        for setup in precisions.peer_setups(contest, args):
            figures[setup.name] = report(size, setup.name, exact, peer_scores(setup, contest, passages))
    for precision in [] if args.prepare else precisions.chosen(args):
        name = f"Lockstep, {precision.name}"
        figures[name] = report(size, name, exact, lockstep_scores(precision.lockstep(model, args), passages))
    record(f"perplexity/{size}", size, "perplexity", {name: [value] for name, value in figures.items()})


def run(_rows: list[str], args: argparse.Namespace) -> None:
    sizes = [size for size in args.sizes if size in precisions.REAL]
    if not sizes:
        raise SystemExit(f"random weights have no perplexity; name {' or '.join(precisions.REAL)} in --sizes")
    for size in sizes:
        compare(size, args)
