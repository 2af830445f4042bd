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
