package grammar

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"lockstep/text/tokenizer"
)

func checkOutput(t testing.TB, validate func(string) error, schema, text string) {
	t.Helper()
	if !jsontext.Value(text).IsValid() { // which checks UTF-8, surrogates and repeated names
		t.Fatalf("%s\ngave malformed %q", schema, text)
	}
	if err := validate(text); err != nil {
		t.Fatalf("%s\ngave %q: %v", schema, text, err)
	}
}

func TestRandomOutputsAreValid(t *testing.T) {
	v, rng := newVocabulary(t, awkwardTokens()), rand.New(rand.NewPCG(1, 2))
	for _, e := range examples(t) {
		validate := validator(e.schema)
		for range 100 {
			_, text, ended := generate(t, newMatcher(t, v, e.schema), rng, 20000)
			if !ended {
				t.Fatalf("%s\ndid not finish: %q", e.schema, text)
			}
			checkOutput(t, validate, e.schema, text)
		}
	}
}

func TestDecodedOutputsAreValid(t *testing.T) {
	for _, style := range []string{"gpt2", "smollm2", "llama2", "unknowns"} {
		tok, err := tokenizer.Load("../tokenizer/testdata/" + style)
		if err != nil {
			t.Fatal(err)
		}
		end, _ := tok.Encode("</s>", false)
		v, err := NewVocabulary(tok, tok.Size(), end[:1])
		if style == "unknowns" { // it has no byte fallback
			if err == nil || !strings.Contains(err.Error(), "no token for") {
				t.Errorf("%s: got %v", style, err)
			}
			continue
		}
		if err != nil {
			t.Fatal(err)
		}
		rng := rand.New(rand.NewPCG(3, 4))
		for _, e := range examples(t) {
			validate := validator(e.schema)
			for range 5 {
				ids, text, _ := generate(t, newMatcher(t, v, e.schema), rng, 50000)
				var decoded []byte
				decoder := tok.NewDecoder(true, false)
				for _, id := range ids {
					decoded = decoder.Append(decoded, id)
				}
				if decoded = decoder.Flush(decoded); strings.TrimSpace(string(decoded)) != strings.TrimSpace(text) {
					t.Fatalf("%s: matched %q but decoded %q", style, text, decoded)
				}
				checkOutput(t, validate, e.schema, string(decoded))
			}
		}
	}
}

func TestValidTextsAreAcceptedInAnyTokens(t *testing.T) {
	rng := rand.New(rand.NewPCG(5, 6))
	for _, e := range examples(t) {
		for _, text := range e.values {
			checkOutput(t, validator(e.schema), e.schema, text)
			for range 10 {
				var pieces []string
				for rest := text; rest != ""; {
					n := 1 + rng.IntN(min(len(rest), 9))
					pieces, rest = append(pieces, rest[:n]), rest[n:]
				}
				m := newMatcher(t, newVocabulary(t, tokensWith(pieces...)), e.schema)
				for i := range pieces {
					if m.Done() || !m.Advance(int32(specialToken+1+i)) {
						t.Fatalf("%s\nrefused %q after %q", e.schema, pieces[i], strings.Join(pieces[:i], ""))
					}
				}
				if !m.Advance(endToken) || !m.Done() || !slices.Equal(allowed(m.Mask()), []int32{endToken}) {
					t.Fatalf("%s\ndid not end after %q", e.schema, text)
				}
			}
		}
	}
}

func allowedByBytes(v *Vocabulary, tokens listedTokens, from *state) (ids []int32) {
	for id, token := range tokens {
		s := from
		for _, b := range token {
			s, _ = v.cache.follow(s, b)
		}
		if id == endToken && from.complete || id != endToken && id != specialToken && len(token) > 0 && len(s.frames) > 0 {
			ids = append(ids, int32(id))
		}
	}
	return ids
}

// Words over few letters make a trie with large branches, which a walk takes whole.
func TestBranchesChangeNoMask(t *testing.T) {
	rng := rand.New(rand.NewPCG(15, 16))
	var words []string
	for _, alphabet := range []string{"aex", "aex 1", "be.@", "eé你\u2028😀"} {
		for range 400 {
			word := make([]rune, 1+rng.IntN(7))
			for i, letters := 0, []rune(alphabet); i < len(word); i++ {
				word[i] = letters[rng.IntN(len(letters))]
			}
			words = append(words, string(alphabet[0])+string(word), string(word))
		}
	}
	tokens := tokensWith(words...)
	v := newVocabulary(t, tokens)
	for _, keywords := range []string{
		`"pattern":"^[a-z]+$"`, `"pattern":"^[a-z]{2,9}$"`, `"pattern":"^[a-z]+( [a-z]+)*$","maxLength":12`, `"pattern":"^[a-z]{4}ex$"`,
		`"pattern":"^[^1]*x[^1 ]*a$"`, `"pattern":"^.+@$","minLength":9,"maxLength":11`, `"pattern":"^([a-w]+|x1)$"`, `"format":"email"`,
		`"pattern":"^[a-z]{1,50}1$"`, `"pattern":"^[a-z ]{3,60}$","maxLength":50`,
		`"pattern":"^[a-z]+1?$","minLength":20`, `"pattern":"^[a-z]+$","minLength":20,"maxLength":60`,
		`"anyOf":[{"pattern":"^[a-zé-😀]+$"},{"maxLength":3}]`,
	} {
		for range 4 {
			checkMasks(t, v, tokens, `{"type":"string",`+keywords+`}`, rng)
		}
	}
}

// checkMasks generates under a schema, and holds each mask on the way to a walk of single bytes.
func checkMasks(t *testing.T, v *Vocabulary, tokens listedTokens, schema string, rng *rand.Rand) {
	t.Helper()
	m := newMatcher(t, v, schema)
	ids, text, _ := generate(t, m, rng, 12)
	for _, id := range ids {
		if !slices.Equal(allowed(m.Mask()), allowedByBytes(v, tokens, m.state)) {
			t.Fatalf("%s: a wrong mask within %q", schema, text)
		}
		m.Advance(id)
	}
}

// A vocabulary has many characters that differ in their last byte alone, and with which no longer token starts.
func TestBranchesWithinACharacterChangeNoMask(t *testing.T) {
	var words []string
	for _, first := range "à一😀" {
		for r := first; r < first+20; r++ {
			words = append(words, string(r), " "+string(r))
		}
	}
	tokens, rng := tokensWith(words...), rand.New(rand.NewPCG(17, 18))
	v := newVocabulary(t, tokens)
	for _, schema := range []string{
		`{"enum":["à","一 三","😀"]}`, `{"type":"string","pattern":"^[a-zé一-七 ]+$"}`, `{"properties":{"é":{"type":"null"}},"required":["é"]}`,
	} {
		for range 10 {
			checkMasks(t, v, tokens, schema, rng)
		}
	}
}

// Neither the shortcut for plain tokens nor a cache that keeps being emptied may change a mask.
func TestMasksAgreeWithSingleBytes(t *testing.T) {
	tokens, rng := awkwardTokens(), rand.New(rand.NewPCG(7, 8))
	roomy, cramped := newVocabulary(t, tokens), newVocabulary(t, tokens)
	cramped.cache.limit = 20 << 10
	for _, e := range examples(t) {
		for range 3 {
			m, other := newMatcher(t, roomy, e.schema), newMatcher(t, cramped, e.schema)
			ids, text, _ := generate(t, m, rng, 100)
			for _, next := range ids {
				want := allowedByBytes(roomy, tokens, m.state)
				if got := allowed(m.Mask()); !slices.Equal(got, want) || !slices.Equal(other.Mask(), m.Mask()) {
					t.Fatalf("%s\nwithin %q: got %v and %v, want %v", e.schema, text, got, allowed(other.Mask()), want)
				}
				m.Advance(next)
				other.Advance(next)
			}
		}
	}
	if kept, all := cramped.cache.bytes, roomy.cache.bytes; kept > all/10 {
		t.Errorf("the small cache holds %d bytes of %d", kept, all)
	}
}

func TestBadTextsAreRefused(t *testing.T) {
	v := newVocabulary(t, tokensWith())
	for schema, texts := range map[string][]string{
		`true`: {
			``, `01`, `1.`, `-`, `1e`, `1e100`, `+1`, `[1,]`, `{"a"}`, `[] `, `  1`, "[\n\n]", `[1 ,2]`, "[\n" + strings.Repeat(" ", maxIndent+1) + "]",
			strings.Repeat("1", maxWholeDigits+1), "0." + strings.Repeat("1", maxFractionDigits+1),
			"\"\n\"", `"\x"`, `"\u12"`, `"\ud83d"`, `"\ude00"`, `"\ud83d\u0041"`,
			"\"\xc0\x80\"", "\"\xe0\x9f\xbf\"", "\"\xf0\x8f\xbf\xbf\"", "\"\xed\xa0\x80\"", "\"\xf4\x90\x80\x80\"", "\"\x80\"", "\"\xc3\"", "\"\xff\"",
		},
		`{"properties":{"a":{"type":"null"}},"additionalProperties":true}`: {`{"a":1}`, `{"\u0061":1}`, `{"b":1,"a":1}`},
		`{"properties":{"a":true}}`:                                        {`{"b":1}`, `{"a":1,"a":1}`, `1`},
		`{"uniqueItems":true,"items":{"enum":["a",1,1.0]}}`:                {`["a","a"]`, `[1,"a",1]`, `[1,1.0]`, `[1.0,1]`},
		`{"not":{"pattern":"(?i)\\d|\\s|i$"}}`:                             {`"٣"`, `"\u00a0"`, `"ı"`}, // which Python's re would match
		`{"not":{"pattern":"^a$"}}`:                                        {`"a\n"`},
		`{"not":{"pattern":"\\w"}}`:                                        {`"é"`},
		`{"type":"string","nullable":true}`:                                {`null`},
		`{"type":"number","exclusiveMaximum":1}`:                           {`1`, `0.99999999999999999`},
		`{"type":"string","pattern":"^\\S.$"}`:                             {"\"\u00a0a\"", `"a\r"`},
		`{"type":"string","pattern":"^\\u00e9$"}`:                          {`"u00e9"`},
	} {
		for _, text := range texts {
			if accepts(newMatcher(t, v, schema), text) {
				t.Errorf("%s accepts %q", schema, text)
			}
		}
	}
}

func TestNumberBoundsAndMultiplesAreExact(t *testing.T) {
	v, rng := newVocabulary(t, tokensWith()), rand.New(rand.NewPCG(9, 10))
	number := func() string {
		n := []float64{0, 1, 9, 10, 11, 99, 100, 101, 105, 150, 999, 1000, 1234}[rng.IntN(13)]
		if n > 0 && rng.IntN(2) == 0 {
			n = -n
		}
		return strconv.FormatFloat(n/[]float64{1, 1, 10, 100, 1000}[rng.IntN(5)], 'f', -1, 64)
	}
	for range 200 {
		schema := `{"type":"` + []string{"integer", "number"}[rng.IntN(2)] + `"`
		for _, keyword := range []string{"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"} {
			if rng.IntN(5) < 2 {
				schema += fmt.Sprintf(",%q:%s", keyword, number())
			}
		}
		if rng.IntN(2) == 0 {
			schema += `,"multipleOf":` + []string{"1", "3", "50", "20", "1e3", "0.01", "0.25", "1.5", "0.037"}[rng.IntN(9)]
		}
		schema += "}"
		m, err := v.NewMatcher(t.Context(), schema)
		validate := validator(schema)
		for range 60 {
			if text := number(); (err == nil && accepts(m, text)) != (validate(text) == nil) {
				t.Fatalf("%s (%v) is wrong about %s", schema, err, text)
			}
		}
		for i := 0; i < 5 && err == nil; i++ {
			_, text, _ := generate(t, m, rng, 100)
			checkOutput(t, validate, schema, text)
		}
	}
}

func TestFormatsAreValid(t *testing.T) {
	v, rng := newVocabulary(t, awkwardTokens()), rand.New(rand.NewPCG(19, 20))
	for format, usual := range map[string]string{
		"ipv6": "2001:db8::1", "hostname": "www.example.org", "uri-reference": "../a/b?c=d#e", "iri": "https://example.org/a", "iri-reference": "#a",
		"uri-template": "/users/{id}", "json-pointer": "/a~1b/0", "relative-json-pointer": "1/a", "regex": `^(a|b)+[0-9]{3}\\.$`,
		"semver": "1.2.3-rc.1", "period": "2020-01-01T00:00:00Z/P1D",
	} {
		schema := `{"type":"string","format":"` + format + `"}`
		m, validate := newMatcher(t, v, schema), validator(schema)
		if !accepts(m, `"`+usual+`"`) {
			t.Errorf("%s refuses %s", format, usual)
		}
		for range 100 {
			_, text, _ := generate(t, m, rng, 20000)
			checkOutput(t, validate, schema, text)
		}
	}
}

func TestDatesFollowTheCalendar(t *testing.T) {
	dates, err := compileFormat("date")
	if err != nil {
		t.Fatal(err)
	}
	for _, year := range []int{1, 4, 100, 400, 1900, 1996, 2000, 2023, 2024, 2100, 9999} {
		for monthDay := range 1400 {
			text := fmt.Sprintf("%04d-%02d-%02d", year, monthDay/100, monthDay%100)
			if _, err := time.Parse(time.DateOnly, text); dates.matches(text) != (err == nil) {
				t.Errorf("wrong about %s", text)
			}
		}
	}
}

// Without merging, there would be 2^200 readings.
func TestAmbiguityDoesNotMultiply(t *testing.T) {
	m := newMatcher(t, newVocabulary(t, tokensWith()), ambiguous)
	if !accepts(m, strings.Repeat("[", 200)+"null"+strings.Repeat(",1],true]", 100)) {
		t.Error("refused")
	}
}

// Read together, these patterns would reach a new state with nearly every token.
func TestAlternativePatternsDoNotMultiply(t *testing.T) {
	const letters = "etaoinshrd"
	var branches, words []string
	for _, a := range letters {
		for _, b := range letters {
			branches = append(branches, fmt.Sprintf(`{"type":"string","pattern":"^[^0]*%c[^0]*%c$"}`, a, b))
		}
	}
	rng := rand.New(rand.NewPCG(13, 14))
	for range 5000 {
		word := []byte(letters)
		rng.Shuffle(len(word), func(i, j int) { word[i], word[j] = word[j], word[i] })
		words = append(words, string(word))
	}
	v := newVocabulary(t, tokensWith(words...))
	m := newMatcher(t, v, `{"anyOf":[`+strings.Join(branches, ",")+`]}`)
	if wrong := accepts(m, `"xexty"`) || !accepts(m, `"xext"`); wrong || len(v.cache.states) > 3000 {
		t.Errorf("wrong: %v; made %d states", wrong, len(v.cache.states))
	}
}

func TestVocabularyWithoutContinuationBytes(t *testing.T) {
	tokens, rng := tokensWith("é"), rand.New(rand.NewPCG(11, 12))
	tokens[0xa0] = nil
	const schema = `{"const":"é你"}` // 你 ends in A0
	for range 20 {
		_, text, _ := generate(t, newMatcher(t, newVocabulary(t, tokens), schema), rng, 100)
		checkOutput(t, validator(schema), schema, text)
	}
}

func TestConcurrentMatchers(t *testing.T) {
	v, validate := newVocabulary(t, awkwardTokens()), validator(AnyObject)
	v.cache.limit = 100 << 10
	var wg sync.WaitGroup
	for seed := range uint64(4) {
		wg.Go(func() {
			_, text, _ := generate(t, newMatcher(t, v, AnyObject), rand.New(rand.NewPCG(seed, 0)), 20000)
			if err := validate(text); err != nil {
				t.Errorf("%q: %v", text, err)
			}
		})
	}
	wg.Wait()
}

func TestKnownStepsDoNotAllocate(t *testing.T) {
	v := newVocabulary(t, tokensWith())
	read := func() {
		m := newMatcher(t, v, AnyObject)
		for _, b := range []byte(`{"a": [1, "é"]}`) {
			m.Advance(int32(b))
		}
	}
	if n := testing.AllocsPerRun(5, read); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
