package limits

import (
	"cmp"
	"math"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

// CPUs is how many threads this process can keep running: the logical
// processors in its affinity mask, which reflects any cpuset, capped by the
// tightest cgroup quota rounded up. It is at least 1.
func CPUs() int { return thisHost().cpus() }

// Quota is that cap alone, or the largest int if there is none.
func Quota() int { return thisHost().quota() }

func (h host) cpus() int { return min(cmp.Or(len(h.permitted()), runtime.NumCPU()), h.quota()) }

// permitted lists the processors in the affinity mask that are online. On a
// virtual machine the mask often includes ones that could be plugged in later.
func (h host) permitted() []int {
	cpus := parseCPUList(word(h.read("/proc/self/status"), "Cpus_allowed_list:"))
	online := parseCPUList(h.read("/sys/devices/system/cpu/online"))
	return slices.DeleteFunc(cpus, func(cpu int) bool { return online != nil && !slices.Contains(online, cpu) })
}

// parseCPUList expands a list such as "0-3,8". It is nil for anything else.
func parseCPUList(list string) []int {
	var cpus []int
	for span := range strings.SplitSeq(list, ",") {
		first, last, _ := strings.Cut(span, "-")
		lo, errLo := strconv.Atoi(first)
		hi, errHi := strconv.Atoi(cmp.Or(last, first))
		if errLo != nil || errHi != nil {
			return nil
		}
		for cpu := lo; cpu <= hi; cpu++ {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

// quota is the tightest limit on processor time, in whole processors.
func (h host) quota() int { return h.quotas().tightest() }

func (h host) quotas() bounds {
	quotas := bounds{}
	for _, dir := range h.cgroups("cpu") {
		quotas.set(h.identity(dir), processors(h.read(dir+"/cpu.cfs_quota_us"), h.read(dir+"/cpu.cfs_period_us")))
	}
	for _, dir := range h.cgroups(unified) {
		budget, period, _ := strings.Cut(h.read(dir+"/cpu.max"), " ")
		quotas.set(h.identity(dir), processors(budget, period))
	}
	return quotas
}

func processors(budget, period string) int {
	b, _ := number(budget)
	p, _ := number(period)
	if b == 0 || p == 0 {
		return math.MaxInt
	}
	return int((b + p - 1) / p)
}
