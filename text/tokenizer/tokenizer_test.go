package tokenizer

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// lossless lists the styles that can spell any text and do not normalize it.
var lossless = []string{"gpt2", "llama3", "llama2", "mistral"}

func randomText(rng *rand.Rand) string {
	parts := []string{" ", "  ", "\n", "the", "'ll", "12", "é", "你好", "😀", "\x00", "\ufffd", "?!", "\t"}
	text := "a" // Metaspace cannot tell " a" from "a"
	for range rng.IntN(20) {
		if r := rng.Int32N(0x20000); rng.IntN(4) == 0 && utf8.ValidRune(r) && r != '▁' {
			text += string(r)
		} else {
			text += parts[rng.IntN(len(parts))]
		}
	}
	return text
}

func TestRoundTrip(t *testing.T) {
	for _, style := range lossless {
		tok, rng := loadStyle(t, style), rand.New(rand.NewPCG(1, 2))
		for range 500 {
			text := randomText(rng)
			if got := decode(t, tok.NewDecoder(true, false), encode(t, tok, text, true)); got != text {
				t.Fatalf("%s: %+q came back as %+q", style, text, got)
			}
		}
	}
}

// Quadratic work on these inputs would stall the suite.
func TestLongWords(t *testing.T) {
	for _, c := range []struct{ style, unit string }{
		{"llama2", " "}, {"mistral", "the"}, {"gpt2", " "}, {"llama3", "the"}, {"qwen2", " "},
	} {
		tok, text := loadStyle(t, c.style), strings.Repeat(c.unit, 1<<18/len(c.unit))
		got := decode(t, tok.NewDecoder(false, false), encode(t, tok, text, false))
		if got != text {
			t.Errorf("%s: %d bytes of %q came back as %d", c.style, len(text), c.unit, len(got))
		}
	}
}

func TestMergingInRunsChangesNoToken(t *testing.T) {
	for _, style := range []string{"llama2", "mistral", "unknowns", "gpt2", "qwen2"} {
		tok, rng := loadStyle(t, style), rand.New(rand.NewPCG(5, 6))
		var text []byte
		for range 20000 {
			text = append(text, tok.TokenBytes(rng.Int32N(int32(tok.Size())))...)
		}
		m, word := tok.model.(*bpe), strings.ToValidUTF8(string(text), "")
		if !m.byteLevel {
			word = strings.ReplaceAll(word, " ", "▁")
		}
		want := m.appendSymbols(nil, word)
		want = want[:new(merger).merge(&m.merges, want)]
		if got, err := m.appendIDs(nil, word); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: got %d tokens (%v), which differ from the %d of one run", style, len(got), err, len(want))
		}
	}
}

func TestOnlyAnUnbrokenRunIsTooLong(t *testing.T) {
	if _, err := loadStyle(t, "gpt2").Encode(strings.Repeat(" ", maxRun+1), false); err == nil || !strings.Contains(err.Error(), "one word") {
		t.Errorf("got %v", err)
	}
	// SentencePiece takes all of this as one word.
	encode(t, loadStyle(t, "llama2"), strings.Repeat("the ranks step.\n", maxRun/15), false)
}

func TestLongWordPieceTexts(t *testing.T) {
	tok := loadStyle(t, "bert")
	for unit, want := range map[string]int{"a": 1, "é": 1, ".": 1 << 18, "你": 1 << 18, "\u0301": 0, " ": 0} {
		if got := len(encode(t, tok, strings.Repeat(unit, 1<<18), false)); got != want {
			t.Errorf("a run of %q is %d tokens, want %d", unit, got, want)
		}
	}
}

func TestTruncationNeedsRoomForText(t *testing.T) {
	if _, err := loadStyle(t, "bert").EncodeTruncated("a", 2); err == nil || !strings.Contains(err.Error(), "no room") {
		t.Errorf("got %v", err)
	}
}

func TestConcurrentEncode(t *testing.T) {
	for _, style := range []string{"llama2", "options"} {
		tok := loadStyle(t, style)
		var wg sync.WaitGroup
		for seed := range uint64(4) {
			text := strings.Repeat(randomText(rand.New(rand.NewPCG(seed, 0)))+" the ranks", 10)
			want := encode(t, tok, text, true)
			wg.Go(func() {
				for range 30 {
					if got, err := tok.Encode(text, true); err != nil || !slices.Equal(got, want) {
						t.Errorf("%s: got %v, %v; want %v", style, got, err, want)
					}
				}
			})
		}
		wg.Wait()
	}
}

func TestEncodeRefusesInvalidUTF8(t *testing.T) {
	if _, err := loadStyle(t, "gpt2").Encode("a\xff", false); err == nil || !strings.Contains(err.Error(), "UTF-8") {
		t.Errorf("got %v", err)
	}
}

func TestBounds(t *testing.T) {
	for style, want := range map[string]bool{
		"gpt2": true, "llama3": true, "qwen2": true, "llama2": true, "mistral": true,
		"smollm2":  true,  // although it drops bytes
		"unknowns": false, // fuses unknown characters
		"options":  false, // absorbs whitespace
		"bert":     false, // drops whitespace
	} {
		tok := loadStyle(t, style)
		if got := tok.MinTokens(strings.Repeat("a", 1000)); got > 10 != want {
			t.Errorf("%s: MinTokens of 1000 letters = %d", style, got)
		}
		units := []string{"\x04", "\u212a", "\u1fbe\u0308\u0301"}
		for id := range int32(tok.Size()) {
			units = append(units, strings.ToValidUTF8(string(tok.TokenBytes(id)), ""))
		}
		for _, unit := range units {
			text := strings.Repeat(unit, 20)
			if n := len(encode(t, tok, text, false)); tok.MinTokens(text) > n {
				t.Errorf("%s: %q is %d tokens; MinTokens %d", style, text, n, tok.MinTokens(text))
			}
		}
	}
}

func TestTokenBytes(t *testing.T) {
	for _, c := range []struct{ style, text, want string }{
		{"gpt2", " the é\n</s>", " the é\n</s>"},
		{"llama2", "a 😀\n</s>", " a 😀\n</s>"},
	} {
		tok := loadStyle(t, c.style)
		var got []byte
		for _, id := range encode(t, tok, c.text, false) {
			got = append(got, tok.TokenBytes(id)...)
		}
		if string(got) != c.want {
			t.Errorf("%s: got %q, want %q", c.style, got, c.want)
		}
		if tok.TokenBytes(-1) != nil || tok.TokenBytes(int32(tok.Size())) != nil {
			t.Errorf("%s: an id outside the vocabulary has bytes", c.style)
		}
	}
}

func FuzzEncode(f *testing.F) {
	f.Add("a<s> [R] \t\t[L]ranks e\u0301 12\x04")
	var all []*Tokenizer
	for _, style := range styles {
		all = append(all, loadStyle(f, style))
	}
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.ToValidUTF8(text, "")
		for i, tok := range all {
			ids := encode(t, tok, text, false)
			if tok.MinTokens(text) > len(ids) {
				t.Errorf("%s: MinTokens = %d, but there are %d", styles[i], tok.MinTokens(text), len(ids))
			}
			if got := decode(t, tok.NewDecoder(false, false), ids); got != text && (styles[i] == "gpt2" || styles[i] == "llama3") {
				t.Errorf("%s: came back as %+q", styles[i], got)
			}
		}
	})
}

// FuzzScanners holds each scanner to the regex that it stands for.
func FuzzScanners(f *testing.F) {
	parts := []string{"'", "s", "S", "ſ", "ll", "Re", " ", " ", "\n", "\r", "\u3000", "\x1c", "1", "²", "é", "?"}
	rng := rand.New(rand.NewPCG(3, 4))
	for range 300 {
		var text strings.Builder
		for range 40 {
			text.WriteString(parts[rng.IntN(len(parts))])
		}
		f.Add(text.String())
	}
	var pairs [][2]splitter
	for _, expr := range []string{gpt2Regex, llama3Regex, qwen2Regex} {
		scanner, err := parsePattern(gjson.Parse(`{"Regex":` + strconv.Quote(expr) + `}`))
		if err != nil {
			f.Fatal(err)
		}
		regex, err := compileRegex(expr)
		if err != nil {
			f.Fatal(err)
		}
		pairs = append(pairs, [2]splitter{splitOn(scanner, isolated, false), splitOn(regex, isolated, false)})
	}
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.ToValidUTF8(text, "")
		for _, pair := range pairs {
			if got, want := words(t, pair[:1], text), words(t, pair[1:], text); !slices.Equal(got, want) {
				t.Errorf("scanner %+q\nregex %+q", got, want)
			}
		}
	})
}

func TestFingerprintIsFrozen(t *testing.T) {
	// As release 0.1.0 spelled them.
	for style, want := range map[string]string{
		"gpt2":     `[]interface {}{map[string]string{}, []tokenizer.addedToken(nil), false, "", false, false}`,
		"qwen2":    `[]interface {}{map[string]string{"bos_token":"<s>", "pad_token":"[R]"}, []tokenizer.addedToken{tokenizer.addedToken{text:"[L]", id:419, special:true, normalized:false, singleWord:true, lstrip:false, rstrip:false}, tokenizer.addedToken{text:"<tool>", id:421, special:false, normalized:false, singleWord:false, lstrip:false, rstrip:false}, tokenizer.addedToken{text:"<tool>x", id:422, special:true, normalized:false, singleWord:false, lstrip:false, rstrip:false}}, false, "", false, false}`,
		"unknowns": `[]interface {}{map[string]string{}, []tokenizer.addedToken(nil), true, "", false, false}`,
	} {
		config, err := ReadConfig(filepath.Join("testdata", style))
		if err != nil || config.Fingerprint() != want {
			t.Errorf("%s: got %s (%v), want %s", style, config.Fingerprint(), err, want)
		}
	}
}

func TestAPatternThatBacktracksIsStopped(t *testing.T) {
	defer func(was time.Duration) { maxSplitTime = was }(maxSplitTime)
	maxSplitTime = time.Millisecond
	find, err := compileRegex(`(\s+\s?)+(?=y)|x`)
	if err != nil {
		t.Fatal(err)
	}
	if err := find(strings.Repeat(" ", 1<<20)+"x", func(int, int) {}); err == nil || len(err.Error()) > 200 {
		t.Errorf("got %.300v, want a short error", err)
	}
}

func TestAFileThatNestsWithoutEndIsRefused(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "tokenizer.json"), []byte(`{"a":`+strings.Repeat("[", 30<<20)), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Load(dir); err == nil || !strings.Contains(err.Error(), "not a complete JSON object") {
		t.Errorf("got %v", err)
	}
}
