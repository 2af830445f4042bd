"""The specs of gpt-oss and GLM-4 MoE, for families.py."""

import torch

from families import BF16, F16, FULL, GROUPED, SLIDING, Spec, Tensors, sizes, yarn


def past_the_clamps(tensors: Tensors) -> Tensors:
    """Make gpt-oss's gates and ups so large that many are clamped, and its experts' results no larger."""
    factors = {"gate_up_proj": 4, "down_proj": 1 / 16, "sinks": 3}
    return {name: tensor * factors.get(name.split(".")[-1], 1) for name, tensor in tensors.items()}


def random_mxfp4(tensors: Tensors) -> Tensors:
    """Replace gpt-oss's experts by random codes and scales of about their size. Transformers says what those mean."""
    tensors = past_the_clamps(tensors)
    for name in [name for name, tensor in tensors.items() if tensor.dim() == 3]:
        weight = tensors.pop(name)
        experts, inputs, outputs = weight.shape
        blocks = (experts, outputs, inputs // 32)
        exponent = 127 + int((weight.float().std() / 3).log2().round())
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(exponent - 1, exponent + 2, blocks, dtype=torch.uint8)
    return tensors


def with_choice_biases(tensors: Tensors) -> Tensors:
    return {n: torch.randn(t.shape) * 0.3 if n.endswith("correction_bias") else t for n, t in tensors.items()}


def with_draft_layer(tensors: Tensors) -> Tensors:
    return with_choice_biases(tensors) | {"model.layers.3.enorm.weight": torch.ones(20, dtype=BF16)}


def with_float32_routers(tensors: Tensors) -> Tensors:
    """Transformers keeps GLM's routers in float32, and so saves them."""
    routers = {n: t.float() + torch.randn(t.shape) / 100 for n, t in tensors.items() if n.endswith(".gate.weight")}
    return with_choice_biases(tensors) | routers


UNCONVERTED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
SPECS = [
    # As in the published models the experts are as wide as the stream, so no shape shows that down_proj is transposed.
    Spec(
        "gpt-oss",
        "GptOssForCausalLM",
        BF16,
        sizes(21, 21, 4, head_dim=16, sliding_window=9, layer_types=[FULL, SLIDING], **GROUPED)
        | {"num_local_experts": 5, "num_experts_per_tok": 3, "rope_parameters": yarn(truncate=False)},
        embeds=True,
        tensors=past_the_clamps,
    ),
    # Three ranks would cut these experts' blocks, and two would not. The pattern of windows and the RoPE are the defaults.
    Spec(
        "gpt-oss-mxfp4",
        "GptOssForCausalLM",
        BF16,
        sizes(32, 64, 4, head_dim=16, sliding_window=20, num_local_experts=7, **GROUPED),
        keys={"layer_types": None, "rope_parameters": None, "swiglu_alpha": None, "num_experts_per_tok": None}
        | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": UNCONVERTED}},
        tensors=random_mxfp4,
    ),
    Spec(
        "glm4-moe",
        "Glm4MoeForCausalLM",
        BF16,
        sizes(20, 23, 4, layers=3, head_dim=16, attention_bias=True, use_qk_norm=True, **GROUPED)
        | {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 9}
        | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
        keys={"rope_parameters": None, "rope_theta": 700.0, "partial_rotary_factor": 0.5},
        tensors=with_draft_layer,
    ),
    Spec(
        "glm4-moe-fused",
        "Glm4MoeForCausalLM",
        F16,
        sizes(24, 23, 4, head_dim=8, first_k_dense_replace=0, partial_rotary_factor=0.75, **GROUPED)
        | {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 7}
        | {"n_shared_experts": 2, "norm_topk_prob": False},
        fused=True,
        tensors=with_float32_routers,
    ),
]
