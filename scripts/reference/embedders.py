"""Record what sentence-transformers computes: for the tiny embedders in testdata/, which it writes, or for a model."""

import argparse
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from families import randomize, sizes
from prompts import STORY

TEXTS = [
    "Tern",
    "The ferry to the island left at six.",
    "MARIT climbed the Mast, and Oskar kept the records!",
    "Café, naïve, İstanbul, ΟΔΟΣ, 東京 and 🙂\ttabs\nlines",
    STORY[:150],
    STORY,  # longer than any limit
]
LANGUAGES = [
    "Die Fähre zur Insel fuhr um sechs Uhr ab, pünktlich wie immer.",
    "Паром ушёл в шесть. Το πλοίο έφυγε στις έξι.",
    "渡轮六点出发。フェリーは６時に出ました。배는 여섯 시에 떠났다.",
    "غادرت العبّارة في السادسة. नौका छह बजे चली। เรือออกตอนหกโมง",
]
WIDTH = 24
ENCODER = sizes(WIDTH, 37, 3)
DECODER = sizes(WIDTH, 19, 6, head_dim=10, num_key_value_heads=2)
LEGACY_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "mean_sqrt_len_tokens": ""}


@dataclass
class Spec:
    name: str
    architecture: str
    config: dict[str, Any]
    pooling: Any = None  # without one, only Transformers' files are saved
    normalize: bool = False
    legacy: dict[str, Any] | None = None  # sentence_bert_config.json, with the other files as version 2 wrote them
    options: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    dense: bool = False


SPECS = [
    Spec("bert-mean", "BertModel", ENCODER, "mean", True, {"max_seq_length": 90, "do_lower_case": True}),
    Spec("bert-cls", "BertModel", ENCODER, "cls", True, options={"truncate_dim": 17}),
    Spec("bert-max", "BertModel", ENCODER, "max", legacy={"max_seq_length": 128, "do_lower_case": False}),
    Spec("bert-plain", "BertForMaskedLM", ENCODER),
    Spec("bert-dense", "BertModel", ENCODER, "mean", True, options={"prompts": {"query": "the island: "}}, dense=True),
    Spec("qwen3-root", "Qwen3Model", DECODER, "mean_sqrt_len_tokens"),
    Spec(
        "qwen3-last",
        "Qwen3ForCausalLM",
        DECODER,
        "lasttoken",
        True,
        options={"prompts": {"query": "Find: ", "document": ""}, "default_prompt_name": "query"},
        dtype=torch.bfloat16,
    ),
]


def train_tokenizer(encoder: bool, padding: int = 0) -> PreTrainedTokenizerFast:
    """A cased WordPiece that adds [CLS] and [SEP], or a byte-level BPE that adds an end."""
    special = ["[UNK]", "[CLS]", "[SEP]"]
    special.insert(padding, "[PAD]")
    if encoder:
        letters = sorted(set("".join(STORY.split())))
        pieces = special + letters + [f"##{c}" for c in letters] + ["the", "The", "and", "island", "##ed", "##er"]
        core = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
        core.normalizer = normalizers.BertNormalizer(lowercase=False)
        core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    else:
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=290, special_tokens=special, initial_alphabet=alphabet)
        core.train_from_iterator([STORY], trainer)
    core.post_processor = processors.TemplateProcessing(
        single="[CLS] " * encoder + "$A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", model_max_length=110)


def write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def make_legacy(spec: Spec, folder: Path) -> None:
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    write(folder / "modules.json", modules)
    flags = {f"pooling_mode_{flag or mode}": mode == spec.pooling for mode, flag in LEGACY_FLAGS.items()}
    write(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": WIDTH, **flags})
    write(folder / "sentence_bert_config.json", spec.legacy)
    (folder / "config_sentence_transformers.json").unlink()
    shutil.rmtree(folder / "2_Normalize", ignore_errors=True)


def save(spec: Spec, folder: Path) -> None:
    tokenizer = train_tokenizer(spec.config is ENCODER)
    architecture = getattr(transformers, spec.architecture)
    config = architecture.config_class(vocab_size=len(tokenizer), max_position_embeddings=128, **spec.config)
    model = architecture(config)
    randomize(model)
    model.to(spec.dtype)

    def save_transformer() -> None:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    save_transformer()
    if spec.pooling:
        modules = [Transformer(str(folder)), Pooling(WIDTH, spec.pooling)]
        if spec.dense:
            modules += [Dense(WIDTH, 41), Dense(41, 13, bias=False, activation_function=None)]
        modules += [Normalize()] * spec.normalize
        SentenceTransformer(modules=modules, **spec.options).save(str(folder), create_model_card=False)
        save_transformer()  # with its head, as published decoders have theirs
    if spec.legacy:
        make_legacy(spec, folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    write(folder / "tokenizer.json", json.loads((folder / "tokenizer.json").read_text()))


def record(name: str, texts: list[str], out: Path) -> None:
    model = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
    prompt = model.prompts[model.default_prompt_name] if model.default_prompt_name else None
    cases = [
        {
            "text": text,
            "ids": model.preprocess([text], prompt=prompt)["input_ids"][0].tolist(),
            "embedding": [round(v, 7) for v in model.encode(text).tolist()],
        }
        for text in texts
    ]
    values: dict[str, object] = {"max_tokens": model.max_seq_length, "cases": cases}
    if model.prompts["query"] and not prompt:
        values["named"] = {"query": model.encode(texts[1], prompt_name="query").tolist()}
    write(out, values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a name or folder, whose values go to NAME.json in --out")
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[2] / "testdata" / "embedders")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    if args.model:
        for name in args.model:
            record(name, ["", *LANGUAGES, *TEXTS[:-1], STORY * 2], args.out / f"{Path(name).name}.json")
        return
    for spec in SPECS:
        folder = args.out / spec.name
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(1)
        save(spec, folder)
        record(str(folder), TEXTS, folder / "reference.json")


if __name__ == "__main__":
    main()
