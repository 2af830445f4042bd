package grammar

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"
)

// checkCompileCost holds compiling to a bound on the memory that it allocates, which
// follows its time closely and does not depend on the machine's load.
func checkCompileCost(t *testing.T, schema string) error {
	t.Helper()
	const most = 500 << 20
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := compile(t.Context(), schema)
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > most {
		t.Errorf("%.100s: allocated %d MiB", schema, allocated>>20)
	}
	return err
}

// chain defines d/0 to d/n, each but the last as format with the next in place of @.
func chain(n int, format string) string {
	var links []string
	for i := range n {
		links = append(links, fmt.Sprintf(`"%d":`, i)+strings.ReplaceAll(format, "@", fmt.Sprintf(`{"$ref":"#/d/%d"}`, i+1)))
	}
	return fmt.Sprintf(`"d":{%s,"%d":{"type":"null"}}`, strings.Join(links, ","), n)
}

func anyOf(n int, format string) string { return `{"anyOf":[` + list(n, format) + `]}` }

func TestCostlySchemasAreRefused(t *testing.T) {
	if testing.Short() {
		t.Skip("each schema takes the whole budget")
	}
	doubled := `"allOf":[` + strings.Repeat(`{"anyOf":[{},{}]},`, 40) + `true]`
	for _, schema := range []string{
		anyOf(100, `{"pattern":"(?i)%d[`+strings.Repeat("B-\U0001e942", 250)+`]"}`),
		anyOf(100, `{"pattern":"(?i)%d[`+strings.Repeat(`B-\\x{1e942}`, 100)+`]"}`),
		anyOf(100, `{"pattern":"%d[`+strings.Repeat(`\\pL`, 90)+`]"}`),
		anyOf(100, `{"pattern":"%d(`+strings.Repeat("a", 1900)+`){1000}"}`),
		anyOf(3000, `{"type":"array","minItems":4%d}`),
		`{"enum":[` + list(20000, "%de-999") + `],"multipleOf":1e-999,` + doubled + `}`,
		`{"type":"integer","multipleOf":999983}`,
		`{"patternProperties":{` + list(100, `"a%d":true`) + `}}`,
		`{"dependencies":{` + list(5000, `"a%d":["b"]`) + `}}`,
		`{"oneOf":[` + list(300, `{"required":["a%d","b%[1]d"]}`) + `]}`,
		`{"not":{"$ref":"#/d/0"},` + chain(3000, `{"allOf":[@,@]}`) + `}`,
		`{"allOf":[` + list(5000, `{"$ref":"#z","a":%d}`) + `],"last":{"$anchor":"z"}}`,
	} {
		if err := checkCompileCost(t, schema); err == nil || !strings.Contains(err.Error(), "too complex") {
			t.Errorf("%.100s: got %v", schema, err)
		}
	}
}

// watchedContext calls a function whenever it is asked whether it has ended.
type watchedContext struct {
	context.Context
	asked func()
}

func (c watchedContext) Err() error {
	c.asked()
	return c.Context.Err()
}

func TestCompilingHoldsNoLockAndStopsWithItsContext(t *testing.T) {
	v, schema := newVocabulary(t, tokensWith()), `{"properties":{`+list(2000, `"field%d":{"type":"string"}`)+`}}`
	neighbour := newMatcher(t, v, AnyObject)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	checks := 0
	watched := watchedContext{ctx, func() {
		neighbour.Mask() // which would never return if the lock were held
		if checks++; checks == 3 {
			cancel()
		}
	}}
	if _, err := v.NewMatcher(watched, schema); !errors.Is(err, context.Canceled) || checks > 8 {
		t.Errorf("got %v after %d checks", err, checks)
	}
	newMatcher(t, v, schema) // the cancellation is not remembered as a refusal
}

// spending picks tokens at random for the outputs of one request, and returns what it
// has used after each. It ends early if the request gives up.
func spending(t *testing.T, v *Vocabulary, schema string, outputs, tokens int) (used []int, gaveUp bool) {
	t.Helper()
	m, rng, allowance := newMatcher(t, v, schema), rand.New(rand.NewPCG(23, 24)), new(Allowance)
	all := make([]Output, outputs)
	for i := range all {
		all[i] = Output{Matcher: m, Allowance: allowance}
	}
	for i := range outputs * tokens {
		o := &all[i%outputs]
		mask := o.Mask()
		if used = append(used, allowance.used); mask == nil {
			if all[(i+1)%outputs].Mask() != nil {
				t.Errorf("%.60s: one output went on without the others", schema)
			}
			return used, true
		}
		choices := allowed(mask)
		o.Advance(choices[rng.IntN(len(choices))])
	}
	return used, false
}

// Ranks have different caches, and must all give up at the same token.
func TestSpendingDoesNotDependOnTheCache(t *testing.T) {
	tokens := awkwardTokens()
	warm, cramped := newVocabulary(t, tokens), newVocabulary(t, tokens)
	cramped.cache.limit = 20 << 10
	for _, e := range examples(t) {
		first, _ := spending(t, warm, e.schema, 2, 30)
		for _, v := range []*Vocabulary{warm, cramped} {
			if again, gaveUp := spending(t, v, e.schema, 2, 30); gaveUp || fmt.Sprint(again) != fmt.Sprint(first) {
				t.Fatalf("%s\nused %v and then %v", e.schema, first, again)
			}
		}
	}
}

// How often a mask is asked for depends on what else is in the batch.
func TestAskingAgainCostsNothing(t *testing.T) {
	o := Output{Matcher: newMatcher(t, newVocabulary(t, awkwardTokens()), AnyObject), Allowance: new(Allowance)}
	for _, b := range []byte(`{"a":1,"ab":2}`) {
		o.Mask()
		once := o.Allowance.used
		if o.Mask(); o.Allowance.used != once {
			t.Fatalf("before %q: used %d ticks, and then %d", b, once, o.Allowance.used)
		}
		o.Advance(int32(b))
	}
}

func TestCostlyMasksEndTheirRequestAlone(t *testing.T) {
	if testing.Short() {
		t.Skip("each schema takes the whole allowance")
	}
	v := newVocabulary(t, awkwardTokens())
	for _, schema := range []string{
		anyOf(1000, `{"type":"array","minItems":4%03d,"items":{"type":"integer"}}`),
		anyOf(3000, `{"type":"string","minLength":4%04d}`),
	} {
		cold, gaveUp := spending(t, v, schema, 8, 300)
		if last := cold[len(cold)-1]; !gaveUp || last > 2*maxRequestTicks+maxMaskTicks {
			t.Errorf("%.60s: used %d ticks on %d tokens", schema, last, len(cold))
		}
		if warm, _ := spending(t, v, schema, 8, 300); len(warm) != len(cold) {
			t.Errorf("%.60s: gave up after %d tokens, and then after %d", schema, len(cold), len(warm))
		}
		if _, gaveUp := spending(t, v, AnyObject, 8, 100); gaveUp {
			t.Error("the next request gave up too")
		}
	}
}

// Here one byte would start half a million readings.
func TestOneCostlyByteEndsItsRequest(t *testing.T) {
	schema := `{"items":` + anyOf(500, `{"type":"array","maxItems":%d}`) + `,"allOf":[` + anyOf(1000, `{"type":"array","minItems":%d}`) + `]}`
	o := Output{Matcher: newMatcher(t, newVocabulary(t, tokensWith()), schema), Allowance: new(Allowance)}
	if !o.Advance('[') || o.Mask() != nil {
		t.Error("it did not give up at the second bracket")
	}
}

func TestLongAnswersStayWithinTheAllowance(t *testing.T) {
	if testing.Short() {
		t.Skip("it needs a large vocabulary")
	}
	v := newVocabulary(t, largeTokens())
	for _, schema := range []string{
		`{"type":"array","minItems":500,"items":{"properties":{"a":{"type":"string","maxLength":100},"b":{"format":"date"}},"required":["a","b"]}}`,
		`{"type":"string","pattern":"^[\\pL ]+$","minLength":100,"maxLength":9000}`,
		`{"type":"string","pattern":"^[a-z ]{900,1000}$"}`,
		`{"properties":{` + list(500, `"field%d":{"type":"number"}`) + `},"minProperties":400}`,
	} {
		if used, gaveUp := spending(t, v, schema, 2, 1000); gaveUp {
			t.Errorf("%.60s: gave up after %d tokens", schema, len(used))
		}
	}
}
