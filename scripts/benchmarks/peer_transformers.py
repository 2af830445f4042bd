"""Transformers as a peer."""

from pathlib import Path
from typing import Any

import torch

from contenders import Transformers, Workload
from peer_protocol import Engine, Job, Request, Tokens, serve

BATCH = 32


def batches(prompts: Tokens, lengths: list[int]) -> list[list[int]]:
    """Groups the requests' indexes. A batch is padded to its longest prompt and answer, so like goes with like."""
    order = sorted(range(len(prompts)), key=lambda i: lengths[i])
    if len({(len(prompt), length) for prompt, length in zip(prompts, lengths, strict=True)}) == 1:
        return [order]
    pairs = (sorted(order[i : i + 2 * BATCH], key=lambda i: len(prompts[i])) for i in range(0, len(order), 2 * BATCH))
    return [pair[i : i + BATCH] for pair in pairs for i in range(0, len(pair), BATCH)]


def load(model: str, settings: dict[str, Any]) -> Engine:
    torch.set_num_threads(settings["threads"])
    transformers = Transformers(Path(model), settings["dtype"], settings["mode"])

    def engine(request: Request) -> Job:
        prompts, lengths, _, _ = request

        def job() -> Tokens:
            outputs: Tokens = [[] for _ in prompts]
            for batch in batches(prompts, lengths):
                work = Workload([prompts[i] for i in batch], max(lengths[i] for i in batch))
                for i, output in zip(batch, transformers.generate(work, work.output), strict=True):
                    outputs[i] = output[: lengths[i]]
            return outputs

        return job

    return engine


if __name__ == "__main__":
    serve(load)
