"""The tiny checkpoints of ModernBERT, EmbeddingGemma and MPNet."""

from families import BF16, F16, F32, FULL, GROUPED, SLIDING, Spec, Tensors, sizes


def strong_position_bias(tensors: Tensors) -> Tensors:
    """Make a single distance in the wrong bucket change the answers."""
    return {name: tensor * 3 if "relative_attention_bias" in name else tensor for name, tensor in tensors.items()}


SPECIAL = {"pad_token_id": 1, "cls_token_id": 0, "sep_token_id": 2}
ROPES = {FULL: {"rope_type": "default", "rope_theta": 900.0}, SLIDING: {"rope_type": "default", "rope_theta": 40.0}}
SPECS = [
    # As published: in the keys of Transformers 4, two of which it never reads.
    Spec(
        "modernbert",
        "ModernBertForMaskedLM",
        F32,
        sizes(24, 37, 4, layers=4, local_attention=20, norm_eps=0.01, **SPECIAL),
        keys={"layer_types": None, "rope_parameters": None, "global_attn_every_n_layers": 3}
        | {"global_rope_theta": 700.0, "local_rope_theta": 50.0}
        | {"layer_norm_eps": 1e-5, "position_embedding_type": "absolute"},
    ),
    Spec(
        "modernbert-biases",
        "ModernBertModel",
        BF16,
        sizes(32, 19, 4, layers=3, local_attention=11, layer_types=[SLIDING, FULL, SLIDING], **SPECIAL)
        | {"rope_parameters": ROPES, "norm_bias": True, "attention_bias": True, "mlp_bias": True},
    ),
    Spec(
        "gemma3-bidirectional",
        "Gemma3TextModel",
        BF16,
        sizes(24, 37, 4, layers=3, head_dim=32, query_pre_attn_scalar=20, sliding_window=24, **GROUPED)
        | {"layer_types": [SLIDING, FULL, SLIDING], "rope_parameters": ROPES, "use_bidirectional_attention": True},
    ),
    # Its longest sequence reaches the last bucket, which starts at a distance of 91.
    Spec(
        "mpnet",
        "MPNetForMaskedLM",
        F16,
        sizes(20, 33, 5, layer_norm_eps=0.01),
        tensors=strong_position_bias,
        lengths=(1, 7, 33, 110),
    ),
]
