//go:build cuda

package nccl_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"
	"time"

	"lockstep/collective"
	"lockstep/collective/collectivetest"
	"lockstep/device"
	"lockstep/device/cuda"
	"lockstep/device/nvidia/inventory"
	"lockstep/nccl"
	"lockstep/observe/collbench"
)

// These tests need a GPU, or the stand-in of scripts/standin-env. Their binary
// can be carried to a host with one GPU, which the ranks share.

// small is the device of a test that runs no model.
var small = cuda.Options{MaxRows: 8, MaxDraws: 8, MaxContext: 64}

// member is a Group with all that it stands on.
type member struct {
	*nccl.Group
	host collective.Group
	d    *cuda.Device
}

func (m member) Close() error { return errors.Join(m.Group.Close(), m.d.Close(), m.host.Close()) }

// open makes all of a member but its Group.
func open(ctx context.Context, group collective.Config, o cuda.Options) (m member, cfg nccl.Config, err error) {
	gpus, err := inventory.List()
	if err != nil {
		return m, cfg, err
	}
	if m.host, err = collective.Join(ctx, group); err != nil {
		return m, cfg, err
	}
	o.Ordinal = gpus[group.Rank%len(gpus)].Ordinal
	m.d, err = cuda.New(o)
	// NCCL reads its environment once, so this must hold for the largest group that the process may join.
	return m, nccl.Config{ShareGPU: len(gpus) < maxRanks}, errors.Join(err, os.Setenv("NCCL_SOCKET_IFNAME", "lo"))
}

const maxRanks = 3

func backend(hosts collectivetest.Hosts, o cuda.Options) collectivetest.Backend {
	return collectivetest.Backend{
		Join: func(ctx context.Context, job string, rank, size int) (collective.Group, error) {
			m, cfg, err := open(ctx, hosts.Config(job, rank, size), o)
			if err == nil {
				m.Group, err = nccl.Join(m.host, m.d, cfg)
			}
			return m, err
		},
		Write:     func(g collective.Group, t device.Tensor, data []byte) { g.(member).d.Write(t, data) },
		Read:      func(g collective.Group, t device.Tensor) []byte { return g.(member).read(t) },
		Processes: true, MaxRanks: maxRanks, AnySumOrder: true, MovesPadding: true,
	}
}

func (m member) read(t device.Tensor) []byte {
	data := make([]byte, t.Rows*t.Cols*t.Type.Size())
	m.d.Read(data, t)
	if err := device.Sync(m.d); err != nil {
		m.Abort(err)
	}
	return data
}

// fill writes value(row, col) all over an F32 view.
func (m member) fill(t device.Tensor, value func(row, col int) int) { m.d.Write(t, values(t, value)) }

// expect checks an F32 view against value(row, col).
func (m member) expect(what string, t device.Tensor, value func(row, col int) int) error {
	got := m.read(t)
	if err := m.Err(); err != nil || bytes.Equal(got, values(t, value)) {
		return err
	}
	return fmt.Errorf("wrong result of %s", what)
}

func values(t device.Tensor, value func(row, col int) int) []byte {
	all := make([]float32, t.Rows*t.Cols)
	for i := range all {
		all[i] = float32(value(i/t.Cols, i%t.Cols))
	}
	return device.Raw(all)
}

// onRanks runs body in a process for each letter of layout, which is its host. parent, which may be nil,
// runs beside them, and names those that will not finish.
func onRanks(t *testing.T, layout string, timeout time.Duration,
	parent func(*collectivetest.Processes) (except []int), body func(member, collectivetest.Child) error,
) {
	onDevices(t, small, layout, timeout, parent, body)
}

// onDevices is onRanks with a choice of device.
func onDevices(t *testing.T, o cuda.Options, layout string, timeout time.Duration,
	parent func(*collectivetest.Processes) (except []int), body func(member, collectivetest.Child) error,
) {
	size := len(layout)
	child, ok := collectivetest.AsChild()
	if !ok {
		p := collectivetest.Start(t, size)
		var except []int
		if parent != nil {
			except = parent(p)
		}
		p.Wait(except...)
		return
	}
	hosts := collectivetest.NewHosts(t, layout)
	hosts.StallTimeout = timeout
	err := backend(hosts, o).Rank(t.Context(), child.Job, child.Rank, size, func(g collective.Group) error { return body(g.(member), child) })
	if err != nil {
		t.Fatal(err)
	}
}

// The suite's groups of two are on one host, and those of three on two.
func TestConformance(t *testing.T) {
	collectivetest.Run(t, backend(collectivetest.NewHosts(t, "aab"), small))
}

func TestAGroupOfOneLoadsNoLibrary(t *testing.T) {
	onRanks(t, "a", 0, nil, func(m member, _ collectivetest.Child) error {
		x, err := m.Alloc(device.Padded(device.F32, 2, 5), collective.Private)
		if err != nil {
			return err
		}
		m.AllReduce(x)
		maps, err := os.ReadFile("/proc/self/maps")
		if bytes.Contains(maps, []byte("libnccl")) {
			return errors.New("NCCL is loaded")
		}
		return err
	})
}

func TestViewsLargerThanStaging(t *testing.T) {
	onRanks(t, "aa", 0, nil, func(m member, _ collectivetest.Child) error {
		value := func(row, col int) int { return row*7 + col%100003 }
		// Staging only grows, so the Private views, which have 1 MiB of it, come first.
		for _, s := range []device.Shape{device.Dense(device.F32, 700, 1001), device.Dense(device.F32, 2, 300001)} {
			whole, err := m.Alloc(s, collective.Private)
			if err != nil {
				return err
			}
			m.fill(whole, func(row, col int) int { return (m.Rank() + 1) * value(row, col) })
			m.AllReduce(whole.ColRange(1, s.Cols))
			if err := m.expect("AllReduce", whole, func(row, col int) int {
				if col == 0 {
					return (m.Rank() + 1) * value(row, col)
				}
				return 3 * value(row, col)
			}); err != nil {
				return err
			}
		}
		for _, s := range []device.Shape{device.Padded(device.F32, 40, 130001), device.Dense(device.F32, 1, 4300000)} {
			whole, err := m.Alloc(s, collective.Gathered)
			if err != nil {
				return err
			}
			counts := []int{1000, s.Cols - 1000}
			first := m.Rank() * counts[0]
			m.fill(whole.ColRange(first, first+counts[m.Rank()]), func(row, col int) int { return value(row, first+col) })
			m.AllGather(whole, counts)
			if err := m.expect("AllGather", whole, value); err != nil {
				return err
			}
		}
		return nil
	})
}

// pass is the collectives of a model's pass, for the device to record.
type pass struct {
	member
	private, gathered device.Tensor
	counts            []int
	batch             device.Batch
	ops               func(rows, draws int)
	calls             int
}

func newPass(m member) (*pass, error) {
	p := &pass{member: m}
	for r := range m.Size() {
		p.counts = append(p.counts, 10*r) // uneven, and one of them zero
	}
	var err1, err2 error
	p.private, err1 = m.Alloc(device.Padded(device.F32, 2, 70), collective.Private)
	p.gathered, err2 = m.Alloc(device.Padded(device.F32, 2, 5*m.Size()*(m.Size()-1)), collective.Gathered)
	p.batch = device.Batch{ // a decoding step, which the device records
		Tokens: []int32{0}, Spans: []device.Span{{Count: 1, Pages: device.PageTable{[]int32{0}}}}, Draws: []device.Draw{{Position: 1}},
	}
	p.ops = func(int, int) {
		p.calls++
		m.AllReduce(p.private)
		m.Broadcast(p.private.ColRange(3, 9), 0)
		m.AllGather(p.gathered, p.counts)
		m.Barrier()
	}
	return p, errors.Join(err1, err2)
}

func (p *pass) enqueue() {
	p.d.Stage(&p.batch)
	p.d.Pass(p.ops)
}

// step runs a pass on values that depend on n, with a message sent while it is in flight.
func (p *pass) step(n int) error {
	value := func(row, col int) int { return n%1000 + 100*row + col }
	first := 5 * p.Rank() * (p.Rank() - 1)
	p.fill(p.private, value)
	p.fill(p.gathered.ColRange(first, first+p.counts[p.Rank()]), func(row, col int) int { return value(row, first+col) })
	p.enqueue()
	message := []byte{byte(n), byte(p.Rank()), 3}
	if err := p.BroadcastBytes(message, 1); err != nil {
		return err
	}
	if !slices.Equal(message, []byte{byte(n), 1, 3}) {
		return fmt.Errorf("got the message %v at step %d", message, n)
	}
	if err := p.expect("AllGather", p.gathered, value); err != nil {
		return err
	}
	return p.expect("AllReduce", p.private, func(row, col int) int { return p.Size() * value(row, col) })
}

func TestCollectivesReplayAndDoNotAllocate(t *testing.T) {
	onRanks(t, "aaa", 0, nil, func(m member, _ collectivetest.Child) error {
		p, err := newPass(m)
		for n := 0; n < 6 && err == nil; n++ {
			err = p.step(n)
		}
		if err != nil {
			return err
		}
		if p.calls > 2 {
			return fmt.Errorf("the ops were called for %d of 6 passes, so nothing was replayed", p.calls)
		}
		all, message := make([]uint64, m.Size()), make([]byte, 101)
		if n := testing.AllocsPerRun(20, func() {
			p.ops(0, 0)
			_ = m.BroadcastBytes(message, 0)
			message, _ = m.Announce(message, 0)
			_ = m.Exchange(0, all)
		}); n != 0 {
			return fmt.Errorf("a tick allocates %v times", n)
		}
		return m.Err()
	})
}

func TestBenchmark(t *testing.T) {
	onRanks(t, "aa", 0, nil, func(m member, _ collectivetest.Child) error {
		return collbench.RunOn(m, m.d, collbench.Config{Bytes: 4096, Iters: 2}, io.Discard)
	})
}
