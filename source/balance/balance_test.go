package balance

import (
	"slices"
	"testing"
)

func TestDeal(t *testing.T) {
	for name, c := range map[string]struct {
		workers []*Load // held, slots and capacity
		scarce  bool
		work    int
		want    []int // the worker of each subtask
	}{
		"equals take turns":        {[]*Load{{0, 4, 8}, {0, 4, 8}}, false, 3, []int{0, 1, 0}},
		"the lighter catches up":   {[]*Load{{2, 4, 8}, {0, 4, 8}}, false, 3, []int{1, 1, 0}},
		"load is for each slot":    {[]*Load{{1, 1, 8}, {2, 4, 8}}, false, 3, []int{1, 1, 0}},
		"up to capacity":           {[]*Load{{0, 1, 2}, {0, 1, 1}}, false, 9, []int{0, 1, 0}},
		"up to slots, when scarce": {[]*Load{{0, 1, 2}, {0, 1, 2}}, true, 9, []int{0, 1}},
		"no workers":               {nil, false, 9, nil},
	} {
		var got []int
		Deal(c.workers, c.scarce, func(worker int) int {
			if len(got) == c.work {
				return 0
			}
			got = append(got, worker)
			return 1
		})
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
