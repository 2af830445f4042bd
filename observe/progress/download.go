package progress

import (
	"fmt"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/hashicorp/go-hclog"
)

// Downloads shows byte progress. Call update as often as is convenient, from any
// goroutine, with a total of 0 or less if that is unknown. Call stop after the
// last update, to erase the line.
func (d *Display) Downloads(log hclog.Logger) (update func(name string, done, total int64), stop func()) {
	type start struct {
		at   time.Time
		done int64 // a resumed download does not begin at 0
	}
	var mu sync.Mutex
	starts := map[string]start{}
	shown := time.Now()
	update = func(name string, done, total int64) {
		mu.Lock()
		defer mu.Unlock()
		now := time.Now()
		from, ok := starts[name]
		if !ok || done < from.done {
			from = start{now, done}
			starts[name] = from
		}
		switch {
		case done == total:
			delete(starts, name)
			d.draw("")
		case now.Sub(shown) >= d.interval:
			shown = now
			d.show(log, downloadStatus(name, done, total, perSecond(done-from.done, now.Sub(from.at))))
		}
	}
	return update, func() { d.draw("") }
}

func downloadStatus(name string, done, total, rate int64) string {
	size := func(n int64) string { return humanize.Bytes(uint64(max(n, 0))) }
	amount := size(done)
	if total > 0 {
		amount += fmt.Sprintf(" of %s (%d%%)", size(total), 100*done/total)
	}
	return fmt.Sprintf("downloading %s: %s, %s/s", name, amount, size(rate))
}
