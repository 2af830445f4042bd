package inventory

import (
	"os"
	"runtime"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
)

func TestBind(t *testing.T) {
	var permitted unix.CPUSet
	if err := unix.SchedGetaffinity(0, &permitted); err != nil {
		t.Fatal(err)
	}
	var cpus []int
	for cpu := range 1023 {
		if permitted.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	if len(cpus) < FewestCPUs {
		t.Skip("this process may use only one CPU")
	}
	t.Cleanup(func() { _ = bindThreads(&permitted) })

	if n, err := (GPU{CPUs: []int{cpus[0], 1023}}).Bind(); n != 0 || err != nil {
		t.Errorf("bound to %d CPUs of which one is permitted: %v", n, err)
	}
	wantThreadsOn(t, permitted)

	// With one thread elsewhere, binding shows even on a host of two CPUs.
	var one, near unix.CPUSet
	one.Set(cpus[0])
	moved := make(chan error)
	go func() {
		runtime.LockOSThread()
		moved <- unix.SchedSetaffinity(0, &one)
		<-t.Context().Done()
	}()
	if err := <-moved; err != nil {
		t.Fatal(err)
	}
	near.Set(cpus[0])
	near.Set(cpus[1])
	if n, err := (GPU{CPUs: []int{cpus[0], cpus[1], 1023}}).Bind(); n != 2 || err != nil {
		t.Errorf("bound to %d CPUs, want 2: %v", n, err)
	}
	wantThreadsOn(t, near)
}

func wantThreadsOn(t *testing.T, want unix.CPUSet) {
	t.Helper()
	threads, err := os.ReadDir("/proc/self/task")
	if err != nil {
		t.Fatal(err)
	}
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		var got unix.CPUSet
		if unix.SchedGetaffinity(id, &got) == nil && got != want {
			t.Errorf("thread %d may use CPUs %x, want %x", id, got[0], want[0])
		}
	}
}
