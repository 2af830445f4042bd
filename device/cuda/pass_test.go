//go:build cuda

package cuda

import (
	"errors"
	"slices"
	"testing"

	"lockstep/device"
)

// decoding is a batch of n sequences that each have one row and a draw.
func decoding(n int) *device.Batch {
	b := &device.Batch{Tokens: make([]int32, n)}
	for i := range n {
		b.Spans = append(b.Spans, device.Span{Row: i, Count: 1, Pages: device.PageTable{[]int32{int32(i)}}})
		b.Draws = append(b.Draws, device.Draw{Row: i})
	}
	return b
}

// copier is a pass that copies src to dst, and notes the rows of each call.
type copier struct {
	d        *Device
	dst, src device.Tensor
	calls    []int
}

func newCopier(t *testing.T, d *Device) *copier {
	s := device.Dense(device.F32, 1, 1)
	return &copier{d: d, dst: alloc(t, d, s), src: alloc(t, d, s)}
}

func (c *copier) ops(rows, _ int) {
	c.calls = append(c.calls, rows)
	c.d.Copy(c.dst, c.src)
}

func TestBucketsRunThenRecordThenReplay(t *testing.T) {
	d := open(t, Options{MaxRows: 64, MaxDraws: 13, MaxContext: 16})
	c := newCopier(t, d)
	ops, value := c.ops, int32(0)
	expect := func(why string, b *device.Batch, calls ...int) {
		t.Helper()
		c.calls, value = nil, value+1
		d.Write(c.src, device.Raw([]int32{value}))
		d.Stage(b)
		d.Pass(ops)
		if got := device.View[int32](download(t, d, c.dst))[0]; got != value || !slices.Equal(c.calls, calls) {
			t.Fatalf("%s: copied %d with calls %v, want %d with %v", why, got, c.calls, value, calls)
		}
	}
	expect("first of a bucket", decoding(5), 8)
	expect("second of a bucket", decoding(8), 8)
	expect("replay", decoding(6))
	expect("a bucket cut to the limits", decoding(9), 13)
	expect("replay after another bucket", decoding(7))

	undrawn := decoding(6)
	undrawn.Draws = undrawn.Draws[1:]
	for range 3 {
		expect("a row without a draw", undrawn, 6)
	}

	d.ReleaseGraphs()
	expect("released", decoding(6), 8)
	expect("recorded anew", decoding(6), 8)
	ops = func(rows, draws int) { c.ops(-rows, draws) }
	expect("other ops", decoding(6), -8)
}

func TestAnEagerDeviceRecordsNothing(t *testing.T) {
	d := open(t, Options{MaxRows: 64, MaxDraws: 13, MaxContext: 16, Eager: true})
	c := newCopier(t, d)
	ops := c.ops
	for range 3 {
		d.Stage(decoding(5))
		d.Pass(ops)
	}
	if !slices.Equal(c.calls, []int{8, 8, 8}) || d.passes.graphs[passKind{bucket: 8}] != nil {
		t.Errorf("got calls %v and graphs %v", c.calls, d.passes.graphs)
	}
}

func TestBucketsAreFewAndTight(t *testing.T) {
	seen := map[int]bool{}
	for rows := 1; rows <= 1024; rows++ {
		bucket := bucketOf(rows)
		if bucket < rows || bucket-rows > max(7, rows/8) || bucketOf(bucket) != bucket {
			t.Fatalf("%d rows go in a bucket of %d", rows, bucket)
		}
		seen[bucket] = true
	}
	if len(seen) > 48 {
		t.Fatalf("%d buckets", len(seen))
	}
}

var errPeer = errors.New("rank 1 is gone")

func TestPassThatFailsWhileRecordedNeverRuns(t *testing.T) {
	for _, release := range []bool{false, true} {
		d := open(t, Options{})
		c := newCopier(t, d)
		var failure error
		d.Watch(func() error { return failure })
		ops := func(rows, draws int) {
			if c.ops(rows, draws); len(c.calls) == 2 {
				if failure = errPeer; release {
					d.ReleaseGraphs()
					c.ops(rows, draws)
				}
			}
		}
		for value := range int32(2) {
			d.Write(c.src, device.Raw([]int32{value + 1}))
			d.Stage(decoding(1))
			d.Pass(ops)
		}
		if err := device.Sync(d); !errors.Is(err, errPeer) {
			t.Fatalf("got %v, want %v", err, errPeer)
		}
		d.err, d.watch = nil, nil
		if got := device.View[int32](download(t, d, c.dst))[0]; got != 1 {
			t.Fatalf("the failed pass ran, and copied %d", got)
		}
	}
}
