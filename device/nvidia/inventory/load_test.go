//go:build cuda

package inventory

import (
	"os"
	"testing"
)

func TestLoadAveragesAndSums(t *testing.T) {
	if os.Getenv("LOCKSTEP_STANDIN") == "" {
		t.Skip("only the stand-in's load is known")
	}
	setVisible(t, unset)
	gpus, err := List()
	if err != nil {
		t.Fatal(err)
	}
	// The stand-in's GPU i is 10(i+1) percent busy, with i MiB in use. One that NVML does not know adds nothing.
	percent, bytes := Load([]string{gpus[1].UUID, gpus[2].UUID, gpus[3].UUID, "GPU-gone"})
	if percent != 22.5 || bytes != 6<<20 {
		t.Errorf("got %v%% and %d bytes, want 22.5%% and 6 MiB", percent, bytes)
	}
}
