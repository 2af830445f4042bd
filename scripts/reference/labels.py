"""Prints, as JSON, the probability that Transformers gives each label as the whole answer to each prompt.

labels.py MODEL LABEL,LABEL... PROMPT|PROMPT...
"""

import json
import math
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def encode(tokenizer: Any, prompt: str, label: str) -> tuple[list[int], list[int]]:
    """Returns the prompt's tokens, and those of the answer up to the end of its turn."""
    if tokenizer.chat_template is None:
        return tokenizer(prompt).input_ids, tokenizer(" " + label, add_special_tokens=False).input_ids
    question = [{"role": "user", "content": prompt}]
    asked = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    answered = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": label}], tokenize=False)
    start, ending = (tokenizer(text, add_special_tokens=False).input_ids for text in (asked, answered[len(asked) :]))
    return start, ending[: ending.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in ending else ending


def probability(model: Any, start: list[int], ending: list[int]) -> float:
    with torch.no_grad():
        logprobs = model(torch.tensor([start + ending])).logits[0].double().log_softmax(-1)
    return math.exp(sum(logprobs[len(start) - 1 + i, token].item() for i, token in enumerate(ending)))


def main() -> None:
    name, labels, prompts = sys.argv[1], sys.argv[2].split(","), sys.argv[3].split("|")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    rows = []
    for prompt in prompts:
        encoded = [encode(tokenizer, prompt, label) for label in labels]
        starts = {tuple(ending): probability(model, start, ending) for start, ending in encoded}
        # A text that goes on to be a longer label is not the shorter one.
        own = [p - sum(q for b, q in starts.items() if b != a and b[: len(a)] == a) for a, p in starts.items()]
        rows.append([p / sum(own) for p in own])
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
