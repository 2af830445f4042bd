package collbench

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"testing"

	"lockstep/collective"
	"lockstep/collective/collectivetest"
	"lockstep/device"
	"lockstep/device/cpu"
)

var shm = collectivetest.SharedMemory()

func TestTheLeadPrintsALineForEachFigure(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	for _, c := range []struct {
		size int
		cfg  Config
		want string // T stands for a time
	}{
		{3, Config{Bytes: 40004, Iters: 5}, "barrier 0 T\nbroadcast 40004 T\nallgather 40004 T\nallreduce 40004 T\n"},
		{2, Config{Op: "barrier"}, "barrier 0 T\n"},
		{1, Config{Op: "allgather", Iters: 1}, "allgather 4096 T\n(allgather \\d+ T\n){5}allgather 16777216 T\n"},
	} {
		shm.Ranks(t, c.size, func(g collective.Group) error {
			var out strings.Builder
			if err := Run(g, c.cfg, &out); err != nil {
				return err
			}
			want := ""
			if g.Rank() == c.size-1 {
				want = strings.ReplaceAll(c.want, "T", `\d+\.\d{3}`)
			}
			if !regexp.MustCompile("^" + want + "$").MatchString(out.String()) {
				return fmt.Errorf("printed %q, want %q", &out, want)
			}
			return nil
		})
	}
}

// hollow is a group whose collectives move nothing.
type hollow struct{ collective.Group }

func (h hollow) Alloc(s device.Shape, _ collective.Use) (device.Tensor, error) {
	return h.Group.Alloc(s, collective.Private)
}
func (hollow) Broadcast(device.Tensor, int)   {}
func (hollow) AllGather(device.Tensor, []int) {}
func (hollow) AllReduce(device.Tensor)        {}

func TestAWrongResultFailsEveryRank(t *testing.T) {
	for _, op := range Ops[1:] {
		shm.Ranks(t, 2, func(g collective.Group) error {
			err := Run(hollow{g}, Config{Op: op, Iters: 2}, io.Discard)
			if err == nil || !strings.Contains(err.Error(), "wrong result") {
				return errors.Join(fmt.Errorf("%s: want a wrong result", op), err)
			}
			return nil
		})
	}
}

func TestOnADevice(t *testing.T) {
	withDevice := func(body func(g collective.Group, d device.Device) error) {
		shm.Ranks(t, 3, func(g collective.Group) error {
			d, err := cpu.New(cpu.Options{})
			if err != nil {
				return err
			}
			return errors.Join(body(g, d), d.Close())
		})
	}
	withDevice(func(g collective.Group, d device.Device) error {
		var out strings.Builder
		if err := RunOn(g, d, Config{Bytes: 40004, Iters: 3}, &out); err != nil {
			return err
		}
		if g.Rank() == 2 && strings.Count(out.String(), " 40004 ") != 3 {
			return fmt.Errorf("printed %q, want a line for each collective", &out)
		}
		return nil
	})
	for _, op := range Ops[1:] {
		withDevice(func(g collective.Group, d device.Device) error {
			err := RunOn(hollow{g}, d, Config{Op: op, Iters: 2}, io.Discard)
			if err == nil || !strings.Contains(err.Error(), "wrong result") {
				return errors.Join(fmt.Errorf("%s: want a wrong result", op), err)
			}
			return nil
		})
	}
}

func TestBadUsage(t *testing.T) {
	for _, cfg := range []Config{{Op: "scatter"}, {Bytes: 6}, {Bytes: -4}, {Iters: -1}} {
		if Run(collective.Single(), cfg, io.Discard) == nil {
			t.Errorf("%+v was accepted", cfg)
		}
	}
}
