package tokenizer

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// The folders under testdata, which scripts/reference/tokenizer_cases.py writes.
var styles = []string{"gpt2", "smollm2", "llama3", "qwen2", "llama2", "mistral", "unknowns", "options", "bert", "cased", "roberta", "xlmr", "bge", "vocabtxt"}

func TestStylesMatchPython(t *testing.T) {
	for _, style := range styles {
		t.Run(style, func(t *testing.T) {
			checkAnswers(t, loadStyle(t, style), filepath.Join("testdata", style, "cases.json"))
		})
	}
}

func TestStagesMatchPython(t *testing.T) {
	checkStages(t, filepath.Join("testdata", "stages.json"))
}

// checkAnswers returns how many texts it compared.
func checkAnswers(t *testing.T, tok *Tokenizer, path string) int {
	t.Helper()
	var answers struct {
		Size           int
		Encode, Decode []struct {
			Text    string
			Special bool
			IDs     []int32
			Offsets []int
		}
		Truncate []struct {
			Text  string
			Limit int
			IDs   []int32
		}
		Pairs []struct {
			First, Second      string
			Limit, SecondStart int
			IDs                []int32
		}
	}
	readJSON(t, path, &answers)
	if tok.Size() != answers.Size || len(answers.Encode) == 0 || len(answers.Decode) == 0 || len(answers.Truncate) == 0 || len(answers.Pairs) == 0 {
		t.Fatalf("Size() = %d, want %d, with %d and %d cases", tok.Size(), answers.Size, len(answers.Encode), len(answers.Decode))
	}
	for _, c := range answers.Encode {
		if got := encode(t, tok, c.Text, c.Special); !slices.Equal(got, c.IDs) {
			t.Fatalf("Encode(%+q, %v)\n got %v\nwant %v", c.Text, c.Special, got, c.IDs)
		}
		if c.Offsets != nil {
			if got, err := tok.Offsets(c.Text, c.Special); err != nil || !slices.Equal(got, c.Offsets) {
				t.Errorf("Offsets(%+q, %v)\n got %v, %v\nwant %v", c.Text, c.Special, got, err, c.Offsets)
			}
		}
		if least := tok.MinTokens(c.Text); least > len(c.IDs) {
			t.Fatalf("MinTokens(%+q) = %d, but it has %d", c.Text, least, len(c.IDs))
		}
	}
	for _, c := range answers.Truncate {
		if got, err := tok.EncodeTruncated(c.Text, c.Limit); err != nil || !slices.Equal(got, c.IDs) {
			t.Fatalf("EncodeTruncated(%+q, %d)\n got %v, %v\nwant %v", c.Text, c.Limit, got, err, c.IDs)
		}
	}
	for _, c := range answers.Pairs {
		if got, start, err := tok.EncodePair(c.First, c.Second, c.Limit); err != nil || !slices.Equal(got, c.IDs) || start != c.SecondStart {
			t.Fatalf("EncodePair(%+q, %+q, %d)\n got %v, %d, %v\nwant %v, %d", c.First, c.Second, c.Limit, got, start, err, c.IDs, c.SecondStart)
		}
	}
	for _, c := range answers.Decode {
		if got := decode(t, tok.NewDecoder(!c.Special, false), c.IDs); got != c.Text {
			t.Fatalf("decode %v, keeping special tokens: %v\n got %+q\nwant %+q", c.IDs, c.Special, got, c.Text)
		}
	}
	return len(answers.Encode)
}

func checkStages(t *testing.T, path string) {
	t.Helper()
	var cases []struct {
		Normalizer, PreTokenizer json.RawMessage
		Texts                    []string
		Words                    [][]string
	}
	if readJSON(t, path, &cases); len(cases) == 0 {
		t.Fatal("no cases")
	}
	for _, c := range cases {
		n, err := parseNormalizer(gjson.ParseBytes(c.Normalizer))
		if err != nil {
			t.Fatal(err)
		}
		pre, err := parsePreTokenizer(gjson.ParseBytes(c.PreTokenizer))
		if err != nil {
			t.Fatal(err)
		}
		for i, text := range c.Texts {
			if got := words(t, pre.splitters, n.apply(text)); !slices.Equal(got, c.Words[i]) {
				t.Errorf("%s%s on %+q\n got %+q\nwant %+q", c.Normalizer, c.PreTokenizer, text, got, c.Words[i])
				break
			}
		}
	}
}

func words(t testing.TB, splitters []splitter, text string) []string {
	t.Helper()
	var all []string
	err := chain(splitters, func(p piece) error {
		all = append(all, p.text)
		return nil
	})(piece{text: text, first: true})
	if err != nil {
		t.Fatal(err)
	}
	return all
}

func readJSON(t *testing.T, path string, into any) {
	t.Helper()
	if err := json.Unmarshal(readFile(t, path), into); err != nil {
		t.Fatal(err)
	}
}

func readFile(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func load(t testing.TB, dir string) *Tokenizer {
	t.Helper()
	tok, err := Load(dir)
	if err != nil {
		t.Fatal(err)
	}
	return tok
}

func loadStyle(t testing.TB, style string) *Tokenizer {
	t.Helper()
	return load(t, filepath.Join("testdata", style))
}

func encode(t testing.TB, tok *Tokenizer, text string, addSpecial bool) []int32 {
	t.Helper()
	ids, err := tok.Encode(text, addSpecial)
	if err != nil {
		t.Fatal(err)
	}
	return ids
}

// decode also checks that each step yields whole characters.
func decode(t testing.TB, d *Decoder, ids []int32) string {
	t.Helper()
	var out []byte
	for _, id := range ids {
		start := len(out)
		if out = d.Append(out, id); !utf8.Valid(out[start:]) {
			t.Fatalf("Append(%d) gave %q", id, out[start:])
		}
	}
	return string(d.Flush(out))
}
