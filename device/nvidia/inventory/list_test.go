//go:build cuda

package inventory

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
)

const childVar = "INVENTORY_TEST_CHILD"

// TestCountAgreesWithTheDriver needs GPUs, or the stand-in of scripts/standin-env.
// Each setting has a process of its own, since the driver reads it once.
func TestCountAgreesWithTheDriver(t *testing.T) {
	if os.Getenv(childVar) != "" {
		n, err := Count()
		maps, _ := os.ReadFile("/proc/self/maps")
		gpus, _ := List()
		fmt.Printf("count %d, error %v, driver loaded %v:", n, err != nil, bytes.Contains(maps, []byte("libcuda.so")) && os.Getenv("LOCKSTEP_STANDIN") != "")
		for _, g := range gpus {
			fmt.Print(" ", g.UUID)
		}
		fmt.Println()
		return
	}
	setVisible(t, unset)
	all, err := List()
	if err != nil {
		t.Fatal(err)
	}
	var uuids []string
	for i, g := range all {
		if g.Ordinal != i || g.Name == "" || g.Major == 0 || g.Free <= 0 || g.Free > g.Total || g.Driver == "" || len(g.CPUs) == 0 {
			t.Errorf("GPU %d is %+v", i, g)
		}
		uuids = append(uuids, g.UUID)
	}
	last := len(all) - 1
	cases := map[string][]string{
		unset: uuids, "": nil, "-1": nil, "99": nil,
		fmt.Sprint(last, ",-1,0"): uuids[last:],
		uuids[last]:               uuids[last:],
		uuids[last][:12]:          uuids[last:],
	}
	if last > 0 {
		cases[fmt.Sprint(last, ",0")] = []string{uuids[last], uuids[0]}
	}
	for value, want := range cases {
		setVisible(t, value)
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), childVar+"=1")
		out, err := child.CombinedOutput()
		line := strings.TrimSpace(fmt.Sprintf("count %d, error %v, driver loaded false: %s", len(want), len(want) == 0, strings.Join(want, " ")))
		if err != nil || !strings.HasPrefix(string(out), line+"\n") {
			t.Errorf("%s=%q: got %q, %v; want %q", visibleVar, value, out, err, line)
		}
	}
}
