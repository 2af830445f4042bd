"""The checkpoints of families.py that differ little from Llama or Qwen3."""

from typing import Any

from families import BF16, F16, FULL, GROUPED, SLIDING, VOCAB, Spec, Tensors, sizes, yarn

PADDED: dict[str, Any] = {"pad_token_id": None}
VISION = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "patch_size": 1}
VISION_PARTS = {"out_hidden_size": 4, "num_position_embeddings": 4, "deepstack_visual_indexes": []}


def qwen3_vl(**text: Any) -> dict[str, Any]:
    axes = {"rope_type": "default", "rope_theta": 70.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text |= GROUPED | {"head_dim": 8, "vocab_size": VOCAB, "max_position_embeddings": 128, "rope_parameters": axes}
    return {"vision_config": VISION | VISION_PARTS, "text_config": sizes(20, 23, 4, **text)}


def with_experts_transposed(tensors: Tensors) -> Tensors:
    """As published, with a row for each input."""
    return {name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors.items()}


def phi3(original_context: int) -> dict[str, Any]:
    factors = {"short_factor": [1.0, 1.3, 2.1], "long_factor": [1.7, 4.0, 9.5]}
    rope = {"rope_type": "longrope", "rope_theta": 60.0, "partial_rotary_factor": 0.75, **factors}
    contexts = {"max_position_embeddings": 512, "original_max_position_embeddings": original_context}
    return sizes(32, 21, 4, sliding_window=25, rope_parameters=rope, **GROUPED, **PADDED, **contexts)


SPECS = [
    Spec("qwen3-vl", "Qwen3VLForConditionalGeneration", BF16, qwen3_vl() | {"tie_word_embeddings": True}),
    Spec(
        "qwen3-vl-moe",
        "Qwen3VLMoeForConditionalGeneration",
        BF16,
        qwen3_vl(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=7),
        published_tensors=with_experts_transposed,
    ),
    Spec("phi3", "Phi3ForCausalLM", BF16, phi3(original_context=128)),
    Spec("phi3-long", "Phi3ForCausalLM", BF16, phi3(original_context=24), lengths=(33, 90)),
    Spec(
        "smollm3",
        "SmolLM3ForCausalLM",
        BF16,
        sizes(24, 19, 4, layers=3, no_rope_layers=[1, 0, 1], use_sliding_window=True, sliding_window=14, **GROUPED)
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 80.0}, **PADDED},
        keys={"layer_types": None},
    ),
    Spec(
        "granite",
        "GraniteForCausalLM",
        F16,
        sizes(24, 19, 4, rms_norm_eps=0.05, tie_word_embeddings=True, **GROUPED)
        | {"embedding_multiplier": 3, "residual_multiplier": 0.4, "logits_scaling": 0.7, "attention_multiplier": 0.3},
        embeds=True,
    ),
    Spec(
        "granite4",
        "GraniteMoeHybridForCausalLM",
        BF16,
        sizes(24, 5, 4, shared_intermediate_size=19, num_local_experts=0, position_embedding_type="rope", **GROUPED)
        | {"embedding_multiplier": 3, "residual_multiplier": 0.4, "logits_scaling": 0.7, "attention_multiplier": 0.3}
        | {"layer_types": ["attention"] * 2, "mamba_n_heads": 4},
        keys={"layer_types": ["attention"] * 2},
    ),
    Spec("olmo2", "Olmo2ForCausalLM", BF16, sizes(36, 19, 6, attention_bias=True, **GROUPED)),
    Spec(
        "olmo3",
        "Olmo3ForCausalLM",
        BF16,
        sizes(24, 19, 4, sliding_window=10, layer_types=[SLIDING, FULL]),
        keys={"rope_parameters": None, "rope_theta": 500000, "rope_scaling": yarn(attention_factor=1.2)},
    ),
]
