//go:build cuda

package nccl

import (
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"lockstep/collective"
	"lockstep/collective/collectivetest"
	"lockstep/device/nvidia/driver"
)

// Rank 1 stops, rank 0 meets an error, and only later does the host group hear of a death.
func TestAnEchoDoesNotTakeTheBlame(t *testing.T) {
	echo := &driver.Error{Call: "cuEventQuery", Code: 700}
	for name, report := range map[string]func(collective.Group){
		"NCCL":   func(host collective.Group) { (&link{host: host, watch: host.Watch()}).fail(echo) },
		"device": func(host collective.Group) { (&Group{host: host, watch: host.Watch()}).Abort(echo) },
	} {
		for _, dies := range []bool{true, false} {
			t.Run(fmt.Sprint(name, dies), func(t *testing.T) {
				child, ok := collectivetest.AsChild()
				if !ok {
					p := collectivetest.Start(t, 2)
					p.AwaitReady()
					if dies {
						time.Sleep(time.Second)
						p.Signal(1, syscall.SIGKILL)
					}
					p.Wait(1)
					return
				}
				err := collectivetest.SharedMemory().Rank(t.Context(), child.Job, child.Rank, 2, func(host collective.Group) error {
					if child.Ready(); host.Rank() == 0 {
						report(host)
					} else if dies {
						_ = syscall.Kill(syscall.Getpid(), syscall.SIGSTOP)
					}
					<-host.Done()
					if err := host.Err(); errors.Is(err, collective.ErrLost) != dies {
						return fmt.Errorf("got %w", err)
					}
					return nil
				})
				if err != nil {
					t.Fatal(err)
				}
			})
		}
	}
}
