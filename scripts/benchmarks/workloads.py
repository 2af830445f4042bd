"""The rows that time generation: what each asks of which model, and its target."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from contenders import Workload

# Models with random weights, in the words of their configs. The first has Llama-3.2-1B's shape.
LARGE = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "num_experts": 1,
}
MIXTURE = {
    "num_hidden_layers": 12,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "vocab_size": 32768,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}


@dataclass(frozen=True)
class Row:
    title: str
    work: Callable[[int, int], Workload]  # of the vocabulary's size and a seed
    times: float | None = None  # the target, as a multiple of the fastest peer
    share: float | None = None  # or as a percentage of the machine's limit
    shape: dict[str, int] | None = None  # of a random model, in place of --model
    avx2: bool = False


def logarithmic(rng: random.Random, least: int, most: int) -> int:
    """A length that is as likely to fall in one doubling as in another."""
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def mixed(vocab: int, seed: int) -> Workload:
    rng = random.Random(seed)
    prompts = [rng.choices(range(vocab), k=logarithmic(rng, 16, 256)) for _ in range(256)]
    limits = [logarithmic(rng, 8, 64) for _ in prompts]
    return Workload(prompts, max(limits), limits=limits)


def shared_prefixes(vocab: int, seed: int) -> Workload:
    prefixes = Workload.random(8, 512, 0, vocab, seed).prompts
    endings = Workload.random(64, 32, 0, vocab, seed + 1).prompts
    prompts = [prefixes[i % len(prefixes)] + ending for i, ending in enumerate(endings)]
    random.Random(seed).shuffle(prompts)
    return Workload(prompts, 32, reusable=(len(prompts) - len(prefixes)) * len(prefixes[0]))


BATCH = partial(Workload.random, 32, 128, 64)
ROWS = {
    "batch": Row("32 requests, 128 tokens in, 64 out", BATCH, times=2),
    "mixed": Row("256 requests, 16 to 256 tokens in, 8 to 64 out", mixed, times=2),
    "prefix": Row("64 requests that share 8 prefixes of 512 tokens, 32 more in, 32 out", shared_prefixes, times=3),
    "prefill": Row("a prompt of 512 tokens", partial(Workload.random, 1, 512, 1), share=80),
    "decode": Row("one stream, 8 tokens in, 256 out", partial(Workload.random, 1, 8, 256), share=85),
    "long": Row("one request, 4,000 tokens in, 32 out", partial(Workload.random, 1, 4000, 32)),
    "avx2": Row("32 requests, 128 tokens in, 64 out, AVX2 forced", BATCH, times=2, avx2=True),
    "large": Row(
        "1.2B parameters, 16 requests, 96 tokens in, 32 out", partial(Workload.random, 16, 96, 32), shape=LARGE
    ),
    "experts": Row("0.7B parameters in 32 experts, 32 requests, 128 tokens in, 64 out", BATCH, shape=MIXTURE),
}
