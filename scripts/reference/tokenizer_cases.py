"""Record Python's answers for the tests of text/tokenizer.

    python scripts/reference/tokenizer_cases.py styles text/tokenizer/testdata
    python scripts/reference/tokenizer_cases.py models OUT_DIR FOLDER_OR_NAME... --count 10000
    python scripts/reference/tokenizer_cases.py unicode cases.json

The answers are those of PreTrainedTokenizerFast, which runs tokenizer.json as it is
written. AutoTokenizer in Transformers 5 may replace its stages: on SmolLM2 it drops the
step that splits digits.
"""

import argparse
import json
import random
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tokenizer_styles import ADDED, LLAMA3, STYLES, splitters
from tokenizer_texts import generate

# The styles whose offsets are recorded.
GENERATIVE = {"gpt2", "llama3", "qwen2", "llama2", "mistral"}
# Each run of one of these categories is a word.
CATEGORIES = "|".join(rf"\p{{{name}}}+" for name in ["Lu", "Ll", "Lo", "Lm", "Mn", "M", "Nd", "N", "P", "S"])


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def write(path: Path, value: Any) -> None:
    """Write JSON; a list gets a line for each element, so that changes can be read."""
    text = "[\n" + ",\n".join(map(dumps, value)) + "\n]" if type(value) is list else dumps(value)
    path.write_text(text + "\n", encoding="utf-8")


def damage(rng: random.Random, ids: list[int], size: int) -> list[int]:
    """Return a few of the ids with gaps and strays, which breaks characters apart."""
    start = rng.randrange(len(ids) // 2 + 1)
    kept = [i for i in ids[start : start + 8] if rng.random() < 0.9]
    for _ in range(rng.randrange(3)):
        stray = rng.choice([rng.randrange(size), rng.randrange(3), size + 2 - rng.randrange(12)])
        kept.insert(rng.randint(0, len(kept)), stray)
    return kept


def answers(folder: Path, tokens: list[str], count: int, longest: int) -> dict[str, Any]:
    loader: Any = PreTrainedTokenizerFast if (folder / "tokenizer.json").exists() else AutoTokenizer
    tokenizer = loader.from_pretrained(folder)
    rng = random.Random(folder.name if tokens else 0)
    size = max(tokenizer.get_vocab().values()) + 1
    # A token's offset is to be that of the space that it starts with.
    untrimmed = Tokenizer.from_str(
        tokenizer.backend_tokenizer.to_str().replace('"trim_offsets":true', '"trim_offsets":false')
    )
    encodes: list[dict[str, Any]] = []
    decodes = []
    for text in generate(rng, tokens or list(tokenizer.get_added_vocab()), count, longest):
        special = rng.random() < 0.5
        ids = tokenizer.encode(text, add_special_tokens=special)
        encodes.append({"text": text, "special": special, "ids": ids})
        if folder.name in GENERATIVE:
            encodes[-1]["offsets"] = [start for start, _ in untrimmed.encode(text, add_special_tokens=special).offsets]
        if rng.random() < 0.7:
            ids = damage(rng, ids, size)
        skip = rng.random() < 0.5
        decoded = tokenizer.decode(ids, skip_special_tokens=skip)
        decodes.append({"text": decoded, "special": not skip, "ids": ids})
    truncations = []
    for text in generate(rng, tokens or list(tokenizer.get_added_vocab()), count // 8, longest):
        limit = rng.randint(3, 3 * longest)
        ids = tokenizer.encode(text, truncation=True, max_length=limit)
        truncations.append({"text": text, "limit": limit, "ids": ids})
    pairs = []
    texts = generate(rng, tokens or list(tokenizer.get_added_vocab()), count // 5, longest)
    for first, second in zip(texts, rng.sample(texts, len(texts)), strict=True):
        limit = rng.randint(5, 5 * longest)
        # Only in a batch does an empty second text make a pair.
        batch = tokenizer([first], [second], truncation="longest_first", max_length=limit, return_token_type_ids=True)
        ids, start = batch["input_ids"][0], batch["token_type_ids"][0].count(0)
        pairs.append({"first": first, "second": second, "limit": limit, "ids": ids, "secondStart": start})
    return {"size": size, "encode": encodes, "decode": decodes, "truncate": truncations, "pairs": pairs}


def stage(name: str, component: Any) -> Any:
    holder = Tokenizer(models.BPE())
    setattr(holder, name, component)
    return json.loads(holder.to_str())[name]


def split_case(splitter: pre_tokenizers.PreTokenizer, texts: list[str]) -> dict[str, Any]:
    words = [[word for word, _ in splitter.pre_tokenize_str(text)] for text in texts]
    return {"preTokenizer": stage("pre_tokenizer", splitter), "texts": texts, "words": words}


def normalize_cases(texts: list[str]) -> list[dict[str, Any]]:
    forms = [normalizers.NFC(), normalizers.NFD(), normalizers.NFKC(), normalizers.NFKD()]
    forms += [normalizers.BertNormalizer(), normalizers.BertNormalizer(False, False, False, True)]
    return [
        {
            "normalizer": stage("normalizer", form),
            "texts": texts,
            "words": [[form.normalize_str(text)] for text in texts],
        }
        for form in forms
    ]


def write_styles(out: Path, count: int) -> None:
    for make in STYLES:
        style, folder = make(), out / make.__name__
        folder.mkdir(parents=True, exist_ok=True)
        file = json.loads(style.tokenizer.to_str())
        if make.__name__ == "gpt2":  # the oldest form of the file
            del file["model"]["type"]
            file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
        for name, content in {"tokenizer.json": file, **style.files}.items():
            write(folder / name, content)
        if make.__name__ == "vocabtxt":
            (folder / "tokenizer.json").unlink()
            vocab = sorted(style.tokenizer.get_vocab(), key=style.tokenizer.token_to_id)
            (folder / "vocab.txt").write_text("".join(f"{name}\n" for name in vocab), encoding="utf-8")
        write(folder / "cases.json", answers(folder, ADDED, count, 5))
    splits = ["-a--b-", "a-b", "--", "We'LL x'ſ 12345 ²\n \n  b?!\r\n\t你 camelCase ", "1 a\n2"]
    recent = "+\U0001fae9+ \u2e5d!\u1b7f! A\U00010d50a\U00010d70 \u0301\u0897"  # after Unicode 15
    categories = split_case(pre_tokenizers.Split(Regex(CATEGORIES), "isolated"), [recent])
    # Kimi's pattern has such a class.
    without_han = pre_tokenizers.Split(Regex(r"[\p{Han}]+|[\p{Lu}\p{Ll}\p{Lo}&&[^\p{Han}]]+"), "isolated")
    classes = [categories, split_case(without_han, ["ab你好かなCd中 e"])]
    marks = [
        "e" + "\u0323\u0301" * 17 + "\u1112\u1161\u11ab\u034f",
        "a\u0301\u1df9\u0323 \U00011935\U00011930 \u32ff\ufb01\u212b",  # after Unicode 9
    ]
    write(out / "stages.json", [split_case(s, splits) for s in splitters()] + classes + normalize_cases(marks))


def write_models(out: Path, names: list[str], count: int) -> None:
    """Give each model a numbered folder with its tokenizer's files and their answers."""
    files = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
    files += ["vocab.txt", "config.json"]
    for i, name in enumerate(names):
        source = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
        folder = out / str(i)
        folder.mkdir(parents=True)
        for file in files:
            if (source / file).exists():
                shutil.copyfile(source / file, folder / file)
        write(folder / "cases.json", answers(folder, [], count, 24))


def write_unicode(out: Path) -> None:
    """Put every character of the planes in use through the stages that classify them."""
    codes = [*range(0xD800), *range(0xF900, 0x34000), *range(0xE0000, 0xE0200)]
    blocks = [[chr(c) for c in codes[i : i + 256]] for i in range(0, len(codes), 256)]
    runs = ["".join(f"a{c}1{c}.{c}+{c}A{c}\u0301{c}" for c in block) for block in blocks]
    marks = ["".join(f"a\u0345{c}\u0334{c}" for c in block) for block in blocks]
    nfd = normalizers.NFD()
    marks += [nfd.normalize_str("".join(block)) + "\u034f" for block in blocks]
    classifiers = [pre_tokenizers.Split(Regex(LLAMA3), "isolated"), pre_tokenizers.Digits(False)]
    classifiers.append(pre_tokenizers.BertPreTokenizer())
    classifiers.append(pre_tokenizers.Split(Regex(CATEGORIES), "isolated"))
    write(out, [split_case(s, runs) for s in classifiers] + normalize_cases(marks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    styles = commands.add_parser("styles", help="train small tokenizers and record their answers")
    model = commands.add_parser("models", help="record the answers of models' tokenizers")
    unicode = commands.add_parser("unicode", help="record how every character is classified")
    for command in (styles, model, unicode):
        command.add_argument("out", type=Path)
    model.add_argument("names", nargs="+", help="folders or Hugging Face names")
    for command in (styles, model):
        command.add_argument("--count", type=int, default=120, help="texts for each tokenizer")
    args = parser.parse_args()
    if args.command == "styles":
        write_styles(args.out, args.count)
    elif args.command == "models":
        write_models(args.out, args.names, args.count)
    else:
        write_unicode(args.out)


if __name__ == "__main__":
    main()
