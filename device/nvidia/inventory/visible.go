package inventory

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

const visibleVar = "CUDA_VISIBLE_DEVICES"

// entries is CUDA_VISIBLE_DEVICES up to its first malformed entry, at which CUDA stops reading.
func entries() (list []string, set bool) {
	value, set := os.LookupEnv(visibleVar)
	for entry := range strings.SplitSeq(value, ",") {
		entry = strings.TrimSpace(entry)
		if _, isIndex := index(entry); !isIndex && !strings.HasPrefix(entry, "GPU-") && !isMIG(entry) {
			break
		}
		list = append(list, entry)
	}
	return list, set
}

func isMIG(entry string) bool { return strings.HasPrefix(entry, "MIG-") }

// index reads an entry's leading digits, and ignores the rest as CUDA does.
func index(entry string) (int, bool) {
	entry = strings.TrimPrefix(entry, "+")
	digits := entry[:len(entry)-len(strings.TrimLeft(entry, "0123456789"))]
	n, err := strconv.Atoi(digits)
	return n, err == nil
}

// countVisible is how many devices CUDA will show, on a host whose GPUs have these UUIDs.
func countVisible(uuids []string) int {
	list, set := entries()
	if !set || len(uuids) == 0 {
		return len(uuids)
	}
	var seen []int
	for _, entry := range list {
		gpu := match(entry, uuids)
		if gpu < 0 {
			break
		}
		if slices.Contains(seen, gpu) {
			return 0 // CUDA refuses the whole list
		}
		seen = append(seen, gpu)
	}
	return len(seen)
}

// match is the GPU that an index, or an unambiguous start of a UUID, names; or -1.
func match(entry string, uuids []string) int {
	if n, ok := index(entry); ok && n < len(uuids) {
		return n
	}
	starts := func(uuid string) bool { return strings.HasPrefix(uuid, entry) }
	first := slices.IndexFunc(uuids, starts)
	if slices.ContainsFunc(uuids[first+1:], starts) {
		return -1
	}
	return first
}
