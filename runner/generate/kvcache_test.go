package generate

import (
	"slices"
	"testing"
)

func TestMemoryIsDividedAmongCacheGroups(t *testing.T) {
	// As in Gemma 3, five layers have a window for each that has none. 600 bytes are 100 pages of each group.
	full := func(longest, most int) demand { return demand{pageBytes: 1, longest: longest, most: most} }
	window := func(longest, most int) demand {
		return demand{windowed: true, pageBytes: 5, longest: longest, most: most}
	}
	for name, c := range map[string]struct {
		demands []demand
		want    []int
	}{
		"only a full group":                   {[]demand{full(50, 9999)}, []int{600}},
		"only a window group":                 {[]demand{window(10, 9999)}, []int{120}},
		"no more than could be used":          {[]demand{full(20, 70), window(10, 30)}, []int{70, 30}},
		"equal if the longest fits":           {[]demand{full(80, 9999), window(10, 9999)}, []int{100, 100}},
		"windows give up what they can't use": {[]demand{full(80, 9999), window(10, 40)}, []int{400, 40}},
		"windows make room for the longest":   {[]demand{full(500, 9999), window(10, 9999)}, []int{500, 20}},
		"half stays if it cannot fit":         {[]demand{full(5000, 9999), window(10, 9999)}, []int{350, 50}},
		"windows keep one sequence":           {[]demand{full(5000, 9999), window(70, 9999)}, []int{250, 70}},
		"a window that is too long":           {[]demand{full(5000, 9999), window(900, 9999)}, []int{100, 100}},
	} {
		if got := dividePages(600, c.demands); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v pages, want %v", name, got, c.want)
		}
	}
}

func TestMemoryIsDividedBetweenSlotsAndPages(t *testing.T) {
	const slot, ordinary = 60, 40
	for name, c := range map[string]struct{ budget, longest, want int }{
		"each slot has an ordinary request's pages": {10_000, 4000, 100},
		"slots make room for the longest":           {10_000, 7000, 50},
		"unless too few would be left":              {10_000, 9500, 100},
		"a small budget gives up half":              {400, 280, 2},
		"there is always one":                       {61, 5000, 1},
	} {
		if got := affordSlots(c.budget, slot, ordinary, c.longest); got != c.want {
			t.Errorf("%s: got %d slots, want %d", name, got, c.want)
		}
	}
}

func TestSlotsLeaveRoomToRunAndForSnapshots(t *testing.T) {
	for most := 1; most <= 600; most++ {
		for slots := 1; slots <= mostSlots(most); slots++ {
			sequences, snapshots := divideSlots(slots, most)
			if sequences < 1 || sequences > most || snapshots < min(slots/2, 2) || slots == mostSlots(most) && sequences != most {
				t.Fatalf("%d slots for up to %d sequences run %d, with %d snapshots", slots, most, sequences, snapshots)
			}
		}
	}
}
