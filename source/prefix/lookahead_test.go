package prefix

import (
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
)

func TestLookAheadIsBoundedAndStarvesNobody(t *testing.T) {
	for name, tc := range map[string]struct{ requests, size, most int }{
		"count": {4 * aheadRequests, 200, aheadRequests},
		"bytes": {200, 1 << 20, aheadBytes >> 20},
	} {
		t.Run(name, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(3, 4))
			var a LookAhead[int]
			taken, oldest := make([]bool, tc.requests+1), 0
			for added := 0; oldest < tc.requests; {
				if added < tc.requests && a.Wants() {
					// One group is so large that it could keep all others waiting.
					prompt := strings.Repeat(strconv.Itoa(max(rng.IntN(100)-90, 0)), fewestBytes) + strconv.Itoa(rng.Int())
					a.Add(added, tc.size, []byte(prompt))
					added++
					continue
				}
				if a.requests > tc.most {
					t.Fatalf("%d requests are held", a.requests)
				}
				next := a.Take()
				// The groups that are older than a request's each take one turn, and there are ten.
				if taken[next] || next >= oldest+10*tc.most {
					t.Fatalf("got %d while %d waits", next, oldest)
				}
				for taken[next] = true; taken[oldest]; {
					oldest++
				}
			}
			if a.requests != 0 || a.bytes != 0 {
				t.Errorf("%d requests of %d bytes are held at the end", a.requests, a.bytes)
			}
		})
	}
}
