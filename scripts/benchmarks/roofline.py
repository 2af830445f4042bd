"""The least time in which a machine with given ceilings could answer a workload."""

import json
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contenders import Workload

# A token costs each number of the state three multiply-adds, in float32 and so at half the rate.
STATE_COST = 6


def headers(model: Path) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in model.glob("*.safetensors"):
        with path.open("rb") as file:
            tensors |= json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
    return {name: tensor for name, tensor in tensors.items() if name != "__metadata__"}


@dataclass(frozen=True)
class Decoder:
    """The sizes that decide the cost of a decoder. A dense one has its MLPs as one expert."""

    attention: int  # weights that every token passes through, other than those, in all layers
    expert: int  # weights of one expert, in all layers
    experts: int
    chosen: int  # experts for each token
    head: int  # weights
    queries: int  # elements for each token, in all layers
    kv_elements: int  # the same, of keys and values together
    kv_heads: int
    width: float  # bytes of a weight
    layers: int
    state: int  # float32s of a sequence's recurrent state
    head_width: float | None = None  # bytes of a weight, in a head that stays unquantised when the rest is not
    spares_last: bool = False  # a prompt's rows skip the last layer's experts, as only its last row needs them

    @staticmethod
    def read(model: Path) -> "Decoder":
        config, tensors = json.loads((model / "config.json").read_text()), headers(model)

        def shapes(pattern: str) -> list[list[int]]:
            found = (tensor["shape"] for name, tensor in tensors.items() if re.search(pattern, name))
            return [shape for shape in found if len(shape) > 1]

        def weights(pattern: str) -> int:
            return sum(map(math.prod, shapes(pattern)))

        if not shapes(r"self_attn\.o_proj"):
            raise SystemExit(f"the benchmarks need a Llama-like model, and {model} is a {config['model_type']}")
        experts = next(
            (config[key] for key in ("num_experts", "num_local_experts", "n_routed_experts") if config.get(key)), 1
        )
        routed = weights(r"\.experts\." if experts > 1 else r"\.mlp\.")
        return Decoder(
            attention=weights(r"\.layers\.|per_layer_model_projection") - weights("ngram_embedding") - routed,
            expert=routed // experts,
            experts=experts,
            chosen=config.get("num_experts_per_tok", 1),
            head=config["hidden_size"] * config["vocab_size"],
            queries=sum(cols for _, cols in shapes(r"self_attn\.o_proj")),
            kv_elements=sum(rows for rows, _ in shapes(r"self_attn\.([kv]_proj|kv_a_proj_with_mqa)\.")),
            kv_heads=config.get("num_key_value_heads", config["num_attention_heads"]),
            width=2 if any(tensor["dtype"] in ("BF16", "F16") for tensor in tensors.values()) else 4,
            layers=config["num_hidden_layers"],
            state=sum(cols * config["linear_key_head_dim"] for _, cols in shapes(r"linear_attn\.out_proj")),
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
        body += STATE_COST * self.state
        spared = cost * self.chosen * self.expert / self.layers if self.spares_last else 0
        # Tokens that two prompts start with are computed once, so each costs only what follows its neighbour's.
        arithmetic, previous = 0.0, list[int]()
        for prompt in sorted(work.prompts):
            shared = next((i for i, (a, b) in enumerate(zip(prompt, previous, strict=False)) if a != b), 0)
            rows = (len(prompt) - shared) * (body - spared) + spared
            arithmetic += 2 * (rows + head + self.queries * (len(prompt) ** 2 - shared**2))
            previous = prompt
        seconds = arithmetic / flops
        for step in range(1, work.output):
            contexts = [len(prompt) + step for prompt, n in zip(work.prompts, work.lengths, strict=True) if n > step]
            # A step reads each expert that any request chooses, and the choices are taken to be even.
            experts = self.experts * (1 - (1 - self.chosen / self.experts) ** len(contexts))
            weights = self.attention + experts * self.expert + self.head * (self.head_width or self.width) / self.width
            cached = max(sum(contexts) - work.reusable, 0)
            arithmetic = 2 * (len(contexts) * (body + head) + 2 * self.queries * sum(contexts))
            # Each sequence's state is read and written.
            moved = weights * self.width + cached * self.kv_elements * kv_width + len(contexts) * 8 * self.state
            seconds += max(arithmetic / flops, moved / bandwidth)
        return seconds
