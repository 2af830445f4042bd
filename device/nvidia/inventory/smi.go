//go:build !cuda

package inventory

import (
	"fmt"
	"os/exec"
	"strings"
)

// Count is how many GPUs CUDA would show this process. A build that cannot load NVML asks nvidia-smi.
func Count() (int, error) {
	uuids, err := exec.Command("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").Output()
	if err != nil {
		return 0, fmt.Errorf("count the GPUs with nvidia-smi: %w", err)
	}
	return countVisible(strings.Fields(string(uuids))), nil
}
