package tokenizer

import (
	"encoding/base64"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

func TestPlainTextNeverSpellsASpecialToken(t *testing.T) {
	all := map[string]*Tokenizer{}
	for _, style := range styles {
		all[style] = loadStyle(t, style)
	}
	// In these the model itself can spell the special token "ab".
	for _, kind := range []string{`"BPE"`, `"WordPiece","unk_token":"b","max_input_chars_per_word":9`} {
		all[kind] = load(t, writeFiles(t, map[string]string{
			"tokenizer.json": strings.Replace(minimalFile, `"BPE"`, kind, 1), "tokenizer_config.json": `{"bos_token":"ab"}`,
		}))
	}
	for name, tok := range all {
		for _, text := range []string{"<s>", "a</s> <s>b", "＜s＞", "[CLS]", "ab"} {
			for _, id := range encode(t, tok.Plain(), text, false) {
				if tok.Special(id) && id != tok.model.unknownID() {
					t.Errorf("%s: %q has the special token %d", name, text, id)
				}
			}
		}
	}
}

func TestLongUnigramWords(t *testing.T) {
	tok := loadStyle(t, "xlmr")
	if got := encode(t, tok, strings.Repeat("\U00013000", maxRun/2), false); len(got) != 2 {
		t.Errorf("a run of unknown characters is %d tokens, want a space and one unknown", len(got))
	}
	text := strings.Repeat("the,ranks.", maxRun/8)
	if got := tok.Spell(encode(t, tok, text, false)); got != text {
		t.Errorf("%d bytes came back as %d", len(text), len(got))
	}
}

func TestVocabTxtRefusals(t *testing.T) {
	for want, files := range map[string]map[string]string{
		"MPNetTokenizer": {"vocab.txt": "a\n", "tokenizer_config.json": `{"tokenizer_class":"MPNetTokenizer"}`},
		"roformer":       {"vocab.txt": "a\n", "config.json": `{"model_type":"roformer"}`},
		"[SEP]":          {"vocab.txt": "[UNK]\n"},
		"UTF-8":          {"vocab.txt": "\xff"},
	} {
		if _, err := Load(writeFiles(t, files)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// FuzzCharsmap checks that a charsmap is either refused or yields text.
func FuzzCharsmap(f *testing.F) {
	file := readFile(f, filepath.Join("testdata", "xlmr", "tokenizer.json"))
	sound, err := base64.StdEncoding.DecodeString(gjson.GetBytes(file, "normalizer.precompiled_charsmap").Str)
	if err != nil {
		f.Fatal(err)
	}
	for i := 0; i < len(sound); i += 499 {
		f.Add(slices.Clone(sound[:len(sound)-i]), "e\u0301＜\r\n\ufb01")
	}
	f.Fuzz(func(t *testing.T, data []byte, text string) {
		c, err := parseCharsmap(base64.StdEncoding.EncodeToString(data))
		if err == nil && !utf8.ValidString(c.apply(strings.ToValidUTF8(text, ""))) {
			t.Error("the result is not UTF-8")
		}
	})
}
