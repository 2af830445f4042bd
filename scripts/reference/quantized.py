"""Write the tiny quantised checkpoints in testdata/quantized, and what Transformers computes from their weights."""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

import families
from families import BF16, F16, F32, Tensors, sizes
from families_latent import latent, routed
from families_moe import with_choice_biases
from families_qwen35 import TWO_LAYERS, as_published, delta_net, experts, with_vision
from quantized_autoround import AWQ, GPTQ
from quantized_compressed import Compressed, scheme
from quantized_folder import Packer, read_tensors, write_tensors
from quantized_modelopt import ModelOpt
from quantized_transformers import E4M3_MAX, FP8, FusedMXFP4

E4M3, E8M0, INT8 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.int8


@dataclass
class Spec:
    name: str
    model: families.Spec
    packer: Packer
    inputs: torch.dtype | None = None  # what the config lets a device round the inputs of linear layers to
    static: bool = False  # with one scale for all tokens


def vary(tensors: Tensors) -> Tensors:
    """Make scales and zero points differ between rows, groups, blocks and matrices, so that a wrong one shows."""
    # Matrices that are stacked get different sizes, which the next one undoes.
    gains = {"q_proj": 0.4, "k_proj": 2.0, "v_proj": 5.0, "o_proj": 0.2, "up_proj": 4.0, "down_proj": 0.25}
    gains |= {"w3": gains["up_proj"], "w2": gains["down_proj"]}

    def tiles(weight: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
        """Return a number from -1 to 1 for each of the weight's, equal within a tile."""
        draws = torch.rand(weight.shape) * 2 - 1
        draws = draws[..., torch.arange(weight.shape[-2]) // rows, :]
        return draws[..., torch.arange(weight.shape[-1]) // cols]

    varied = dict(tensors)
    for name, stored in tensors.items():
        module = name.removesuffix(".weight").split(".")[-1]
        if stored.dim() == 1 or module in ("embed_tokens", "wte", "wpe", "gate"):
            continue
        size = stored.float().std()
        weight = stored.float() + 0.7 * size * tiles(stored, 1, 32)
        for rows, cols in ((1, 1024), (1, 16), (1, 32), (16, 32), (128, 128)):
            weight *= 2 ** (0.8 * tiles(stored, rows, cols))
        varied[name] = (weight * size / weight.std() * gains.get(module, 1.0)).to(stored.dtype)
    return varied


def staircase(tensors: Tensors) -> Tensors:
    """Vary blocks of 128 by so much that their scales differ even as powers of two."""
    varied = vary(tensors)
    for weight in varied.values():
        if weight.dim() == 2:
            weight[128:] /= 4
            weight[:, 128:] *= 4
    return varied


def model(
    family: str,
    dtype: torch.dtype,
    config: dict[str, Any],
    fused: bool = False,
    tensors: Callable[[Tensors], Tensors] = vary,
) -> families.Spec:
    return families.Spec("", f"{family}ForCausalLM", dtype, config, fused=fused, tensors=tensors)


def vary_qwen35(tensors: Tensors) -> Tensors:
    return as_published(vary(tensors))


TIED = {"tie_word_embeddings": True}
ONE_LAYER = {"num_hidden_layers": 1}
# Three ranks cut the inputs of o_proj at 48 and 72, and those of down_proj at 64 and 112.
SMALL = sizes(64, 160, 4, head_dim=24, num_key_value_heads=2)
# For groups of 128, as most published checkpoints have.
WIDE = sizes(128, 384, 8, layers=1, head_dim=32, num_key_value_heads=2)
# auto-round wants every width to be a multiple of 32. Three ranks cut the inputs of o_proj at 64 and 96.
EVEN = sizes(64, 160, 8, head_dim=16, num_key_value_heads=2)
# Blocks of 128 by 128, whole and with short edges.
BLOCKS = sizes(128, 256, 4, layers=1, head_dim=32, num_key_value_heads=4) | TIED
EDGES = sizes(144, 208, 6, layers=1, head_dim=24, num_key_value_heads=2) | TIED
MOE = sizes(64, 96, 4, layers=1, head_dim=16, num_key_value_heads=2)
QWEN_MOE = MOE | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "norm_topk_prob": True}
MIXTRAL = MOE | {"num_local_experts": 4}
GPT2 = families.Spec("", "GPT2LMHeadModel", F16, {"n_embd": 64, "n_head": 4, "n_layer": 1}, tensors=vary)
QWEN35 = sizes(32, 64, 4, head_dim=16, num_key_value_heads=2, **TWO_LAYERS) | delta_net(2, 4)
QWEN35_MOE = QWEN35 | experts(3, 2, 64, 64)
DEEPSEEK = sizes(64, 320, 4) | latent(48, 16, 8, 16, 32, heads=4) | routed(6, 2, 128)
QWEN35_PLAIN = [
    "linear_attn.conv1d",
    "linear_attn.in_proj_a",
    "linear_attn.in_proj_b",
    "mlp.gate",
    "mlp.shared_expert_gate",
]

DYNAMIC = {"activation_scheme": "dynamic", "fmt": "e4m3"}
STATIC = {"activation_scheme": "static"}
DENSE = {"bits": 16}
ROUTERS = ["lm_head", r"re:.*\.gate$"]

SPECS = [
    Spec("fp8-block", model("Qwen3", BF16, EDGES), FP8(DYNAMIC | {"weight_block_size": [128, 128]}), E4M3),
    Spec(
        "fp8-block-ue8m0",
        model("Llama", BF16, BLOCKS, tensors=staircase),
        FP8(DYNAMIC | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}),
        E4M3,
    ),
    Spec(
        "fp8-block-qwen3-moe",
        model("Qwen3Moe", BF16, QWEN_MOE),
        FP8(
            DYNAMIC
            | {"weight_block_size": [64, 32]}
            | {"modules_to_not_convert": ["lm_head", "model.layers.0.input_layernorm", "model.layers.0.mlp.gate"]},
            scale_type=BF16,
        ),
        E4M3,
    ),
    Spec(
        "fp8-block-qwen3-5-moe",
        families.Spec("", "Qwen3_5MoeForConditionalGeneration", BF16, with_vision(QWEN35_MOE), tensors=vary_qwen35),
        FP8(
            DYNAMIC
            | {"weight_block_size": [32, 16]}
            | {
                "modules_to_not_convert": [f"model.language_model.layers.{i}.{m}" for i in (0, 1) for m in QWEN35_PLAIN]
            },
            scale_type=BF16,
        ),
        E4M3,
    ),
    # Its heads and its latents end inside blocks.
    Spec(
        "fp8-block-deepseek",
        model("DeepseekV3", BF16, DEEPSEEK, tensors=lambda tensors: with_choice_biases(vary(tensors))),
        FP8(DYNAMIC | {"weight_block_size": [32, 32]}),
        E4M3,
    ),
    Spec(
        "fp8-block-mixtral",
        model("Mixtral", F16, MIXTRAL),
        FP8(DYNAMIC | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"}, scale="scale", scale_type=E8M0),
        E4M3,
    ),
    Spec(
        "fp8-block-fused",
        model("Qwen3Moe", BF16, QWEN_MOE | {"num_experts": 4}, fused=True),
        FP8(DYNAMIC | {"weight_block_size": [64, 32]}),
        E4M3,
    ),
    Spec(
        "fp8-block-fused-square",
        model("Qwen3Moe", BF16, QWEN_MOE | {"num_experts": 3, "num_experts_per_tok": 2}, fused=True),
        FP8(DYNAMIC | {"weight_block_size": [32, 32]}),
        E4M3,
    ),
    Spec(
        "fp8-tensor",
        model("Qwen2", F16, SMALL),
        FP8(
            STATIC | {"ignored_layers": ["lm_head", "model.layers.1.mlp.down_proj"], "kv_cache_scheme": "static"},
            scale="weight_scale",
            input_scale="input_scale",
            kv_cache=True,
        ),
        E4M3,
        static=True,
    ),
    Spec(
        "fp8-tensor-mistral",
        model("Mistral", BF16, SMALL | ONE_LAYER),
        FP8(
            STATIC | {"weight_block_size": None, "modules_to_not_convert": ["lm_head"]},
            scale_type=BF16,
            input_scale="activation_scale",
        ),
        E4M3,
        static=True,
    ),
    Spec(
        "ct-fp8-tensor",
        model("Llama", BF16, SMALL | ONE_LAYER),
        Compressed([scheme("FP8")], kv_cache=True),
        E4M3,
        static=True,
    ),
    Spec("ct-fp8-channel", model("Qwen2", F16, SMALL | ONE_LAYER), Compressed([scheme("FP8_DYNAMIC")], []), E4M3),
    Spec("ct-fp8-block", model("Qwen3", BF16, EDGES), Compressed([scheme("FP8_BLOCK")]), E4M3),
    Spec("ct-w8a8", model("Qwen2", BF16, SMALL | TIED), Compressed([scheme("W8A8")]), INT8),
    Spec(
        "ct-w8a8-static",
        model("Llama", F16, SMALL | ONE_LAYER),
        Compressed([scheme("W8A8", inputs={"num_bits": 8, "type": "int", "strategy": "tensor"})]),
        INT8,
        static=True,
    ),
    Spec("ct-w8a16", model("Mistral", F16, SMALL | ONE_LAYER), Compressed([scheme("W8A16", group_size=32)])),
    Spec("ct-w4a16", model("Qwen3", BF16, WIDE | TIED), Compressed([scheme("W4A16", actorder="weight")])),
    Spec("ct-w4a16-asym", model("Qwen2", F16, SMALL), Compressed([scheme("W4A16_ASYM", group_size=32)], [])),
    Spec(
        "ct-w4a16-qwen3-moe",
        model("Qwen3Moe", BF16, QWEN_MOE),
        Compressed([scheme("W4A16", group_size=32)], ROUTERS),
    ),
    Spec(
        "ct-w4a16-mixtral",
        model("Mixtral", F16, MIXTRAL),
        Compressed([scheme("W4A16_ASYM", group_size=32)], ROUTERS),
    ),
    Spec("ct-w4a8", model("Llama", BF16, SMALL), Compressed([scheme("W4A8", group_size=32)]), INT8),
    Spec(
        "ct-w4a8-bytes",
        model("Llama", F16, SMALL | ONE_LAYER),
        Compressed([scheme("W4A8", group_size=32)], format="int-quantized"),
        INT8,
    ),
    Spec(
        "ct-w4a16-embedding",
        model("Llama", BF16, SMALL | ONE_LAYER),
        Compressed([scheme("W4A16", "Linear", "Embedding", group_size=32)]),
    ),
    Spec("ct-mxfp4", model("Llama", BF16, SMALL | ONE_LAYER), Compressed([scheme("MXFP4A16")])),
    Spec("ct-nvfp4", model("Qwen3", BF16, SMALL), Compressed([scheme("NVFP4")]), E4M3),
    Spec(
        "ct-mixed",
        model("Qwen2", BF16, SMALL),
        Compressed(
            [
                scheme("FP8_DYNAMIC", r"re:.*\.[qo]_proj$"),
                scheme("W4A16_ASYM", r"re:.*\.(k|gate)_proj$", "model.layers.1.mlp.up_proj", group_size=32),
                scheme("NVFP4A16", "model.layers.0.mlp.up_proj", r"re:.*\.down_proj$"),
                scheme("W8A16", r"re:.*\.v_proj$", "lm_head", strategy="channel", group_size=None),
            ],
            ["model.layers.0.self_attn.k_proj", r"re:.*\.1\.self_attn\.o_proj"],
        ),
        E4M3,
    ),
    Spec("mxfp4-qwen3-moe", model("Qwen3Moe", BF16, QWEN_MOE, fused=True), FusedMXFP4()),
    Spec("awq", model("Qwen2", F16, EVEN), AWQ(32, sym=False, layers={"model.layers.0.self_attn.v_proj": DENSE})),
    Spec("awq-qwen3-moe", model("Qwen3Moe", F16, QWEN_MOE), AWQ(32, sym=False)),
    Spec("gptq", model("Llama", F16, WIDE | TIED), GPTQ(128, sym=True)),
    Spec("gptq-asym", model("Qwen2", F16, EVEN | ONE_LAYER), GPTQ(32, sym=False)),
    Spec("gptq-v2", model("Qwen3", F16, EVEN | ONE_LAYER), GPTQ(32, sym=False, v2=True)),
    Spec("gptq-channel", model("Mistral", F16, EVEN | ONE_LAYER), GPTQ(-1, sym=False)),
    Spec(
        "gptq-dynamic",
        model("Llama", BF16, EVEN | {"vocab_size": 96}),
        GPTQ(
            32,
            sym=True,
            layers={
                "k_proj": DENSE,
                "model.layers.0.mlp.up_proj": {"group_size": 64, "sym": False},
                "model.layers.1.mlp.down_proj": {"bits": 8},
                "lm_head": {"bits": 4},
            },
        ),
    ),
    Spec("gptq-gpt2", GPT2, GPTQ(32, sym=False)),
    Spec("gptq-qwen3-moe", model("Qwen3Moe", F16, QWEN_MOE), GPTQ(32, sym=True)),
    Spec(
        "modelopt-fp8",
        model("Llama", BF16, SMALL | ONE_LAYER),
        ModelOpt("FP8", kv_cache=True, side_file_only=True),
        E4M3,
        static=True,
    ),
    Spec("modelopt-nvfp4", model("Qwen3", BF16, SMALL), ModelOpt("NVFP4", {"*layers.1.self_attn": None}), E4M3),
    Spec("modelopt-nvfp4-qwen3-moe", model("Qwen3Moe", BF16, QWEN_MOE), ModelOpt("NVFP4", kv_cache=True), E4M3),
    Spec("modelopt-nvfp4-mixtral", model("Mixtral", BF16, MIXTRAL), ModelOpt("NVFP4", side_file_only=True), E4M3),
    Spec("modelopt-nvfp4-qwen3-5", model("Qwen3_5", BF16, QWEN35, tensors=vary_qwen35), ModelOpt("NVFP4"), E4M3),
    Spec(
        "modelopt-mixed-qwen3-5-moe",
        model("Qwen3_5Moe", BF16, QWEN35_MOE, tensors=vary_qwen35),
        ModelOpt(
            "W4A16_NVFP4",
            {"*self_attn": "FP8", "*in_proj_qkv": "FP8", "*in_proj_z": "FP8", "*out_proj": "FP8"},
            kv_cache=True,
        ),
        E4M3,
        static=True,
    ),
    Spec("modelopt-w4a16", model("Qwen2", F16, SMALL | ONE_LAYER), ModelOpt("W4A16_NVFP4")),
    Spec(
        "modelopt-mixed",
        model("Qwen3Moe", BF16, QWEN_MOE),
        ModelOpt("W4A16_NVFP4", {"*self_attn": "FP8", "*lm_head": "W4A16_NVFP4"}, kv_cache=True),
        E4M3,
        static=True,
    ),
]


class RoundInputs(TorchFunctionMode):  # type: ignore[misc]
    """Rounds the input of every linear layer, with a scale for each token or one for all."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear:
            x = args[0].float()
            peak = x.abs().max() if self.spec.static else x.abs().amax(-1, keepdim=True)
            scale = peak / (127 if self.spec.inputs == INT8 else E4M3_MAX)
            levels = (x / scale).round() if self.spec.inputs == INT8 else (x / scale).to(E4M3).float()
            args = ((levels * scale).to(args[0].dtype), *args[1:])
        return function(*args, **(kwargs or {}))


def write_reference(spec: Spec, dequantized: Path, folder: Path) -> None:
    families.write_reference(spec.model, dequantized)
    reference = json.loads((dequantized / "reference.json").read_text())
    if spec.inputs:
        with torch.inference_mode(), RoundInputs(spec):
            rounded = families.logprobs(dequantized, BF16, [torch.tensor(s) for s in reference["tokens"]])
        exact = torch.cat([torch.tensor(values) for values in reference["logprobs"]["values"]])
        reference["logprobs"]["rounded_error"] = round((exact - torch.cat(rounded)).abs().mean().item(), 5)
    (folder / "reference.json").write_text(json.dumps(reference, separators=(",", ":")) + "\n")


def write(spec: Spec, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(sum(spec.name.encode()))
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        families.save(spec.model, source)
        # The libraries patch Transformers as they work, which must reach neither the reference nor each other.
        with ProcessPoolExecutor(1, get_context("fork")) as child:
            child.submit(spec.packer.pack, source, folder).result()
        (folder / "generation_config.json").unlink(missing_ok=True)

        original, stored, weights = read_tensors(source), read_tensors(folder), spec.packer.dequantize(folder)
        for name, weight in weights.items():
            error = (weight - original[name]).norm() / weight.norm()
            assert weight.dtype == F32 and 0 < error < 0.2, f"{spec.name}: {name} is off by {error}"
        # The rest is taken as stored too, since a library may change its type.
        write_tensors(source, {name: stored[name].float() for name in original if name not in weights} | weights)
        write_reference(spec, source, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[2] / "testdata" / "quantized")
    parser.add_argument("names", nargs="*", help="the checkpoints to write; all by default")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for spec in SPECS:
        if not args.names or spec.name in args.names:
            write(spec, args.out / spec.name)


if __name__ == "__main__":
    main()
