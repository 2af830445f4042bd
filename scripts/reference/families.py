"""Write a tiny checkpoint of each model family in testdata/families, and what Transformers computes from it."""

import argparse
import copy
import importlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from tiny import downgrade_config

LENGTHS = (1, 7, 33, 90)
SCORED = 40  # positions at the end of a sequence
VOCAB = 67
Tensors = dict[str, torch.Tensor]


@dataclass
class Spec:
    name: str
    architecture: str
    dtype: torch.dtype
    config: dict[str, Any]
    transformers4: bool = False
    fused: bool = False  # experts are saved as Transformers 5 holds them
    embeds: bool = False  # besides generating
    keys: dict[str, Any] = field(default_factory=dict)  # to set in the saved config, or with None to drop
    tensors: Callable[[Tensors], Tensors] | None = None
    lengths: tuple[int, ...] = LENGTHS
    # These two follow the reference, for a published form that Transformers cannot load by itself on a CPU.
    published_keys: dict[str, Any] = field(default_factory=dict)
    published_tensors: Callable[[Tensors], Tensors] | None = None


def sizes(hidden: int, intermediate: int, heads: int, layers: int = 2, **more: Any) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        **more,
    }


def yarn(**fields: Any) -> dict[str, Any]:
    return {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 32, **fields}


def published_gpt2(tensors: Tensors) -> Tensors:
    """Drop the prefix and add the masks, as in OpenAI's checkpoints."""
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    return bare | {f"h.{i}.attn.bias": torch.ones(1, 1, 4, 4).tril() for i in range(2)}


def tensorflow_names(tensors: Tensors) -> Tensors:
    return {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in tensors.items()}


def beyond_float16(tensors: Tensors) -> Tensors:
    """Take Gemma's residual stream and MLPs past the range of float16, as its published weights do."""
    large = ("embed_tokens", "up_proj", "post_attention_layernorm", "post_feedforward_layernorm")
    return {name: tensor * 2**17 if name.split(".")[-2] in large else tensor for name, tensor in tensors.items()}


F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
FULL, SLIDING = "full_attention", "sliding_attention"
GROUPED = {"num_key_value_heads": 2}
# As published: in the keys of Transformers 4, and with defaults for the pattern, both bases and the score scale.
GEMMA3_NESTED = sizes(12, 19, 4, layers=7, head_dim=8, num_key_value_heads=1, sliding_window=37) | {
    "model_type": "gemma3_text",
    "vocab_size": VOCAB,
    "max_position_embeddings": 128,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
MIXTRAL = sizes(24, 19, 4, num_local_experts=4, **GROUPED)
SPECS = [
    Spec(
        "llama-biases",
        "LlamaForCausalLM",
        F16,
        sizes(30, 37, 5, head_dim=16, num_key_value_heads=1, attention_bias=True, mlp_bias=True)
        | {"rope_parameters": yarn(beta_fast=3.0, beta_slow=0.5, mscale=1.5, mscale_all_dim=0.4, truncate=False)},
    ),
    Spec("llama-bidirectional", "LlamaModel", F16, sizes(24, 19, 4, **GROUPED), keys={"is_causal": False}),
    Spec("mistral", "MistralForCausalLM", BF16, sizes(36, 35, 6, sliding_window=11, **GROUPED), True, embeds=True),
    Spec(
        "ministral",
        "MinistralForCausalLM",
        F16,
        sizes(24, 17, 4, head_dim=6, sliding_window=33, layer_types=[SLIDING, FULL], **GROUPED),
    ),
    Spec(
        "qwen2",
        "Qwen2ForCausalLM",
        BF16,
        sizes(42, 33, 7, num_key_value_heads=1, tie_word_embeddings=True, rope_parameters=yarn())
        | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
        transformers4=True,
        keys={"layer_types": None},
    ),
    Spec(
        "qwen3",
        "Qwen3ForCausalLM",
        BF16,
        sizes(13, 21, 4, head_dim=64, attention_bias=True, rope_parameters=yarn(attention_factor=0.9), **GROUPED)
        | {"use_sliding_window": True, "sliding_window": 40, "layer_types": [SLIDING, FULL]},
    ),
    Spec("qwen3-embedder", "Qwen3Model", BF16, sizes(21, 18, 6, head_dim=10, num_key_value_heads=3)),
    Spec(
        "qwen3-moe",
        "Qwen3MoeForCausalLM",
        BF16,
        sizes(20, 23, 4, layers=4, head_dim=8, decoder_sparse_step=2, mlp_only_layers=[3], **GROUPED)
        | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 35},
        transformers4=True,
        keys={"head_dim": 8, "num_experts": 7, "num_local_experts": None},
    ),
    Spec(
        "qwen3-moe-fused",
        "Qwen3MoeForCausalLM",
        F16,
        sizes(24, 50, 4, norm_topk_prob=True, use_sliding_window=True, sliding_window=16, **GROUPED)
        | {"num_experts": 19, "num_experts_per_tok": 4, "moe_intermediate_size": 3},
        fused=True,
    ),
    Spec("mixtral", "MixtralForCausalLM", BF16, MIXTRAL, transformers4=True),
    Spec("mixtral-fused", "MixtralForCausalLM", F16, MIXTRAL | {"sliding_window": 9}, fused=True),
    Spec(
        "gemma3-text",
        "Gemma3ForCausalLM",
        BF16,
        sizes(24, 37, 4, layers=4, head_dim=16, query_pre_attn_scalar=9, sliding_window=12, **GROUPED)
        | {
            "layer_types": [SLIDING, FULL, SLIDING, SLIDING],
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0},
                SLIDING: {"rope_type": "default", "rope_theta": 40.0},
            },
            "tie_word_embeddings": False,
        },
        embeds=True,
        tensors=beyond_float16,
    ),
    Spec(
        "gemma3-text-v4",
        "Gemma3ForCausalLM",
        F16,
        sizes(8, 11, 4, head_dim=256, num_key_value_heads=1, query_pre_attn_scalar=168, sliding_window=20),
        keys={"layer_types": None, "rope_parameters": None, "_sliding_window_pattern": None}
        | {"sliding_window_pattern": 2, "rope_theta": 700.0, "rope_local_base_freq": 50.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    Spec(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        BF16,
        {"vision_config": sizes(4, 4, 1, layers=1, image_size=4, patch_size=2), "mm_tokens_per_image": 1}
        | {"text_config": GEMMA3_NESTED},
        keys={"text_config": GEMMA3_NESTED, "tie_word_embeddings": None},
    ),
    Spec("gpt2", "GPT2LMHeadModel", F32, {"n_embd": 20, "n_head": 4, "n_layer": 2}, tensors=published_gpt2),
    Spec(
        "gpt2-untied",
        "GPT2LMHeadModel",
        BF16,
        {"n_embd": 35, "n_head": 5, "n_layer": 2, "n_inner": 19, "activation_function": "gelu"}
        | {"tie_word_embeddings": False},
    ),
    Spec("bert", "BertForMaskedLM", F32, sizes(20, 45, 5), tensors=tensorflow_names),
    Spec("roberta", "RobertaModel", BF16, sizes(28, 33, 4, type_vocab_size=1, layer_norm_eps=0.01)),
    Spec("xlm-roberta", "XLMRobertaForMaskedLM", F16, sizes(20, 17, 4, hidden_act="gelu_pytorch_tanh")),
    Spec("distilbert", "DistilBertForMaskedLM", F16, {"dim": 24, "hidden_dim": 70, "n_heads": 4, "n_layers": 2}),
]


def randomize(model: PreTrainedModel) -> None:
    """Replace the usual initialization, under which attention is flat and biases are zero."""
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.4)
        elif weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
        else:
            weight.data.normal_(std=1.3 / weight.shape[0 if ".c_" in name else -1] ** 0.5)


def save(spec: Spec, folder: Path) -> None:
    architecture = getattr(transformers, spec.architecture)
    special = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 2, "max_position_embeddings": 128}
    if "text_config" in spec.config:
        special = {}
    model = architecture(architecture.config_class(**special | copy.deepcopy(spec.config)))
    randomize(model)
    model.to(spec.dtype).save_pretrained(folder, save_original_format=not spec.fused)
    (folder / "generation_config.json").unlink(missing_ok=True)
    if spec.transformers4:
        downgrade_config(folder / "config.json")
    rewrite(folder, spec.keys, spec.tensors)


def rewrite(folder: Path, keys: dict[str, Any], tensors: Callable[[Tensors], Tensors] | None) -> None:
    config = json.loads((folder / "config.json").read_text()) | keys
    config = {key: value for key, value in config.items() if value is not None or key not in keys}
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    if tensors:
        weights = folder / "model.safetensors"
        save_file(tensors({name: t.clone() for name, t in load_file(weights).items()}), weights, {"format": "pt"})


def load(auto: Any, folder: Path, dtype: torch.dtype) -> Any:
    """Give the norms of latents the config's epsilon, as other engines do. Transformers fixes it at 1e-6."""
    model = auto.from_pretrained(folder, dtype=dtype, experts_implementation="eager", trust_remote_code=False)
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = model.config.rms_norm_eps
    return model


def logprobs(folder: Path, dtype: torch.dtype, sequences: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the logprob of each sequence's last tokens, given those before."""
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
    model = load(auto, folder, dtype)
    scores = (model(s[None, :-1], use_cache=False).logits[0].float().log_softmax(-1) for s in sequences)
    return [table.gather(1, s[1:, None])[-SCORED:, 0] for table, s in zip(scores, sequences, strict=True)]


def pooled(folder: Path, dtype: torch.dtype, sequences: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return each sequence's mean, first, last and greatest hidden states, without its last token."""
    model = load(AutoModel, folder, dtype)
    states = (model(s[None, :-1]).last_hidden_state[0].float() for s in sequences)
    return [torch.cat([h.mean(0), h[0], h[-1], h.amax(0)]) for h in states]


def write_reference(spec: Spec, folder: Path) -> None:
    sequences = [torch.randint(2, VOCAB, (length + 1,)) for length in spec.lengths]
    reference: dict[str, Any] = {"tokens": [s.tolist() for s in sequences]}
    generates = spec.architecture.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
    for compute in [logprobs] * generates + [pooled] * (spec.embeds or not generates):
        with torch.inference_mode():
            exact, rounded = compute(folder, F32, sequences), compute(folder, BF16, sequences)
        reference[compute.__name__] = {
            "values": [[round(v, 5) for v in values.tolist()] for values in exact],
            "bf16_error": round((torch.cat(exact) - torch.cat(rounded)).abs().mean().item(), 5),
        }
    (folder / "reference.json").write_text(json.dumps(reference, separators=(",", ":")) + "\n")


def all_specs() -> list[Spec]:
    """Return the specs above, and the SPECS of each families_*.py."""
    modules = sorted(Path(__file__).parent.glob("families_*.py"))
    return SPECS + [spec for module in modules for spec in importlib.import_module(module.stem).SPECS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[2] / "testdata" / "families")
    parser.add_argument("names", nargs="*", help="the checkpoints to write; all by default")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for spec in all_specs():
        if args.names and spec.name not in args.names:
            continue
        folder = args.out / spec.name
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(1)
        save(spec, folder)
        write_reference(spec, folder)
        rewrite(folder, spec.published_keys, spec.published_tensors)


if __name__ == "__main__":
    main()
