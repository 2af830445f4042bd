"""The checkpoints of families.py that have latent attention: DeepSeek-V3, Kimi K2 and GLM-4 Lite."""

from typing import Any

from families import BF16, F16, Spec, sizes, yarn
from families_moe import with_choice_biases, with_draft_layer


def latent(query_rank: int | None, rank: int, plain: int, rotated: int, value: int, heads: int) -> dict[str, Any]:
    return {
        "q_lora_rank": query_rank,
        "kv_lora_rank": rank,
        "qk_nope_head_dim": plain,
        "qk_rope_head_dim": rotated,
        "v_head_dim": value,
        "num_key_value_heads": heads,
    }


def routed(count: int, chosen: int, width: int, groups: int = 1, chosen_groups: int = 1) -> dict[str, Any]:
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "n_group": groups,
        "topk_group": chosen_groups,
        "first_k_dense_replace": 1,
    }


OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}
SPECS = [
    Spec(
        "deepseek-v3",
        "DeepseekV3ForCausalLM",
        BF16,
        sizes(20, 23, 5, layers=3, rope_parameters=yarn(mscale=1.0, mscale_all_dim=1.0))
        | latent(11, 14, 6, 8, 7, heads=5)
        | routed(12, 3, 9, groups=4, chosen_groups=2),
        transformers4=True,
        embeds=True,
        keys={"rope_interleave": None, "head_dim": None, "qk_head_dim": None, "moe_layer_freq": 1} | OWN_CODE,
        tensors=with_draft_layer,
    ),
    # Its latent has the published size, which is the one that a GPU gives to its tensor cores. Its YaRN has no blend.
    Spec(
        "kimi-k2",
        "DeepseekV3ForCausalLM",
        BF16,
        sizes(12, 13, 4, rope_parameters=yarn(beta_fast=1.0, beta_slow=1.0, mscale=1.2, mscale_all_dim=0.6))
        | latent(None, 512, 4, 64, 4, heads=4)
        | routed(5, 2, 7),
        tensors=with_choice_biases,
        published_keys={"model_type": "kimi_k2"},
    ),
    Spec(
        "glm4-moe-lite",
        "Glm4MoeLiteForCausalLM",
        F16,
        sizes(18, 21, 4, layers=3, attention_bias=True, rope_interleave=False, rms_norm_eps=0.02)
        | {"mlp_layer_types": ["sparse", "dense", "sparse"]}
        | latent(9, 10, 12, 4, 16, heads=4)
        | routed(6, 2, 5),
        fused=True,
        tensors=with_choice_biases,
    ),
]
