package schedule

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// script is a rig whose requests are letters, and whose plans are checked one by one.
type script struct{ *rig }

// add queues a request. Each digit of the prompt is a token, and spaces set its pages apart for the reader.
func (s script) add(name byte, priority int, prompt string, maxTokens int) {
	var tokens []int32
	for _, digit := range strings.ReplaceAll(prompt, " ", "") {
		tokens = append(tokens, digit-'0')
	}
	s.Add(uint64(name), plain(priority, tokens, maxTokens))
}

// expect runs and commits a pass for each plan. In a plan, "a0-4" is a span of request a from position 0 up to 4.
func (s script) expect(plans ...string) {
	s.t.Helper()
	for _, want := range plans {
		s.tick()
		var spans []string
		for _, span := range s.inFlight.Spans {
			i := slices.IndexFunc(s.running, func(q *sequence) bool {
				return len(q.table.pages[0]) > 0 && &q.table.pages[0][0] == &span.Pages[0][0]
			})
			spans = append(spans, fmt.Sprintf("%c%d-%d", rune(s.running[i].key), span.Position, span.Position+span.Count))
		}
		if got := strings.Join(spans, " "); got != want {
			s.t.Fatalf("got the plan %q, want %q", got, want)
		}
		s.land()
	}
}

// ask runs a prompt alone, to one pick.
func (s script) ask(prompt string, plans ...string) {
	s.t.Helper()
	clear(s.ends) // so that the name is free again
	s.add('a', 0, prompt, 1)
	s.expect(plans...)
}

func TestTheNewestIsPreemptedAndResumesFirst(t *testing.T) {
	s := script{newRig(t, Limits{Sequences: 3, Rows: 64, Groups: fullCache(4)})}
	s.add('a', 0, "1111", 3)
	s.add('b', 0, "2222", 3)
	s.add('c', 0, "3333", 3)
	s.add('d', 0, "4", 1)
	s.expect(
		"a0-4 b0-4 c0-4",
		"a4-5 b4-5", // a takes the last page, and b takes that of c
		"a5-6 b5-6",
		"c0-5 d0-1", // c computes its prompt and its one pick again, ahead of d
		"c5-6",
	)
}

func TestTheLowestPriorityIsPreemptedThoughItIsTheOldest(t *testing.T) {
	s := script{newRig(t, Limits{Sequences: 2, Rows: 64, Groups: fullCache(16), Reserve: 16})}
	s.add('a', 0, "1111 1", 3)
	s.expect("a0-5")
	s.add('b', 1, "2", 4)
	s.expect("b0-1 a5-6")
	s.add('c', 2, "3", 1)
	s.expect(
		"c0-1 b1-2",
		"b2-3 a4-7", // the prefix cache kept the first page of a
		"b3-4",
	)
}

func TestTheLeastRecentlyUsedPrefixIsEvicted(t *testing.T) {
	s := script{newRig(t, Limits{Sequences: 1, Rows: 64, Groups: fullCache(3), Reserve: 3})}
	s.ask("1111 0", "a0-5")
	s.ask("2222 0", "a0-5")
	s.ask("1111 0", "a4-5")
	s.ask("3333 0", "a0-5") // evicts 2222
	s.ask("1111 0", "a4-5")
	s.ask("2222 0", "a0-5")
}

func TestAPrefixIsEvictedFromItsEnd(t *testing.T) {
	s := script{newRig(t, Limits{Sequences: 1, Rows: 64, Groups: fullCache(4), Reserve: 4})}
	s.ask("1111 2222 3333 0", "a0-13")
	s.ask("4444 0", "a0-5") // evicts 3333
	s.ask("1111 2222 3333 0", "a8-13")
}

func TestAHitNeedsOnlyTheWindowBeforeItsEnd(t *testing.T) {
	groups := []CacheGroup{{Pages: 32}, {Window: 5, Pages: 3}}
	s := script{newRig(t, Limits{Sequences: 1, Rows: 4, Groups: groups, Reserve: 32})}
	// The window group is left with 3333 and 4444, and the full group with everything.
	s.ask("1111 2222 3333 4444 0", "a0-4", "a4-8", "a8-12", "a12-16", "a16-17")
	s.ask("1111 2222 3333 4444 5", "a16-17")
	s.ask("1111 2222 3333 5", "a12-13")
	s.ask("1111 2222 5", "a0-4", "a4-8", "a8-9")
}

func TestAWindowKeepsWhatLaterPromptsAreLikelyToWant(t *testing.T) {
	groups := []CacheGroup{{Pages: 99}, {Window: 5, Pages: 99}}
	s := script{newRig(t, Limits{Sequences: 1, Rows: 64, Groups: groups, Reserve: 50})}
	ask := func(prompt, firstPlan string) {
		t.Helper()
		clear(s.ends)
		s.add('a', 0, prompt, 20) // the window leaves the whole prompt behind
		s.expect(firstPlan)
		s.drain()
	}
	ask("1111 2222 3333 3333 0", "a0-17")
	ask("1111 2222 3333 3333 0", "a16-17")
	ask("1111 2222 4444 4444 0", "a0-17") // shows where prompts part ways
	ask("1111 2222 5555 5555 0", "a8-17")
	ask("1111 2222 6666 6666 0", "a8-17")
}

func TestAChunkShrinksToTheWindowPagesAndPreemptsNone(t *testing.T) {
	groups := []CacheGroup{{Pages: 32}, {Window: 5, Pages: 6}}
	s := script{newRig(t, Limits{Sequences: 2, Rows: 64, Groups: groups})}
	s.add('b', 0, "9999", 4)
	s.expect("b0-4")
	s.add('a', 1, "1111 2222 3333 4444 5555 6666 7777", 1)
	s.expect(
		"a0-16 b4-5", // of the five pages that are left, a spares one
		"a16-24 b5-6",
		"a24-28 b6-7",
	)
}

func TestALongSequenceHoldsLittleMoreThanItsWindow(t *testing.T) {
	const window, prompt, picks, rows = 64, 1000, 1000, 32
	groups := []CacheGroup{{Pages: 1000}, {Window: window, Pages: 1000}}
	r := newRig(t, Limits{Sequences: 1, Rows: rows, Groups: groups, Reserve: 500})
	r.Add(0, plain(0, make([]int32, prompt), picks))
	pool := &r.cache.groups[1].pool
	for r.Busy() {
		r.tick()
		held := (pool.limit - pool.available()) * pageSize
		if decoding := r.rows > prompt; decoding && held > window*12/10 {
			t.Fatalf("after %d rows, a window of %d holds %d positions", r.rows, window, held)
		}
	}
	// The prefix cache keeps one more window, the last of the prompt.
	if touched := len(pool.all) * pageSize; r.rows != prompt+picks-1 || touched > 2*window+pageSize {
		t.Fatalf("%d rows touched %d positions", r.rows, touched)
	}
}

func TestStatsTellOfTheFullestGroup(t *testing.T) {
	groups := []CacheGroup{{Pages: 10}, {Window: 2, Pages: 4}}
	r := newRig(t, Limits{Sequences: 1, Rows: 4, Groups: groups})
	r.Add(0, plain(0, []int32{1, 2}, 30))
	for _, want := range []struct{ rows, inUse, pages int }{{2, 1, 4}, {26, 7, 10}} {
		for r.rows < want.rows {
			r.tick()
		}
		if got := r.Stats(); got.PagesInUse != want.inUse || got.Pages != want.pages {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}

func TestAPageThatLeftAWindowIsFoundUntilItIsOverwritten(t *testing.T) {
	groups := []CacheGroup{{Pages: 99}, {Window: 5, Pages: 99}}
	s := script{newRig(t, Limits{Sequences: 2, Rows: 16, Groups: groups, Reserve: 50})}
	// Two questions about one document. The window of a has left 3333 by the time that b starts.
	s.add('a', 0, "1111 2222 3333 4444 0", 1)
	s.add('b', 0, "1111 2222 3333 5555 0", 1)
	s.expect("a0-16", "a16-17 b12-17")
	if touched := len(s.cache.groups[1].all); touched != 5 {
		t.Errorf("touched %d pages of the window group, want the 5 that a and b held at once", touched)
	}
}
