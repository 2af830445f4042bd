"""Record what classifiers and cross-encoders compute: the tiny ones in testdata/, which it writes, or a model."""

import argparse
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from tokenizers import processors

from embedders import DECODER, ENCODER, LANGUAGES, TEXTS, train_tokenizer, write
from families import randomize
from prompts import STORY

PAIRS = [
    ("When did the ferry leave?", TEXTS[1]),
    ("When did the ferry leave?", TEXTS[2]),
    ("Wann fährt die Fähre ab?", "Паром ушёл в шесть. 渡轮六点出发。"),
    ("Tern", TEXTS[3]),
    ("Who kept the records?", STORY * 2),  # longer than any limit
]
INSTRUCTION = "Find the boat"
TEMPLATE = (
    "{%- set texts = namespace(system='Find the answer', query='', document='') %}"
    "{%- for m in messages %}"
    "{%- if m.role == 'system' %}{% set texts.system = m.content %}"
    "{%- elif m.role == 'query' %}{% set texts.query = m.content %}"
    "{%- else %}{% set texts.document = m.content %}{% endif %}"
    "{%- endfor %}[CLS]{{ texts.system }}\nQ: {{ texts.query }}\nD: {{ texts.document }}[SEP]\n[CLS]So:"
)
MOODS = {"id2label": {0: "calm", 1: "rough", 2: "fog"}}
ONE = {"num_labels": 1}


@dataclass
class Spec:
    name: str
    architecture: str
    config: dict[str, Any]
    head: dict[str, Any] = field(default_factory=dict)
    saved: dict[str, Any] | None = None  # the options of a CrossEncoder that saves the folder
    dtype: torch.dtype = torch.float32


SPECS = [
    Spec("bert", "BertForSequenceClassification", ENCODER, ONE),
    Spec("roberta", "RobertaForSequenceClassification", ENCODER, ONE, {"activation_fn": torch.nn.Identity()}),
    Spec(
        "distilbert",
        "DistilBertForSequenceClassification",
        ENCODER,
        {**MOODS, "hidden_dim": 37, "problem_type": "multi_label_classification"},
    ),
    Spec("mpnet", "MPNetForSequenceClassification", ENCODER, {**MOODS, "problem_type": "regression"}),
    Spec(
        "modernbert",
        "ModernBertForSequenceClassification",
        ENCODER,
        {**ONE, "classifier_pooling": "mean", "local_attention": 16, "bos_token_id": 2, "eos_token_id": 3},
    ),
    Spec("llama", "LlamaForSequenceClassification", DECODER, {**MOODS, "pad_token_id": 3}),  # which ends each text
    Spec("qwen3-reranker", "Qwen3ForCausalLM", DECODER, {"tie_word_embeddings": True}, {}, torch.bfloat16),
    Spec("qwen3-converted", "Qwen3ForSequenceClassification", DECODER, ONE),
]


def save(spec: Spec, folder: Path) -> None:
    encoder = spec.config is ENCODER
    tokenizer = train_tokenizer(encoder, padding=int(spec.name == "mpnet"))
    if spec.name == "bert":
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    if encoder:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
        )
    if spec.name.startswith("qwen3"):
        tokenizer.chat_template = TEMPLATE
    architecture = getattr(transformers, spec.architecture)
    keys = {"vocab_size": len(tokenizer), "max_position_embeddings": 128, "pad_token_id": 0, **spec.config, **spec.head}
    model = architecture(architecture.config_class(**keys))
    randomize(model)
    model.to(spec.dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if spec.architecture.endswith("ForCausalLM"):
        modules = [Transformer(str(folder), transformer_task="text-generation"), LogitScore(70, 9)]
        CrossEncoder(modules=modules).save(str(folder), create_model_card=False)
    elif spec.saved is not None:
        CrossEncoder(str(folder), **spec.saved).save(str(folder), create_model_card=False)
    (folder / "generation_config.json").unlink(missing_ok=True)
    write(folder / "tokenizer.json", json.loads((folder / "tokenizer.json").read_text()))


def classify(name: str, texts: list[str]) -> list[dict[str, Any]]:
    pipeline = transformers.pipeline("text-classification", name, device="cpu", dtype=torch.float32)
    labels = [label for _, label in sorted(pipeline.model.config.id2label.items())]

    def scores(text: str, **options: Any) -> list[float]:
        found = {item["label"]: item["score"] for item in pipeline(text, top_k=None, truncation=True, **options)}
        return [round(found[label], 7) for label in labels]

    return [
        {
            "text": text,
            "label": pipeline(text, truncation=True)[0]["label"],
            "probs": scores(text),
            "logits": scores(text, function_to_apply="none"),
        }
        for text in texts
    ]


def score(name: str) -> list[dict[str, Any]]:
    model = CrossEncoder(name, device="cpu", model_kwargs={"dtype": torch.float32})
    cases = [(*pair, None) for pair in PAIRS]
    instructed = [(*PAIRS[0], INSTRUCTION)] if model.tokenizer.chat_template else []

    def predict(query: str, document: str, prompt: str | None, **options: Any) -> float:
        return round(float(model.predict([(query, document)], prompt=prompt, **options)[0]), 7)

    # An activation that is passed once stays, so the scores come first.
    scores = [predict(*case) for case in [*cases, *instructed]]
    return [
        {
            "query": case[0],
            "document": case[1],
            "instruction": case[2],
            "score": value,
            "logit": predict(*case, activation_fn=torch.nn.Identity()),
        }
        for case, value in zip([*cases, *instructed], scores, strict=True)
    ]


def record(name: str, texts: list[str], out: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(name)
    classifier = config.architectures[0].endswith("ForSequenceClassification")
    pairs = score(name) if not classifier or config.num_labels == 1 else []
    write(out, {"texts": classify(name, texts) if classifier else [], "pairs": pairs})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a name or folder, whose values go to NAME.json in --out")
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[2] / "testdata" / "scorers")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    if args.model:
        for name in args.model:
            record(name, [*LANGUAGES, *TEXTS], args.out / f"{Path(name).name}.json")
        return
    for spec in SPECS:
        folder = args.out / spec.name
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(1)
        save(spec, folder)
        record(str(folder), TEXTS, folder / "reference.json")


if __name__ == "__main__":
    main()
