package collbench

import (
	"bytes"
	"errors"
	"fmt"

	"lockstep/collective"
	"lockstep/device"
)

// workload is one collective, with the work that a real caller does around it.
type workload struct {
	call  func()
	check func() error // the result of the last call
	wait  func()       // for the calls so far; nil if they are done when they return
}

func (w workload) settle() {
	if w.wait != nil {
		w.wait()
	}
}

// workloads makes the workload of an op on n elements.
type workloads func(g collective.Group, op string, n int) (workload, error)

func newWorkload(g collective.Group, op string, n int) (workload, error) {
	switch op {
	case "barrier":
		return workload{call: g.Barrier, check: g.Err}, nil
	case "broadcast":
		root := g.Size() - 1
		return private(g, n,
			func(t device.Tensor) { g.Broadcast(t, root) },
			func(turn, i int) float32 { return value(root, turn, i) })
	case "allreduce":
		return private(g, n, g.AllReduce, func(turn, i int) (sum float32) {
			for r := range g.Size() {
				sum += value(r, turn, i)
			}
			return sum
		})
	}
	return gather(g, n)
}

// period is the number of elements after which a rank's values repeat. Their
// source then stays in cache, so that rewriting a tensor costs only the stores.
const period = 2048

// value is element i of a rank's part. It differs between turns 0 and 1, which
// alternate, so that a result left over from the call before is wrong.
func value(rank, turn, i int) float32 { return float32(1 + i%period + 3*rank + 7*turn) }

// source is one period of a rank's values, for each turn.
type source [2][]byte

func newSource(rank int) (s source) {
	for turn := range s {
		values := make([]float32, period)
		for i := range values {
			values[i] = value(rank, turn, i)
		}
		s[turn] = device.Raw(values)
	}
	return s
}

func (s *source) fill(dst []byte, turn int) {
	for len(dst) > 0 {
		dst = dst[copy(dst, s[turn]):]
	}
}

func (s *source) matches(data []byte, turn int) bool {
	for len(data) > 0 {
		n := min(len(data), len(s[turn]))
		if !bytes.Equal(data[:n], s[turn][:n]) {
			return false
		}
		data = data[n:]
	}
	return true
}

func alloc(g collective.Group, n int, use collective.Use) (device.Tensor, error) {
	t, err := g.Alloc(device.Dense(device.F32, 1, n), use)
	if _, onHost := t.Mem.(device.HostMemory); err == nil && !onHost {
		err = errors.New("this group's tensors are not in host memory")
	}
	return t, err
}

func private(g collective.Group, n int, op func(device.Tensor), want func(turn, i int) float32) (workload, error) {
	t, err := alloc(g, n, collective.Private)
	if err != nil {
		return workload{}, err
	}
	src, data, turn := newSource(g.Rank()), t.Row(0), 0
	return workload{
		call: func() {
			turn ^= 1
			src.fill(data, turn)
			op(t)
		},
		check: func() error {
			var wanted [period]float32
			for i := range wanted {
				wanted[i] = want(turn, i)
			}
			for i, got := range device.View[float32](data) {
				if got != wanted[i%period] {
					return fmt.Errorf("wrong result: element %d is %v, not %v", i, got, wanted[i%period])
				}
			}
			return nil
		},
	}, nil
}

// gather compares every element after every call. Where ranks share one copy,
// that reading is what moves the data between their caches.
func gather(g collective.Group, n int) (workload, error) {
	var tensors [2]device.Tensor // used by turns, since a result is read-only until the next call
	var parts [2][][]byte
	counts, sources := make([]int, g.Size()), make([]source, g.Size())
	for r := range counts {
		counts[r], sources[r] = n*(r+1)/g.Size()-n*r/g.Size(), newSource(r)
	}
	for i := range tensors {
		var err error
		if tensors[i], err = alloc(g, n, collective.Gathered); err != nil {
			return workload{}, err
		}
		for r, count := range counts {
			first := n * r / g.Size()
			parts[i] = append(parts[i], tensors[i].ColRange(first, first+count).Row(0))
		}
	}
	calls, me := 0, g.Rank()
	var wrong error
	call := func() {
		i, turn := calls%2, calls/2%2
		calls++
		sources[me].fill(parts[i][me], turn)
		g.AllGather(tensors[i], counts)
		for r, part := range parts[i] {
			if !sources[r].matches(part, turn) && wrong == nil {
				wrong = fmt.Errorf("wrong result: rank %d's columns are not what it wrote", r)
			}
		}
	}
	call() // the warm-up reaches only one of the tensors
	return workload{call: call, check: func() error { return wrong }}, nil
}
