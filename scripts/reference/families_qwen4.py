"""The checkpoints of families.py for Qwen4."""

from typing import Any

import torch

from families import BF16, F16, FULL, GROUPED, Spec, Tensors, sizes
from families_qwen35 import ATTENTION, LINEAR, as_published, delta_net, experts, with_vision

TABLE_SCALE = 0.375


def qwen4(streams: int, rank: int, heads: int, dim: int, budget: int) -> dict[str, Any]:
    """The index needs many heads. Otherwise blocks often tie at a score of 0, and Transformers may take any of them."""
    index = {"indexer_n_heads": heads, "indexer_head_dim": dim, "indexer_budget": budget}
    return index | {"indexer_kv_heads": 1, "indexer_compress_ratio": 4, "hc_count": streams, "hc_lowrank": rank}


def n_grams(layers: list[int], longest: int, heads_each: int, width: int, **more: Any) -> dict[str, Any]:
    table = {"ngram_vocab_size_base": 30, "make_ngram_vocab_size_divisible_by": 16, "split_ngram_parts": 5}
    shape = {"ple_layer_ids": layers, "ngram_size": longest, "heads_per_ngram": heads_each, "ple_embed_dim": width}
    return table | shape | more


def qwen4_published(tensors: Tensors) -> Tensors:
    """The norms of the n-grams scale by 1 + weight too. Their tables get numbers that FP8 can hold."""
    published = as_published(tensors)
    for name, tensor in tensors.items():
        if ".ple.norm_" in name:
            published[name] = tensor - 1
        elif ".ngram_embedding." in name:
            published[name] = (tensor * 4).to(torch.float8_e4m3fn).to(tensor.dtype) * TABLE_SCALE
    return published


def with_fp8_tables(tensors: Tensors) -> Tensors:
    """Store the tables as Transformers' FP8Embedding reads them."""
    stored = dict(tensors)
    for name, tensor in tensors.items():
        table, found, _ = name.partition(".shard_")
        if found:
            stored[name] = (tensor.float() / TABLE_SCALE).to(torch.float8_e4m3fn)
            stored[f"{table}.weight_scale"] = torch.tensor([TABLE_SCALE], dtype=tensor.dtype)
    return stored


SPECS = [
    Spec(
        "qwen4-moe",
        "Qwen4MoeForConditionalGeneration",
        BF16,
        with_vision(
            sizes(16, 1, 4, layers=4, layer_types=[LINEAR, FULL, LINEAR, FULL], **ATTENTION)
            | delta_net(2, 4)
            | experts(6, 2, 11, 11)
            | qwen4(4, 7, 12, 16, budget=16)
            | n_grams([1, 3], 3, 3, 18, eos_token_id=[9, 2], output_gate_type="sigmoid")
        ),
        tensors=qwen4_published,
        published_tensors=with_fp8_tables,
    ),
    # Four ranks are more than its n-grams have heads.
    Spec(
        "qwen4-exp-text",
        "Qwen4ExpForCausalLM",
        F16,
        sizes(14, 1, 4, head_dim=16, layer_types=[FULL, LINEAR], norm_topk_prob=False, **GROUPED)
        | delta_net(1, 4)
        | experts(5, 2, 9, 13)
        | qwen4(2, 5, 9, 20, budget=24)
        | n_grams([2], 4, 1, 15, ple_conv_kernel_size=2),
        fused=True,
        embeds=True,
        tensors=qwen4_published,
    ),
    # Its attention has the published size of head, which is the one that a GPU gives to its tensor cores.
    Spec(
        "qwen4-text",
        "Qwen4ForCausalLM",
        BF16,
        sizes(12, 19, 4, head_dim=256, num_key_value_heads=1, layer_types=[LINEAR, FULL])
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 200.0, "partial_rotary_factor": 0.0625}}
        | delta_net(1, 4)
        | qwen4(3, 6, 16, 20, budget=32),
        tensors=qwen4_published,
    ),
]
