"""Train small tokenizers in the styles of the major model families."""

import json
import random
import struct
from dataclasses import dataclass, field
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tokenizer_texts import PROSE, generate

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{M}]*[\p{Ll}\p{Lo}\p{M}]+|\p{N}{1,2}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s+$|\s+(?!\S)"
)
SPECIAL = ["<s>", "</s>", "<unk>"]
ADDED = [*SPECIAL, "<tool>", "<tool>x", "[L]", "[R]", "ranks", "\t\t", "café", "<｜new｜>"]


@dataclass
class Style:
    tokenizer: Tokenizer
    # The files beside tokenizer.json, by name.
    files: dict[str, Any] = field(default_factory=dict)


def train(byte_level: bool, *, lacking: str = "", **options: Any) -> Tokenizer:
    """Train on unsplit text, so that merges cross word boundaries and a wrong split shows."""
    corpus = [*generate(random.Random(0), [" "], 600, 8), *[PROSE] * 5]
    trainee = Tokenizer(models.BPE())
    if byte_level:
        trainee.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        trainee.normalizer = normalizers.Replace(" ", "▁")
        alphabet = sorted(set(PROSE + "0123456789▁你好é<>") - {" "})
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 160,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        max_token_length=8,
        show_progress=False,
    )
    trainee.train_from_iterator(corpus, trainer)
    model = json.loads(trainee.to_str())["model"]
    names = [] if byte_level else [*SPECIAL]
    if options.get("byte_fallback"):
        names += [f"<0x{b:02X}>" for b in range(256)]
    names += [name for name in model["vocab"] if not set(name) & set(lacking)]
    if options.get("ignore_merges"):
        names += [name for name in ["Ġtogether", "Ġreturn", "cafÃ©"] if name not in names]
    merges = [(a, b) for a, b in model["merges"] if a + b in names]
    tokenizer = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, merges, **options))
    tokenizer.add_special_tokens(SPECIAL)
    if byte_level:
        tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def template(tokenizer: Tokenizer, single: str, pair: str = "$A $B:1") -> processors.TemplateProcessing:
    ids = [(name, tokenizer.token_to_id(name)) for name in SPECIAL[:2]]
    return processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)


def split_bytes(expr: str) -> pre_tokenizers.Sequence:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(expr), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def gpt2() -> Style:
    t = train(True)
    t.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    t.post_processor = processors.ByteLevel()
    return Style(t)


def smollm2() -> Style:
    t = train(True, lacking="Ąě")  # the real vocabulary lacks some control bytes too
    t.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    return Style(t)


def llama3() -> Style:
    t = train(True, ignore_merges=True)
    t.pre_tokenizer = split_bytes(LLAMA3)
    t.post_processor = processors.Sequence([processors.ByteLevel(), template(t, "<s> $A")])
    return Style(t)


def qwen2() -> Style:
    """The config adds tokens that tokenizer.json lacks, and changes one that it has."""
    t = train(True)
    t.normalizer = normalizers.NFC()
    t.pre_tokenizer = split_bytes(QWEN2)
    t.add_tokens(["[L]", "café"])
    size = t.get_vocab_size()
    config = {
        "added_tokens_decoder": {
            str(size + 1): {"content": "<tool>x", "special": True},
            str(size): {"content": "<tool>", "special": False, "normalized": False},
            str(t.token_to_id("[L]")): {"content": "[L]", "special": True, "single_word": True},
        },
        "add_bos_token": True,
        "bos_token": "<s>",
        "pad_token": "[R]",
        "additional_special_tokens": ["<｜new｜>"],
    }
    return Style(t, {"tokenizer_config.json": config})


def sentencepiece() -> Tokenizer:
    t = train(False, byte_fallback=True, fuse_unk=True, unk_token="<unk>")
    t.post_processor = template(t, "<s> $A")
    t.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return t


def llama2() -> Style:
    t = sentencepiece()
    t.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    t.add_tokens([AddedToken("<tool>", normalized=True)])
    return Style(t)


def mistral() -> Style:
    """The added tokens come in the files of older Transformers versions."""
    t = sentencepiece()
    t.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    size = t.get_vocab_size()
    return Style(
        t,
        {
            "tokenizer_config.json": {"add_bos_token": False, "pad_token": "ranks"},
            "special_tokens_map.json": {"pad_token": {"content": "[R]", "normalized": False}},
            "added_tokens.json": {"[L]": size + 1, "<tool>": size},
        },
    )


def unknowns() -> Style:
    """Metaspace throughout, with no byte fallback and special tokens read as text."""
    t = train(False, fuse_unk=True, unk_token="<unk>")
    t.normalizer = normalizers.NFKC()
    t.pre_tokenizer = pre_tokenizers.Metaspace()
    t.decoder = decoders.Metaspace()
    t.post_processor = template(t, "<s> $A </s>")
    return Style(t, {"tokenizer_config.json": {"split_special_tokens": True}})


def options() -> Style:
    """Every option of an added token, and a split pattern that has no scanner."""
    t = train(True, lacking="Ąě", unk_token="?")
    t.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"[a-z]+(?=\s)|[你好]+|\d{1,2}"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=True),
        ]
    )
    t.add_tokens(
        [
            AddedToken("[L]", lstrip=True, normalized=False),
            AddedToken("[R]", rstrip=True, normalized=False),
            AddedToken("ranks", single_word=True),
            AddedToken("\t\t", normalized=False),
            AddedToken("<tool>", lstrip=True, rstrip=True),
            "<tool>x",
            "café",
            "<｜new｜>",
        ]
    )
    return Style(t)


def wordpiece(normalizer: normalizers.Normalizer, prefix: str, longest: int) -> Tokenizer:
    """Cut the vocabulary from sample words, as the library's trainer is not repeatable."""
    rng, splitter = random.Random(0), pre_tokenizers.BertPreTokenizer()
    names = dict.fromkeys(SPECIAL)
    for text in [PROSE, *generate(rng, [" "], 60, 8)]:
        for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)):
            cut = rng.randint(1, len(word))
            names |= dict.fromkeys([word[0], word[:cut], prefix + word[cut:], *(prefix + c for c in word[1:])])
    vocab = {name: i for i, name in enumerate(names)}
    t = Tokenizer(
        models.WordPiece(vocab, unk_token="<unk>", continuing_subword_prefix=prefix, max_input_chars_per_word=longest)
    )
    t.normalizer, t.pre_tokenizer = normalizer, splitter
    t.add_special_tokens(SPECIAL)
    return t


def bert() -> Style:
    """The file asks for truncation and padding, as those of sentence-transformers do."""
    t = wordpiece(normalizers.BertNormalizer(), "##", 100)
    t.post_processor = template(t, "<s> $A </s>", "<s> $A </s> $B:1 </s>:1")
    t.decoder = decoders.WordPiece()
    t.add_tokens(["café", "[L]"])
    t.enable_truncation(4)
    t.enable_padding(length=4, pad_token="<unk>", pad_id=2)
    return Style(t)


def cased() -> Style:
    t = wordpiece(normalizers.BertNormalizer(handle_chinese_chars=False, lowercase=False), "@", 6)
    t.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 0))
    t.decoder = decoders.WordPiece("@", cleanup=False)
    t.enable_truncation(4, direction="left")
    return Style(t)


def roberta() -> Style:
    t = gpt2().tokenizer
    t.post_processor = processors.RobertaProcessing(("</s>", t.token_to_id("</s>")), ("<s>", t.token_to_id("<s>")))
    return Style(t, {"tokenizer_config.json": {"truncation_side": "left"}})


def charsmap() -> normalizers.Normalizer:
    """Pack a few rules as SentencePiece does, with a block of the double array for each node's children."""
    rules = {"\r": " ", "\n": " ", "\t": " ", "\x04": "", "\xa0": " ", "²": "2", "＜": "<", "＞": ">", "\ufb01": "fi"}
    rules |= {"e\u0301": "é", "a\u0307": "A", "a\u0307\u0323": "B", "\u0323": "."}
    units, blocks, replacements = [256 << 10] + [0] * 511, {b"": 256}, b""
    for text, replacement in rules.items():
        key = text.encode()
        for i, byte in enumerate(key):
            at = blocks[key[:i]] ^ byte
            if key[: i + 1] not in blocks:
                blocks[key[: i + 1]] = len(units)
                units[at] = (at ^ len(units)) << 10 | byte
                units += [0] * 256
        units[at] |= 1 << 8
        units[blocks[key]] = 1 << 31 | len(replacements)
        replacements += replacement.encode() + b"\0"
    return normalizers.Precompiled(struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + replacements)


def unigram(byte_fallback: bool) -> Tokenizer:
    """Score pieces of sample text coarsely, so that spellings tie."""
    rng = random.Random(0)
    text = "▁".join([PROSE, *generate(rng, [" "], 40, 8)]).replace(" ", "▁")
    names = [*PROSE.replace(" ", "▁"), *"<>/é"]
    names += [text[(start := rng.randrange(len(text))) : start + rng.randint(1, 4)] for _ in range(400)]
    if byte_fallback:
        names += [f"<0x{b:02X}>" for b in range(0xF0)]
    vocab = [(name, 0.0) for name in SPECIAL] + [(name, -rng.randint(2, 12) / 2) for name in dict.fromkeys(names)]
    t = Tokenizer(models.Unigram(vocab, 2, byte_fallback))
    t.add_special_tokens(SPECIAL)
    t.post_processor = template(t, "<s> $A </s>", "<s> $A </s> </s> $B </s>")
    t.decoder = decoders.Metaspace()
    return t


def xlmr() -> Style:
    t = unigram(False)
    t.normalizer = charsmap()
    t.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return Style(t)


def bge() -> Style:
    """The other normalizers of Unigram files, with byte fallback and unsplit text."""
    t = unigram(True)
    t.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(Regex(r"\s{3,}|[\n\r]"), " "),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Strip(left=False, right=True),
            normalizers.Replace(Regex(" {2,}"), "▁"),
        ]
    )
    t.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    return Style(t)


def vocabtxt() -> Style:
    """Only the vocabulary is kept, as vocab.txt."""
    t = wordpiece(normalizers.BertNormalizer(lowercase=False), "##", 100)
    t.add_special_tokens(["[UNK]", "[SEP]", "[PAD]", "[MASK]"])
    config = {"tokenizer_class": "DistilBertTokenizer", "do_lower_case": False, "cls_token": "<s>"}
    return Style(t, {"tokenizer_config.json": config})


STYLES = [gpt2, smollm2, llama3, qwen2, llama2, mistral, unknowns, options, bert, cased, roberta, xlmr, bge, vocabtxt]


def splitters() -> list[pre_tokenizers.PreTokenizer]:
    """Return pre-tokenizers whose words are compared directly."""
    behaviors = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]
    return [
        *(pre_tokenizers.Split("-", b, invert) for b in behaviors for invert in (False, True)),
        *(pre_tokenizers.Split(Regex(e), "isolated") for e in (LLAMA3, QWEN2, CASED, "-*")),
        *(pre_tokenizers.Metaspace(prepend_scheme=s) for s in ("always", "never")),
        pre_tokenizers.Digits(False),
        pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.Metaspace(prepend_scheme="first")]),
    ]
