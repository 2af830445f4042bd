"""Models of any shape with random weights, and text to give them. All of it follows from a seed."""

import json
import random
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from installs import cached

DONOR = "HuggingFaceTB/SmolLM2-135M-Instruct"  # of the first tokens, and of the chat template
SMALL_VOCABULARY, LARGE_VOCABULARY = 1024, 151_936  # the second is Qwen's


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int = 32
    inner: int = 32
    layers: int = 1
    heads: int = 1
    kv_heads: int = 1

    def tensors(self) -> dict[str, tuple[int, ...]]:
        square, kv = (self.hidden, self.hidden), (self.hidden // self.heads * self.kv_heads, self.hidden)
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": square,
            "self_attn.k_proj": kv,
            "self_attn.v_proj": kv,
            "self_attn.o_proj": square,
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.inner, self.hidden),
            "mlp.up_proj": (self.inner, self.hidden),
            "mlp.down_proj": (self.hidden, self.inner),
        }
        shapes = {f"layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}
        shapes |= {"embed_tokens": (self.vocab, self.hidden), "norm": (self.hidden,)}
        return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def donated(name: str) -> Any:
    return json.loads(Path(hf_hub_download(DONOR, name)).read_text())


def tokenizer(size: int, seed: int) -> Any:
    """The donor's, cut to a size or grown to it by merges of random words."""
    whole, rng = donated("tokenizer.json"), random.Random(seed)
    vocab = {name: i for name, i in whole["model"]["vocab"].items() if i < size}
    merges = [merge.split(" ") for merge in whole["model"]["merges"] if merge.replace(" ", "") in vocab]
    short = [name for name in vocab if name.isalpha() and len(name) <= 5]
    endings = [name for name in short if name.isascii()]
    while len(vocab) < size:
        left, right = rng.choice(short), rng.choice(endings)
        if left + right not in vocab:
            vocab[left + right] = len(vocab)
            merges.append([left, right])
    whole["model"] |= {"vocab": vocab, "merges": merges}
    return whole


def write_weights(path: Path, tensors: dict[str, tuple[int, ...]], seed: int) -> None:
    """In bfloat16. Gains are 1, and the matrices repeat a few million numbers, which is quick."""
    header, end = {}, 0
    for name, shape in tensors.items():
        start, end = end, end + 2 * int(np.prod(shape))
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = np.random.default_rng(seed).standard_normal(5_000_011, np.float32)
    with path.open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        for shape in tensors.values():
            values = np.ones(shape, np.float32) if len(shape) == 1 else noise * np.float32(2 / shape[1] ** 0.5)
            np.resize((values.view(np.uint32) >> 16).astype(np.uint16), shape).tofile(out)


def write_model(folder: Path, shape: Shape, seed: int) -> Path:
    config = {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "vocab_size": shape.vocab,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "sliding_window": 16,  # so that a long text costs no more for each token
        "max_position_embeddings": 1 << 17,
        "tie_word_embeddings": True,
        "eos_token_id": 2,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer(shape.vocab, seed), ensure_ascii=False, indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps(donated("tokenizer_config.json")))
    write_weights(folder / "model.safetensors", shape.tensors(), seed)
    return folder


def tiny_model(vocab: int, seed: int) -> Path:
    """One whose arithmetic costs next to nothing, so that all else shows as it would beside a GPU."""
    return cached("tiny-model", (Shape(vocab), seed), lambda folder: write_model(folder, Shape(vocab), seed))


class Prose:
    """English words, the common ones most often."""

    def __init__(self, seed: int) -> None:
        names = donated("tokenizer.json")["model"]["vocab"]
        self.words = np.array([name[1:] for name in names if name[0] == "Ġ" and name[1:].isascii() and name.isalpha()])
        self.rng = np.random.default_rng(seed)

    def __call__(self, words: int) -> str:
        ranks = len(self.words) ** self.rng.random(words)  # Zipf's law
        return " ".join(self.words[ranks.astype(int) - 1].tolist()) + "."
