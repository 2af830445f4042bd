package tokenizer

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

const minimalFile = `{"normalizer":null,"pre_tokenizer":null,"post_processor":null,"decoder":{"type":"Fuse"},
"model":{"type":"BPE","dropout":null,"vocab":{"a":0,"b":1,"ab":2},"merges":["a b"]}}`

func writeFiles(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestLoadNamesWhatItRefuses(t *testing.T) {
	load(t, writeFiles(t, map[string]string{"tokenizer.json": minimalFile}))
	const pre, post = `"pre_tokenizer":`, `"post_processor":`
	for _, c := range []struct{ old, new, want string }{
		{`"BPE"`, `"WordLevel"`, `model "WordLevel"`},
		{`"BPE"`, `"Unigram"`, "not a list"},
		{`"dropout":null`, `"dropout":0.1`, "dropout"},
		{`"dropout":null`, `"end_of_word_suffix":"</w>"`, "end_of_word_suffix"},
		{`"dropout":null`, `"unk_token":"<unk>"`, `"<unk>" is not in the vocabulary`},
		{`"ab":2`, `"ab":2000000000`, "id 2000000000"},
		{`"ab":2`, `"ab":-1`, "id -1"},
		{`"a b"`, `"b a"`, `merge "b a"`},
		{`]}}`, `]`, "not a complete JSON object"},
		{`"normalizer":null`, `"normalizer":{"type":"Sequence","normalizers":[{"type":"Precompiled"}]}`, `normalizer "Precompiled"`},
		{`"normalizer":null`, `"normalizer":{"type":"Replace","pattern":{"Regex":"^ *"}}`, "Regex"},
		{pre + "null", pre + `{"type":"Whitespace"}`, `pre-tokenizer "Whitespace"`},
		{pre + "null", pre + `{"type":"Sequence","pretokenizers":[{"type":"ByteLevel"},{"type":"Digits"}]}`, "Digits after ByteLevel"},
		{pre + "null", pre + `{"type":"Split","pattern":{"Regex":"[a-z&&[^b]]"},"behavior":"Isolated"}`, "&&"},
		{pre + "null", pre + `{"type":"Split","pattern":{"Regex":"("},"behavior":"Isolated"}`, "Split regex"},
		{pre + "null", pre + `{"type":"Split","pattern":{"String":"a"},"behavior":"Twice"}`, "Twice"},
		{post + "null", post + `{"type":"BertProcessing"}`, "BertProcessing"},
		{post + "null", post + `{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s"}}],"special_tokens":{"s":{"ids":[3]}}}`, "id 3"},
		{`"Fuse"`, `"CTC"`, `decoder "CTC"`},
		{`"BPE"`, `"WordPiece","unk_token":"[UNK]"`, `"[UNK]" is not in the vocabulary`},
		{`"BPE"`, `"WordPiece","unk_token":"a"`, "max_input_chars_per_word"},
		{`"Fuse"`, `"Strip","content":" ","start":1`, `decoder "Strip"`},
		{`{"type":"Fuse"}`, `null`, `decoder "null"`},
	} {
		_, err := Load(writeFiles(t, map[string]string{"tokenizer.json": strings.Replace(minimalFile, c.old, c.new, 1)}))
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), "tokenizer.json") {
			t.Errorf("with %s: got %v, want an error naming the file and %s", c.new, err, c.want)
		}
	}
}

func TestLoadReportsBadFiles(t *testing.T) {
	if _, err := Load(t.TempDir()); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("empty folder: got %v", err)
	}
	_, err := Load(writeFiles(t, map[string]string{"tokenizer.json": minimalFile, "tokenizer_config.json": "{"}))
	if err == nil || !strings.Contains(err.Error(), "tokenizer_config.json") {
		t.Errorf("cut config: got %v", err)
	}
}

// With LlamaTokenizerFast, Transformers 4 gives <s> ab </s>.
func TestTokensThatOnlyTheConfigAdds(t *testing.T) {
	for class, want := range map[string][]int32{"LlamaTokenizerFast": {3, 2, 4}, "PreTrainedTokenizerFast": {2}} {
		dir := writeFiles(t, map[string]string{"tokenizer.json": minimalFile, "tokenizer_config.json": `{"tokenizer_class":"` + class +
			`","bos_token":"<s>","eos_token":"</s>","add_bos_token":true,"add_eos_token":true}`})
		embedding, err := LoadForEmbedding(dir, false)
		if err != nil {
			t.Fatal(err)
		}
		if got := encode(t, embedding, "ab", true); !slices.Equal(got, want) {
			t.Errorf("%s: to embed got %v, want %v", class, got, want)
		}
		if got, want := encode(t, load(t, dir), "ab", true), want[:min(len(want), 2)]; !slices.Equal(got, want) {
			t.Errorf("%s: to continue got %v, want %v", class, got, want)
		}
	}
}

func TestFingerprintCoversWhatChangesIDs(t *testing.T) {
	of := func(more string) string {
		return parseConfig(gjson.Parse(`{"tokenizer_class":"LlamaTokenizer"`+more+`}`), gjson.Result{}, gjson.Result{}).Fingerprint()
	}
	for more, same := range map[string]bool{
		`,"padding_side":"left","chat_template":"a"`:      true,
		`,"eos_token":"b"`:                                false,
		`,"add_eos_token":true`:                           false,
		`,"split_special_tokens":true`:                    false,
		`,"truncation_side":"left"`:                       false,
		`,"added_tokens_decoder":{"3":{"content":"<t>"}}`: false,
	} {
		if of(more) == of("") != same {
			t.Errorf("%s: want the same fingerprint: %v", more, same)
		}
	}
}

// FuzzLoad checks that whatever loads can encode, and only to ids that it has.
func FuzzLoad(f *testing.F) {
	f.Add(minimalFile, `{"bos_token":"<s>","added_tokens_decoder":{"3":{"content":" ","lstrip":true}}}`, "ab <s>")
	for _, style := range styles {
		if style == "vocabtxt" {
			continue
		}
		file := string(readFile(f, filepath.Join("testdata", style, "tokenizer.json")))
		small := strings.Replace(file, gjson.Get(file, "model").Raw, gjson.Get(minimalFile, "model").Raw, 1)
		f.Add(strings.Replace(small, `"ab":2`, `"ab":500`, 1), "{}", "a b<s>12é")
	}
	f.Fuzz(func(t *testing.T, file, config, text string) {
		if !gjson.Valid(file) || !gjson.Valid(config) || !utf8.ValidString(file+config) {
			return
		}
		tok, err := build(gjson.Parse(file), parseConfig(gjson.Parse(config), gjson.Result{}, gjson.Result{}))
		if err != nil {
			return
		}
		ids := encode(t, tok, strings.ToValidUTF8(text, ""), true)
		for _, id := range ids {
			if id < 0 || int(id) >= tok.Size() {
				t.Fatalf("id %d is outside the %d tokens", id, tok.Size())
			}
		}
		decode(t, tok.NewDecoder(false, false), ids)
	})
}
