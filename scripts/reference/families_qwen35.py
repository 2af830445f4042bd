"""The checkpoints of families.py that have Gated DeltaNet: Qwen3.5 and Qwen3-Next."""

from typing import Any

import torch

from families import BF16, F16, FULL, GROUPED, VOCAB, Spec, Tensors, sizes, yarn

LINEAR = "linear_attention"


def delta_net(key_heads: int, value_heads: int, key_dim: int = 32, value_dim: int = 32) -> dict[str, Any]:
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
    }


def as_published(tensors: Tensors) -> Tensors:
    """Add a draft head, and give DeltaNet memories from one token to a whole prompt, in float32."""
    published = tensors | {"mtp.fc.weight": torch.ones(2, 4, dtype=BF16)}
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            published[name] = torch.linspace(-4.5, 0.5, len(tensor))[torch.randperm(len(tensor))]
        elif name.endswith("linear_attn.norm.weight"):
            published[name] = tensor.float()
        elif name.endswith("norm.weight"):
            published[name] = tensor - 1  # these scale by 1 + weight
    return published


def with_vision(text: dict[str, Any]) -> dict[str, Any]:
    tower = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "num_position_embeddings": 4}
    return {
        "vision_config": tower | {"patch_size": 2, "out_hidden_size": text["hidden_size"]},
        "text_config": {"vocab_size": VOCAB, "max_position_embeddings": 128} | text,
    }


def experts(count: int, chosen: int, width: int, shared: int) -> dict[str, Any]:
    return {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": shared,
    }


MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 200.0, "mrope_interleaved": True, "mrope_section": [2, 1, 1]}
ATTENTION: dict[str, Any] = {
    "head_dim": 32,
    "rope_parameters": MULTIMODAL_ROPE | {"partial_rotary_factor": 0.25},
    **GROUPED,
}
TWO_LAYERS: dict[str, Any] = {"layer_types": [LINEAR, FULL]}
SPECS = [
    # Two and four ranks cut a group of value heads.
    Spec(
        "qwen3-5",
        "Qwen3_5ForConditionalGeneration",
        BF16,
        with_vision(sizes(16, 21, 4, layers=3, layer_types=[LINEAR, FULL, LINEAR], **ATTENTION) | delta_net(3, 6)),
        tensors=as_published,
    ),
    # Its DeltaNet has the published size of head, which is the one that a GPU gives to its tensor cores.
    Spec(
        "qwen3-5-text",
        "Qwen3_5ForCausalLM",
        BF16,
        sizes(12, 19, 4, head_dim=16, attention_bias=True, tie_word_embeddings=True, **GROUPED, **TWO_LAYERS)
        | {"rope_parameters": yarn(partial_rotary_factor=0.5), "rms_norm_eps": 1e-3}
        | delta_net(1, 4, 128, 128),
        embeds=True,
        keys={"layer_types": None, "full_attention_interval": 2},
        tensors=as_published,
    ),
    Spec(
        "qwen3-5-moe",
        "Qwen3_5MoeForConditionalGeneration",
        BF16,
        with_vision(sizes(16, 1, 4, **ATTENTION, **TWO_LAYERS) | delta_net(2, 4, 32, 64) | experts(6, 2, 11, 11)),
        fused=True,
        tensors=as_published,
    ),
    Spec(
        "qwen3-next",
        "Qwen3NextForCausalLM",
        F16,
        sizes(14, 17, 4, head_dim=16, mlp_only_layers=[1], linear_conv_kernel_dim=3, **GROUPED, **TWO_LAYERS)
        | delta_net(2, 6, 64, 32)
        | experts(5, 2, 9, 13),
        keys={"rope_parameters": None, "rope_theta": 150.0, "partial_rotary_factor": None},
        tensors=as_published,
    ),
]
