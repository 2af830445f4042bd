"""Models of the newer families for the benchmarks: published widths, with fewer layers, experts and tokens."""

from typing import Any

SLIDING, FULL = "sliding_attention", "full_attention"
VOCABULARY = {"vocab_size": 32768}
QWEN = VOCABULARY | {
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "head_dim": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
QWEN_EXPERTS = QWEN | {"hidden_size": 2048, "num_key_value_heads": 2, "num_experts": 32, "num_experts_per_tok": 8}

# Each is a config, in which what is not given is Transformers' default.
FAMILIES: dict[str, dict[str, Any]] = {
    "Qwen3.5-4B": QWEN
    | {"model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216, "num_key_value_heads": 4},
    "Qwen3.5-35B-A3B": QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "Gemma-4-E4B": VOCABULARY
    | {"model_type": "gemma4_text", "num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]}
    | {"hidden_size": 2560, "intermediate_size": 10240, "num_attention_heads": 8, "num_key_value_heads": 2}
    | {"vocab_size_per_layer_input": VOCABULARY["vocab_size"], "final_logit_softcapping": 30.0},
    "gpt-oss-20b": VOCABULARY
    | {"model_type": "gpt_oss", "num_hidden_layers": 4, "num_local_experts": 8, "max_position_embeddings": 131072},
    "Qwen4-35B-A3B": QWEN_EXPERTS
    | {"model_type": "qwen4_exp_text", "ple_layer_ids": [2], "ngram_vocab_size_base": 100_000, "split_ngram_parts": 4}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"},
    "GLM-4.7-Flash": VOCABULARY
    | {"model_type": "glm4_moe_lite", "num_hidden_layers": 6, "n_routed_experts": 16}
    | {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0, "topk_method": "noaux_tc"},  # which peers read
}

# For a rehearsal of scripts/gpu-check.
SMALL = QWEN | {"model_type": "qwen3_5_text", "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64}
SMALL |= {"num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
