package store

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

const benchGroup = 256 // tasks in a call

// benchmarks times a task's whole life, and the median claim behind queues of two depths.
func benchmarks(b *testing.B, fresh place) {
	b.Run("task", func(b *testing.B) {
		r := newRig(b, fresh(b))
		w := r.join("w")
		for b.Loop() {
			r.submit(noop, benchGroup, 0)
			r.report(w, nil, r.claim(w, benchGroup)...)
		}
		b.ReportMetric(float64(b.N*benchGroup)/b.Elapsed().Seconds(), "tasks/s")
	})
	for _, depth := range []int{1000, 1_000_000} {
		b.Run(fmt.Sprint("claim/queued=", depth), func(b *testing.B) {
			r := newRig(b, fresh(b))
			for range depth / 1000 {
				r.submit(noop, 1000, 0)
			}
			w := r.join("w")
			var times []time.Duration
			for b.Loop() {
				start := time.Now()
				leases := r.claim(w, 16)
				times = append(times, time.Since(start))
				r.report(w, nil, leases...)
				r.submit(noop, len(leases), 0)
			}
			slices.Sort(times)
			b.ReportMetric(float64(times[len(times)/2]), "ns/op")
		})
	}
}

func BenchmarkSQLite(b *testing.B) { benchmarks(b, inFolder) }
