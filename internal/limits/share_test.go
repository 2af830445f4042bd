package limits

import (
	"fmt"
	"os"
	"testing"
	"testing/fstest"
)

func TestDivide(t *testing.T) {
	job := func(cpus ...int) Claim { return Claim{CPUs: cpus, Rooms: bounds{"host": 1000, "job": 120}} }
	task := func(name string, room int) Claim {
		return Claim{CPUs: []int{0, 1, 2, 3}, Quotas: bounds{"job": 3, name: 1 + room/60}, Rooms: bounds{"job": 120, name: room}}
	}
	elsewhere := job(0, 1)
	elsewhere.Machine = "another"
	for name, c := range map[string]struct {
		claims []Claim
		want   string
	}{
		"tasks bound to their own cores": {[]Claim{job(0, 1, 2), job(3)}, "[{3 60} {1 60}]"},
		"one mask":                       {[]Claim{job(0, 1, 2), job(0, 1, 2), job(0, 1, 2)}, "[{1 40} {1 40} {1 40}]"},
		"masks that overlap":             {[]Claim{job(0, 1), job(1)}, "[{1.5 60} {0.5 60}]"},
		"two machines":                   {[]Claim{job(0, 1), elsewhere}, "[{2 120} {2 120}]"},
		"a cgroup for each task":         {[]Claim{task("a", 50), task("b", 100)}, "[{1 50} {1.5 60}]"},
	} {
		if got := fmt.Sprint(Divide(c.claims)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestAnAllocationCountsWhereNothingEnforcesIt(t *testing.T) {
	h := host{fstest.MapFS{
		"proc/meminfo":     {Data: []byte("MemAvailable: 1048576 kB\n")},
		"proc/self/status": {Data: []byte("Cpus_allowed_list:\t0-15\n")},
	}}
	env := map[string]string{"SLURM_CPUS_ON_NODE": "4", "SLURM_MEM_PER_CPU": "8"}
	c, err := h.claim(func(name string) string { return env[name] })
	if got := Divide([]Claim{c, c})[0]; err != nil || got != (Share{2, 16 << 20}) {
		t.Fatal(got, err)
	}
}

// Each pod sees its own cgroup at the same path.
func TestPodsOnOneNodeKeepTheirOwnLimits(t *testing.T) {
	pod := func() Claim {
		root := t.TempDir()
		err := os.CopyFS(root, fstest.MapFS{
			"proc/meminfo":             {Data: []byte("MemAvailable: 1048576 kB\n")},
			"proc/self/status":         {Data: []byte("Cpus_allowed_list:\t0-63\n")},
			"proc/self/cgroup":         {Data: []byte("0::/\n")},
			"proc/self/mountinfo":      {Data: []byte("1 0 0:27 / /sys/fs/cgroup ro - cgroup2 cgroup rw\n")},
			"sys/fs/cgroup/cpu.max":    {Data: []byte("800000 100000\n")},
			"sys/fs/cgroup/memory.max": {Data: []byte("4096\n")},
		})
		if err != nil {
			t.Fatal(err)
		}
		c, err := host{os.DirFS(root)}.claim(func(string) string { return "" })
		if err != nil {
			t.Fatal(err)
		}
		return c
	}
	var pods []Claim
	for range 8 {
		pods = append(pods, pod())
	}
	if got := Divide(pods)[0]; got != (Share{8, 4096}) {
		t.Errorf("one of eight pods got %v", got)
	}
	if got := Divide([]Claim{pods[0], pods[0]})[0]; got != (Share{4, 2048}) {
		t.Errorf("one of a pod's two ranks got %v", got)
	}
}
