package dispatch

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"lockstep/service/store"
	"lockstep/source/feed"
)

// pinOf is what a batch is pinned to by its first lease. It lists the settings rather than digesting
// them, so that WhyStuck can name the one that differs. A worker of 0.1.0 tells only of its files.
func pinOf(w feed.Profile) string {
	if len(w.Settings) == 0 {
		return w.Fingerprint
	}
	text, _ := json.Marshal(w.Settings) // of strings, in the order of their names
	return string(text)
}

// WhyStuck explains a batch that is pinned to settings which no worker has. For any other queue it is empty.
func WhyStuck(q store.Queue, fleet []Worker) string {
	other := slices.IndexFunc(fleet, func(w Worker) bool { return w.Runs(q.Runner) })
	if q.Queued == 0 || other < 0 || slices.ContainsFunc(fleet, func(w Worker) bool { return w.Takes(q) }) {
		return ""
	}
	return differences(q.Fingerprint, fleet[other].Profile) + "; start a worker like the one that began it, or cancel it"
}

func differences(pin string, w feed.Profile) string {
	var began map[string]string
	switch {
	case json.Unmarshal([]byte(pin), &began) != nil:
		return fmt.Sprintf("it began with other model files than worker %s has", w.ID)
	case len(w.Settings) == 0:
		return fmt.Sprintf("worker %s is too old to tell its settings", w.ID)
	}
	names := maps.Clone(w.Settings)
	maps.Copy(names, began)
	var was, now []string
	for _, name := range slices.Sorted(maps.Keys(names)) {
		if began[name] != w.Settings[name] {
			was = append(was, name+" "+cmp.Or(began[name], "unset"))
			now = append(now, name+" "+cmp.Or(w.Settings[name], "unset"))
		}
	}
	return fmt.Sprintf("it began with %s, and worker %s has %s", strings.Join(was, ", "), w.ID, strings.Join(now, ", "))
}

// logStuck tells of each batch once, as it becomes stuck. Only the keeper calls it.
func (d *Dispatcher) logStuck(queues []store.Queue, fleet []Worker) {
	stuck := map[string]bool{}
	for _, q := range queues {
		why := WhyStuck(q, fleet)
		if why == "" {
			continue
		}
		if !d.stuck[q.Batch] {
			d.options.Log.Warn("a batch waits, since no worker would give the same answers", "batch", q.Batch, "reason", why)
		}
		stuck[q.Batch] = true
	}
	d.stuck = stuck
}
