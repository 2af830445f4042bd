package tokenizer

import (
	"math/rand/v2"
	"strings"
	"testing"
)

// Where the tokens fall must not matter: any ids read as their joined bytes do.
func TestStreamingEqualsWhole(t *testing.T) {
	tok, rng := loadStyle(t, "gpt2"), rand.New(rand.NewPCG(5, 6))
	for range 3000 {
		var ids []int32
		whole := tok.NewDecoder(false, false)
		for range rng.IntN(12) {
			id := rng.Int32N(int32(tok.Size()))
			ids, whole.held = append(ids, id), append(whole.held, tok.TokenBytes(id)...)
		}
		valid := strings.ToValidUTF8(string(whole.held), "")
		want := string(whole.Flush(whole.releaseCharacters(nil)))
		got := decode(t, tok.NewDecoder(false, false), ids)
		if got != want || strings.ReplaceAll(got, "\ufffd", "") != strings.ReplaceAll(valid, "\ufffd", "") {
			t.Fatalf("%v: streamed %+q, whole %+q, valid bytes %+q", ids, got, want, valid)
		}
	}
}

func TestDecoderHoldsOnlyWhatIsUncertain(t *testing.T) {
	for _, c := range []struct{ style, text, beforeFlush string }{
		{"gpt2", "a\n😀", "a\n😀"},
		{"llama2", "a😀t", "a😀t"},
		{"llama2", "a😀", "a"},
	} {
		tok := loadStyle(t, c.style)
		d := tok.NewDecoder(false, false)
		var got []byte
		for _, id := range encode(t, tok, c.text, false) {
			got = d.Append(got, id)
		}
		if string(got) != c.beforeFlush {
			t.Errorf("%s: %q gave %q before Flush, want %q", c.style, c.text, got, c.beforeFlush)
		}
	}
}

func TestContinuationKeepsLeadingSpace(t *testing.T) {
	for _, style := range []string{"llama2", "mistral", "unknowns"} {
		tok := loadStyle(t, style)
		ids := encode(t, tok, "the plan", true)
		for continuation, want := range map[bool]string{false: "the plan", true: " the plan"} {
			if got := decode(t, tok.NewDecoder(true, continuation), ids); got != want {
				t.Errorf("%s, continuation %v: got %q, want %q", style, continuation, got, want)
			}
		}
	}
}
