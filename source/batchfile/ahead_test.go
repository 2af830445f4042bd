package batchfile

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"lockstep/runner"
)

// nested is a shuffled job whose prompts are a system prompt, then a document, then a
// question, with some short prompts among them. An id is "SYSTEM/DOCUMENT/QUESTION".
func nested(t *testing.T, rng *rand.Rand, systems, documents, questions int) Options {
	var lines []string
	for i := range systems * documents * questions {
		s, d, q := i%systems, i/systems%documents, i/systems/documents
		prompt := strings.Repeat(fmt.Sprint("system ", s), 20) + strings.Repeat(fmt.Sprint(" document ", d), 5) + fmt.Sprint("? ", q)
		if lines = append(lines, requestLine(fmt.Sprintf("%d/%d/%d", s, d, q), prompt)); i%7 == 0 {
			lines = append(lines, requestLine(fmt.Sprint("short", i), "hi"))
		}
	}
	rng.Shuffle(len(lines), func(i, j int) { lines[i], lines[j] = lines[j], lines[i] })
	return newJob(t, lines...)
}

// computed is how often a cache with room for one prefix, of that many parts of an id, would compute one.
func computed(ids []string, parts int) int {
	var prefixes []string
	for _, id := range ids {
		if !strings.HasPrefix(id, "short") {
			prefixes = append(prefixes, strings.Join(strings.Split(id, "/")[:parts], "/"))
		}
	}
	return len(slices.Compact(prefixes))
}

func TestSharedPrefixesRunTogether(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 5 {
		systems, documents := 1+rng.IntN(5), 1+rng.IntN(12)
		o := nested(t, rng, systems, documents, 1+rng.IntN(5))
		ran := run(t, o, jobA, all)
		equal(t, "system prompts computed", computed(ran, 1), systems)
		equal(t, "documents computed", computed(ran, 2), systems*documents)
		want := read(t, o.Output)
		for i, l := range parseOutput(t, want) {
			equal(t, "line", l.Lockstep.Line, i+1)
		}

		o.Overwrite = true
		before := run(t, o, jobA, 1+rng.IntN(len(ran)-1))
		o.Overwrite = false
		after := run(t, o, jobA, all)
		equal(t, "run in two attempts", slices.Sorted(slices.Values(slices.Concat(before, after))), slices.Sorted(slices.Values(ran)))
		wantOnlyOutput(t, o, want)
	}
}

func TestTheFirstRequestDoesNotWaitForTheLookAhead(t *testing.T) {
	f := open(t, newJob(t, requests("a="+strings.Repeat("a", 200), "b="+strings.Repeat("b", 200), "c="+strings.Repeat("a", 200))...))
	for _, want := range []struct {
		ids  string
		read int
	}{{"a", 1}, {"cb", 3}} {
		subtasks, err := f.Fetch(t.Context(), 2)
		must(t, err)
		ids := ""
		for _, s := range subtasks {
			ids += s.ID
		}
		equal(t, "fetched", ids, want.ids)
		equal(t, "lines read", f.cursor, want.read)
	}
}

func TestRequeuedRequestsJoinTheLookAhead(t *testing.T) {
	rng := rand.New(rand.NewPCG(5, 6))
	o := nested(t, rng, 3, 4, 5)
	f := open(t, o)
	crashed := map[string]bool{}
	for {
		subtasks, err := f.Fetch(t.Context(), 1+rng.IntN(8))
		if errors.Is(err, io.EOF) {
			break
		}
		must(t, err)
		for _, s := range subtasks {
			if !crashed[s.ID] && rng.IntN(3) == 0 {
				crashed[s.ID] = true
				must(t, f.Requeue([]runner.Subtask{s}))
			} else {
				must(t, f.Report([]runner.Result{answer(s, jobA)}))
			}
		}
	}
	must(t, errors.Join(f.Finish(t.Context()), f.Close()))
	wantOnlyOutput(t, o, unbroken(t, o, jobA))
}
