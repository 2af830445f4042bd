package worker

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// withDescendants adds to the ranks' pids all that they have started, such as a handler and its data loaders.
func withDescendants(ranks []int) []int {
	pids := slices.Clone(ranks)
	for i := 0; i < len(pids); i++ {
		// The kernel lists a child under the thread that started it.
		lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pids[i])) // the pattern is valid
		for _, list := range lists {
			text, _ := os.ReadFile(list) // the thread may have ended
			for word := range strings.FieldsSeq(string(text)) {
				if child, err := strconv.Atoi(word); err == nil && !slices.Contains(pids, child) {
					pids = append(pids, child)
				}
			}
		}
	}
	return pids
}
