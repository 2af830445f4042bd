"""The least time in which a machine with given ceilings could answer a workload."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

from contenders import Workload


@dataclass(frozen=True)
class Decoder:
    """The sizes that decide the cost of a Llama-like model. A dense one has one expert."""

    attention: int  # weights, in all layers
    expert: int  # weights of one expert, in all layers
    experts: int
    chosen: int  # experts for each token
    head: int  # weights
    queries: int  # elements for each token, in all layers
    kv_elements: int  # the same, of keys and values together
    kv_heads: int
    width: float  # bytes of a weight
    head_width: float | None = None  # the same, in a head that stays unquantised when the rest is not

    @staticmethod
    def read(model: Path) -> "Decoder":
        config = json.loads((model / "config.json").read_text())
        if "intermediate_size" not in config:
            raise SystemExit(f"the benchmarks need a Llama-like model, and {model} is a {config['model_type']}")
        layers, hidden, heads = config["num_hidden_layers"], config["hidden_size"], config["num_attention_heads"]
        size, kv_heads = config.get("head_dim") or hidden // heads, config.get("num_key_value_heads", heads)
        with next(model.glob("*.safetensors")).open("rb") as file:
            tensors = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        return Decoder(
            attention=layers * hidden * 2 * size * (heads + kv_heads),
            expert=layers * hidden * 3 * config.get("moe_intermediate_size", config["intermediate_size"]),
            experts=config.get("num_experts", config.get("num_local_experts", 1)),
            chosen=config.get("num_experts_per_tok", 1),
            head=hidden * config["vocab_size"],
            queries=layers * size * heads,
            kv_elements=layers * 2 * size * kv_heads,
            kv_heads=kv_heads,
            width=2 if any(tensor.get("dtype") in ("BF16", "F16") for tensor in tensors.values()) else 4,
        )

    def least_seconds(
        self, work: Workload, flops: float, bandwidth: float, kv_width: int, products: float | None = None
    ) -> float:
        """Prefill at the arithmetic ceiling, and then each step of decoding at the tighter of the two.

        Products is the ceiling for multiplying by weights, where that is not flops. Attention is always at flops.
        """
        # The weights that a token passes through, counted by the time that they take.
        cost = flops / (products or flops)
        body, head = cost * (self.attention + self.chosen * self.expert), (1 if self.head_width else cost) * self.head
        # Tokens that two prompts start with are computed once, so each costs only what follows its neighbour's.
        arithmetic, previous = 0.0, list[int]()
        for prompt in sorted(work.prompts):
            shared = next((i for i, (a, b) in enumerate(zip(prompt, previous, strict=False)) if a != b), 0)
            arithmetic += 2 * ((len(prompt) - shared) * body + head + self.queries * (len(prompt) ** 2 - shared**2))
            previous = prompt
        seconds = arithmetic / flops
        for step in range(1, work.output):
            contexts = [len(prompt) + step for prompt, n in zip(work.prompts, work.lengths, strict=True) if n > step]
            # A step reads each expert that any request chooses, and the choices are taken to be even.
            experts = self.experts * (1 - (1 - self.chosen / self.experts) ** len(contexts))
            weights = self.attention + experts * self.expert + self.head * (self.head_width or self.width) / self.width
            cached = max(sum(contexts) - work.reusable, 0)
            arithmetic = 2 * (len(contexts) * (body + head) + 2 * self.queries * sum(contexts))
            seconds += max(
                arithmetic / flops, (weights * self.width + cached * self.kv_elements * kv_width) / bandwidth
            )
        return seconds
