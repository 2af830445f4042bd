"""The tiny checkpoints of Gemma 2 and Gemma 4."""

from typing import Any

import torch

from families import BF16, F16, FULL, SLIDING, VOCAB, Spec, Tensors, sizes


def as_trained(tensors: Tensors) -> Tensors:
    """Give each layer a scalar, and shrink the keys, which nothing else scales."""
    for name, tensor in tensors.items():
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.4, 0.9)
        elif name.endswith("k_norm.weight"):
            tensor.mul_(0.3)
    return tensors


def small_as_published(tensors: Tensors) -> Tensors:
    """Add the keys and values that sharing layers store and never use. Make the layer inputs' epsilon count."""
    root = "model.language_model."
    for layer, like in (3, 1), (4, 2):
        for module in "k_proj", "v_proj", "k_norm":
            stored = tensors[f"{root}layers.{like}.self_attn.{module}.weight"]
            tensors[f"{root}layers.{layer}.self_attn.{module}.weight"] = torch.randn_like(stored)
    tensors[root + "per_layer_model_projection.weight"].mul_(0.005)
    return as_trained(tensors) | {"model.audio_tower.output_proj.weight": torch.ones(2, 2, dtype=BF16)}


def gemma4(model_type: str, layer_types: list[str], **more: Any) -> dict[str, Any]:
    """Return a text_config in the published keys, which Transformers would save as per_layer_config."""
    rope = {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 90.0},
        SLIDING: {"rope_type": "default", "rope_theta": 40.0},
    }
    return sizes(20, 19, 4, layers=len(layer_types), head_dim=8, global_head_dim=16, num_key_value_heads=2) | {
        "model_type": model_type,
        "vocab_size": VOCAB,
        "max_position_embeddings": 128,
        "layer_types": layer_types,
        "sliding_window": 12,
        "rope_parameters": rope,
        "final_logit_softcapping": 3.0,
        "use_bidirectional_attention": "vision",
        "hidden_size_per_layer_input": 0,
        **more,
    }


LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SMALL = gemma4("gemma4_text", [SLIDING, SLIDING, FULL, SLIDING, FULL], num_kv_shared_layers=2) | {
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": VOCAB,
    "num_global_key_value_heads": 1,  # which counts only with attention_k_eq_v
}
EXPERTS = gemma4("gemma4_text", [SLIDING, FULL], **LARGE, enable_moe_block=True) | {
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 9,
}
UNIFIED = gemma4("gemma4_unified_text", [SLIDING, FULL], **LARGE)
TOWER = sizes(4, 4, 1, layers=1, head_dim=4, num_key_value_heads=1, patch_size=2, position_embedding_size=2)
SPECS = [
    Spec(
        "gemma2",
        "Gemma2ForCausalLM",
        BF16,
        sizes(24, 21, 4, head_dim=10, num_key_value_heads=2, query_pre_attn_scalar=7, sliding_window=12)
        | {"attn_logit_softcapping": 2.5, "final_logit_softcapping": 4.0},
        transformers4=True,
        keys={"layer_types": None, "head_dim": 10},
    ),
    Spec(
        "gemma4-small",
        "Gemma4ForConditionalGeneration",
        BF16,
        {"text_config": SMALL},
        embeds=True,
        keys={"text_config": SMALL},
        tensors=small_as_published,
    ),
    Spec(
        "gemma4-moe",
        "Gemma4ForConditionalGeneration",
        BF16,
        {"text_config": EXPERTS, "vision_config": TOWER},
        keys={"text_config": EXPERTS},
        tensors=as_trained,
    ),
    Spec(
        "gemma4-unified",
        "Gemma4UnifiedForConditionalGeneration",
        BF16,
        {"text_config": UNIFIED},
        keys={"text_config": UNIFIED},
        tensors=as_trained,
    ),
    # As Transformers saves it. Its window hides nothing, so two cache groups keep all positions.
    Spec(
        "gemma4-text",
        "Gemma4ForCausalLM",
        F16,
        gemma4("gemma4_text", [SLIDING, FULL], **LARGE, attention_bias=True, sliding_window=128),
        tensors=as_trained,
    ),
]
