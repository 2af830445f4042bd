package main

import (
	"cmp"
	"fmt"
	"io"
	"runtime"

	"github.com/dustin/go-humanize"

	"lockstep/collective"
	"lockstep/device/cpu"
	"lockstep/job/placement"
	"lockstep/job/workload"
	"lockstep/observe/collbench"
	"lockstep/runner/generate"
)

// cpuBackend joins the host's processor with shared memory.
type cpuBackend struct{ *hardware }

func (cpuBackend) ranks(asked, replica int) (int, error) { return cmp.Or(asked, replica, 1), nil }

func (cpuBackend) limits() generate.Limits { return generate.CPULimits }

func (b cpuBackend) describe() workload.Hardware {
	kernels := *b.kernels
	if kernels == cpu.Auto {
		kernels = cpu.Kernels()[0]
	}
	return workload.Hardware{
		Kind: "cpu", GPUs: func() ([]placement.GPU, error) { return nil, nil }, Kernels: kernels, Open: b.open, Widened: generate.Widened{Cache: b.wide()},
	}
}

func (b cpuBackend) threadsFor(part placement.Part) int {
	return cmp.Or(b.threads, max(int(part.Cores), 1))
}

func (b cpuBackend) open(host collective.Group, part placement.Part, _ workload.Sizes) (workload.Backend, error) {
	threads := b.threadsFor(part)
	// Compute threads spin, and must leave Go a place to run the work beside the tick.
	runtime.GOMAXPROCS(threads + 2)
	d, err := cpu.New(cpu.Options{
		Threads: threads, Float32: b.wide(), Kernels: *b.kernels, Crowded: float64(threads) > part.Cores, Memory: max(part.Memory, 1),
	})
	if err != nil {
		return workload.Backend{}, err
	}
	return workload.Backend{Device: d, Group: host, Close: d.Close}, nil
}

func (b cpuBackend) examine(host collective.Group, part placement.Part, report io.Writer) error {
	opened, err := b.open(host, part, workload.Sizes{})
	if err != nil {
		return err
	}
	defer opened.Close() //nolint:errcheck // nothing depends on it
	free, err := opened.Device.Available()
	if err != nil {
		return err
	}
	fmt.Fprintf(report, "device\t%s, %d threads, %s free\n", opened.Device.Name(), b.threadsFor(part), humanize.IBytes(uint64(free)))
	if host.Size() == 1 {
		return nil
	}
	link := "shared memory"
	if hostCount(host) > 1 {
		link = "TCP"
	}
	return timeAllReduce(report, link, 1<<20, func(c collbench.Config, w io.Writer) error { return collbench.Run(host, c, w) })
}
