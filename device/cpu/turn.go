package cpu

import (
	"time"
	_ "unsafe" // for linkname

	"lockstep/internal/spin"
)

// turn is a goroutine's time on its thread. Go preempts one that has run for 10 ms, and wakes
// another thread to look for it. That thread displaces a busy one, and often takes the
// goroutine to a core that is computing already. A turn that is renewed in time never ends so.
type turn struct {
	kept  bool // other goroutines have threads left
	began time.Duration
}

func (t *turn) renew() {
	if now := spin.Now(); t.kept && now-t.began > 2*time.Millisecond {
		t.began = now
		goyield()
	}
}

// goyield is runtime.Gosched without the waking. The runtime keeps it for such use.
// Without it, one stream of SmolLM2-135M on two cores is 5 to 10% slower (scripts/bench --rows decode).
//
//go:linkname goyield runtime.goyield
func goyield()
