"""Record what Transformers' apply_chat_template renders, for the tests of text/chat.

python scripts/reference/chat_cases.py text/chat/testdata/cases.json
python scripts/reference/chat_cases.py cases.json --model MODEL_DIR --count 10000
"""

import argparse
import json
import random
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

from jinja2 import TemplateError
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

import chat_templates as templates
from tokenizer_cases import write
from tokenizer_texts import generate

NOW = datetime.fromisoformat("2031-03-04T15:06:07")
MARKERS = ["<|im_end|>", "<think>\nhm\n</think>\n\n", "</think>", "\x1c", "{{ 7 * 7 }}"]


def conversations(count: int) -> list[list[dict[str, str]]]:
    rng = random.Random(0)
    texts = generate(rng, MARKERS, 10 * count, 4)
    chats = []
    for _ in range(count):
        roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * 2
        roles = roles[: rng.randint(1, len(roles))] + ["tool"] * (rng.random() < 0.2)
        chat = [{"role": role, "content": rng.choice(texts)} for role in roles]
        if rng.random() < 0.3:
            rng.choice(chat)["name"] = "Ada"
        chats.append(chat)
    return chats


def render(folder: Path, count: int) -> list[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    cases = []
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = NOW
        for i, chat in enumerate(conversations(count)):
            case: dict[str, Any] = {"messages": chat, "generate": i % 3 != 2}
            try:
                case["prompt"] = tokenizer.apply_chat_template(
                    chat, tokenize=False, add_generation_prompt=case["generate"]
                )
            except TemplateError as error:
                case["error"] = str(error)
            cases.append(case)
    return cases


def suite(name: str, count: int, config: dict[str, Any], **others: str) -> dict[str, Any]:
    """Render a model folder made of a tokenizer_config.json and other files."""
    files = {"tokenizer_config.json": json.dumps(config), **others}
    with tempfile.TemporaryDirectory() as path:
        Tokenizer(models.BPE()).save(f"{path}/tokenizer.json")
        for file, content in files.items():
            Path(path, file).write_bytes(content.encode())
        return {"name": name, "files": files, "cases": render(Path(path), count)}


def suites(count: int) -> list[dict[str, Any]]:
    plain = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    as_object = {"__type": "AddedToken", "content": "<|begin|>", "lstrip": False}
    named = [{"name": "rag", "template": "wrong"}, {"name": "default", "template": templates.QWEN3}]
    tokens = {**plain, "chat_template": templates.TOKENS, "image_token": "<img>"}
    token_map = {"special_tokens_map.json": json.dumps({"bos_token": {"content": "<map>"}})}
    classes = ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"]
    return [
        suite("chatml", count, {**plain, "chat_template": templates.CHATML}),
        suite(
            "llama3",
            count,
            {**plain, "bos_token": as_object, "chat_template": "wrong"},
            **{"chat_template.jinja": templates.LLAMA3},
        ),
        suite("mistral", count, {**plain, "chat_template": templates.MISTRAL}),
        suite("qwen3", count, {**plain, "chat_template": named}),
        suite("zephyr", count, {**plain, "chat_template": templates.ZEPHYR}),
        suite("token map", 1, tokens, **token_map),
        suite("token map ignored", 1, {**tokens, "added_tokens_decoder": {}}, **token_map),
        *(suite(c, 1, {"tokenizer_class": c, "chat_template": templates.TOKENS, "unk_token": None}) for c in classes),
        *(suite(f"probe {i}", 1, {**plain, "chat_template": probe}) for i, probe in enumerate(templates.PROBES)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", type=Path, help="render this model's template instead")
    parser.add_argument("--count", type=int, default=25, help="conversations for each template")
    args = parser.parse_args()
    write(args.out, render(args.model, args.count) if args.model else suites(args.count))


if __name__ == "__main__":
    main()
