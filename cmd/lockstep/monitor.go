package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"

	"lockstep/collective"
	"lockstep/job"
	"lockstep/job/placement"
	"lockstep/job/workload"
	"lockstep/launcher"
	"lockstep/observe/metrics"
)

// monitorFlags is the flags that say where a job's figures go.
type monitorFlags struct {
	metrics.Options
	native bool   // the ranks are Lockstep's own
	onCPU  bool   // they use no GPU
	input  string // of a run
}

func newMonitorFlags(f *pflag.FlagSet, native bool) *monitorFlags {
	m := &monitorFlags{native: native}
	f.Var(checked{"[HOST]:PORT", "", func(s string) (err error) {
		m.Addr, err = metrics.Address(s)
		return err
	}}, "metrics-addr", "serve this host's Prometheus metrics, with no key; :PORT is loopback, and 0.0.0.0:PORT every interface")
	f.StringVar(&m.File, "metrics-file", "", "keep the same metrics in a `file`, for the node exporter's textfile collector")
	f.StringVar(&m.Summary, "summary", "", "write a JSON report to a `file` at the end")
	if native {
		f.StringVar(&m.Trace, "trace", "", "write a timeline of the ranks' last moments to a `file` that Perfetto opens")
	}
	return m
}

// around holds the host's metrics while launch runs, and adds to cfg what the ranks need for them.
func (m *monitorFlags) around(out *console, cfg *launcher.Config, launch func() error) error {
	if m == nil {
		return launch()
	}
	asked := m.Outlets != metrics.Outlets{}
	if !asked && !m.native {
		return launch()
	}
	if err := m.check(cfg.NProc); err != nil {
		return err
	}
	if m.Neighbours, m.Log = cfg.Neighbours(), out.log; !m.onCPU {
		m.Sensors = gpuSensors
	}
	if m.Output == "-" {
		m.Output = ""
	}
	host, err := metrics.Open(m.Options)
	if err != nil && asked {
		return err
	} else if err != nil {
		out.log.Debug("lockstep status will not find this job", "error", err)
		return launch()
	}
	cfg.Env, cfg.Observer = append(cfg.Env, host.Env()), host
	err = launch()
	code, isExit := errors.AsType[exit](err)
	if err != nil && !isExit {
		code = job.ExitUsage
	}
	if err := host.Close(int(code)); err != nil {
		out.log.Error("cannot write the files of metrics", "error", err)
	}
	return err
}

// check keeps the files from replacing each other, or the job's own.
func (m *monitorFlags) check(ranks int) error {
	if ranks > metrics.MaxRanks {
		return fmt.Errorf("metrics cover at most %d ranks on a host", metrics.MaxRanks)
	}
	flags := []string{"--input-file", "--output-file", "--metrics-file", "--summary", "--trace"}
	paths := []string{m.input, m.Output, m.File, m.Summary, m.Trace}
	for i := 2; i < len(paths); i++ {
		for j, other := range paths[:i] {
			if paths[i] != "" && other != "" && samePlace(paths[i], other) {
				return fmt.Errorf("%s and %s are both %s; give each its own file", flags[j], flags[i], other)
			}
		}
	}
	return nil
}

// samePlace says whether two paths name one file, which need not exist.
func samePlace(a, b string) bool {
	same := func(a, b string) bool {
		first, errA := os.Stat(a)
		second, errB := os.Stat(b)
		return errA == nil && errB == nil && os.SameFile(first, second)
	}
	return same(a, b) || filepath.Base(a) == filepath.Base(b) && same(filepath.Dir(a), filepath.Dir(b))
}

// record returns a rank's recorder, and has it count the collectives and the waits of what h opens.
func record(out *console, rank int, h *workload.Hardware) *metrics.Recorder {
	recorder, err := metrics.NewRecorder(rank)
	if err != nil {
		out.log.Warn("the metrics will lack this rank's work", "rank", rank, "error", err)
	}
	open := h.Open
	h.Open = func(host collective.Group, part placement.Part, s workload.Sizes) (workload.Backend, error) {
		b, err := open(host, part, s)
		if err == nil {
			b.Group = recorder.Meter(b.Group)
			recorder.TimeDevice(b.Device)
		}
		return b, err
	}
	return recorder
}
