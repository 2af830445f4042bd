//go:build cuda

package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/hashicorp/go-hclog"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/device/cuda"
	"lockstep/device/nvidia/inventory"
	"lockstep/internal/permanent"
	"lockstep/job/placement"
	"lockstep/job/workload"
	"lockstep/model/roofline"
	"lockstep/nccl"
	"lockstep/observe/collbench"
	"lockstep/rank"
	"lockstep/runner/generate"
)

// cudaBackend gives each rank a GPU, and joins them with NCCL.
type cudaBackend struct {
	*hardware
	log  hclog.Logger
	gpus int // that this process sees
}

func newCUDABackend(h *hardware, log hclog.Logger) (backend, error) {
	if h.threads != 0 || *h.kernels != cpu.Auto {
		return nil, errors.New("--threads and --cpu-kernels are for the CPU")
	}
	gpus, err := inventory.Count()
	if err == nil && gpus == 0 {
		_, err = inventory.List() // which says why
	}
	return cudaBackend{h, log, gpus}, err
}

func (b cudaBackend) ranks(asked, replica int) (int, error) {
	if b.oneReplica && inventory.HasInstances() {
		asked = cmp.Or(asked, 1)
	}
	ranks := cmp.Or(asked, b.gpus-b.gpus%max(replica, 1), replica)
	if ranks > b.gpus && !b.shareGPUs {
		return 0, fmt.Errorf("%d ranks need a GPU each, and this process has %d GPUs; lower --nproc-per-node", ranks, b.gpus)
	}
	return ranks, nil
}

func (b cudaBackend) limits() generate.Limits { return b.gpuLimits() }

func (b cudaBackend) describe() workload.Hardware {
	wide := generate.Widened{Weights: b.wide(), Cache: b.wide()}
	return workload.Hardware{Kind: "cuda", GPUs: listGPUs, GPULoad: inventory.Load, ShareGPUs: b.shareGPUs, Open: b.open, Widened: wide}
}

func listGPUs() (gpus []placement.GPU, err error) {
	found, err := inventory.List()
	for _, gpu := range found {
		gpus = append(gpus, placement.GPU{UUID: gpu.UUID, Free: cmp.Or(gpu.Free, gpu.Total), NVLinked: gpu.NVLinked})
	}
	return gpus, err
}

func (b cudaBackend) open(host collective.Group, part placement.Part, s workload.Sizes) (workload.Backend, error) {
	d, _, err := b.openDevice(host, part, s)
	if err != nil {
		return workload.Backend{}, err
	}
	return b.join(host, d, part)
}

func (b cudaBackend) openDevice(host collective.Group, part placement.Part, s workload.Sizes) (*cuda.Device, inventory.GPU, error) {
	if part.Crowded && !b.shareGPUs { // placement.Divide refuses it within one launcher
		return nil, inventory.GPU{}, permanent.Usage(errors.New("two launchers on one machine have given their ranks the same GPU; " +
			"start fewer ranks, or give each launcher its own CUDA_VISIBLE_DEVICES"))
	}
	gpus, err := inventory.List()
	if err != nil {
		return nil, inventory.GPU{}, err
	}
	if part.GPU >= len(gpus) {
		return nil, inventory.GPU{}, fmt.Errorf("GPU %d has disappeared since the job started; check nvidia-smi", part.GPU)
	}
	gpu := gpus[part.GPU]
	if host.Size() > 1 && strings.HasPrefix(gpu.UUID, "MIG-") {
		return nil, gpu, permanent.Usage(errors.New("NCCL does not join MIG instances, so a replica there has one rank; use whole GPUs to shard a model"))
	}
	if _, err := gpu.Bind(); err != nil {
		b.log.Warn("a rank could not be bound to the CPUs near its GPU", "rank", host.Rank(), "cause", err)
	}
	if host.Size() > 1 && runtime.NumCPU() < inventory.FewestCPUs && rank.IsLead(host) {
		b.log.Warn("a rank has one CPU, which it must share with NCCL's threads; under Slurm, ask for --cpus-per-task 2")
	}
	o := cuda.Options{
		Ordinal: gpu.Ordinal, Float32: b.wide(), Deterministic: b.deterministic, Log: b.log,
		Plain: *b.gpuKernels == "plain", NoOverlap: *b.gpuKernels != "auto", Eager: b.eager || b.ncclForbidsGraphs(host),
		MaxRows: s.Rows, MaxDraws: min(s.Sequences, s.Rows), MaxContext: s.Context,
	}
	if o.Choices, err = b.tune(host, o, s); err != nil {
		return nil, gpu, err
	}
	d, err := cuda.New(o)
	return d, gpu, err
}

// ncclForbidsGraphs reports whether the group will use an NCCL that is not safe with them. If there is none, Join says so.
func (b cudaBackend) ncclForbidsGraphs(host collective.Group) bool {
	if host.Size() == 1 {
		return false
	}
	library, err := nccl.Load()
	if err != nil || library.Version >= nccl.SafeWithGraphs {
		return false
	}
	if rank.IsLead(host) {
		b.log.Warn(fmt.Sprintf("NCCL %v is not safe with CUDA graphs, so decoding runs without them, more slowly; use %v or later",
			library.Version, nccl.SafeWithGraphs), "path", library.Path)
	}
	return true
}

func (b cudaBackend) join(host collective.Group, d *cuda.Device, part placement.Part) (workload.Backend, error) {
	onThisHost := 0
	for _, h := range host.Hosts() {
		if h == host.Hosts()[host.Rank()] {
			onThisHost++
		}
	}
	g, err := nccl.Join(host, d, nccl.Config{ShareGPU: part.Crowded, HiddenPeers: b.gpus < onThisHost && !part.Crowded})
	if err != nil {
		return workload.Backend{}, errors.Join(err, d.Close())
	}
	if g.NoGraphs != nil && rank.IsLead(host) {
		b.log.Warn("a CUDA graph could not be recorded, so decoding runs without them, more slowly", "error", g.NoGraphs)
	}
	return workload.Backend{
		Measure: func() (roofline.Machine, error) { return measure(d) },
		Device:  d, Group: g, Arithmetic: d.Facts().GPU + " with cuBLAS " + d.Facts().CUBLAS,
		Close: func() error { return errors.Join(g.Close(), d.Close()) },
	}, nil
}

// measure uses sizes far beyond the caches of any GPU with real memory to speak of.
func measure(d *cuda.Device) (m roofline.Machine, err error) {
	memory, size := d.Facts().Memory, 8192
	if memory < 8<<30 {
		size = 256
	}
	if m.Bandwidth, err = d.CopyBandwidth(memory / 128 &^ 4095); err != nil {
		return m, err
	}
	if m.Flops, err = d.ProductRate(device.Format{Type: device.BF16}, size); err != nil {
		return m, err
	}
	m.FP8Flops, err = d.ProductRate(device.Format{Code: device.FP8, Scale: device.F32, Inputs: device.FP8}, size)
	return m, err
}

func (b cudaBackend) examine(host collective.Group, part placement.Part, report io.Writer) error {
	d, gpu, err := b.openDevice(host, part, workload.Sizes{Rows: 256, Sequences: 8, Context: 2048})
	if err == nil {
		// A job checks the kernels for quantisation only if its model needs them.
		if err = d.CheckFeatures(); err != nil {
			_ = d.Close() // the check's error is the one to report
		}
	}
	if mismatch, ok := errors.AsType[*cuda.MismatchError](err); ok {
		describeGPU(report, gpu, mismatch.Facts, mismatch.Checks)
	}
	if err != nil {
		return err
	}
	describeGPU(report, gpu, d.Facts(), d.Checks())
	opened, err := b.join(host, d, part)
	if err != nil {
		return err
	}
	defer opened.Close() //nolint:errcheck // nothing depends on it

	if host.Size() > 1 {
		library, _ := nccl.Load() // Join has loaded it
		fmt.Fprintf(report, "NCCL\t%v, %s\ncheck of the collectives\tok\n", library.Version, library.Path)
	}
	if part.Crowded {
		fmt.Fprintln(report, "speeds\tnot measured, since ranks share a GPU")
		return nil
	}
	m, err := measure(d)
	if err != nil {
		return err
	}
	fmt.Fprintf(report, "memory\tcopies at %s/s, counting reads and writes\n", humanize.Bytes(uint64(m.Bandwidth)))
	fmt.Fprintf(report, "products\t%s in bfloat16, and %s in FP8\n", flops(m.Flops), flops(m.FP8Flops))
	if host.Size() == 1 {
		return nil
	}
	for _, bytes := range []int{16 << 10, gpu.Total / 1024 &^ 4095} {
		if err := timeAllReduce(report, "link", bytes, func(c collbench.Config, w io.Writer) error {
			return collbench.RunOn(opened.Group, d, c, w)
		}); err != nil {
			return err
		}
	}
	return nil
}

func describeGPU(report io.Writer, gpu inventory.GPU, facts cuda.Facts, checks []cuda.Check) {
	fmt.Fprintf(report, "device\t%s, compute capability %s, %s, %s\n", facts.GPU, facts.Capability, gpu.PCI, gpu.UUID)
	fmt.Fprintf(report, "memory\t%s, of which %s was free\n", humanize.IBytes(uint64(gpu.Total)), humanize.IBytes(uint64(gpu.Free)))
	fmt.Fprintf(report, "driver\t%s\n", strings.TrimSpace(gpu.Driver+" for CUDA "+facts.Driver))
	fmt.Fprintf(report, "cuBLAS\t%s, %s\n", facts.CUBLAS, facts.CUBLASPath)
	for _, c := range checks {
		verdict := fmt.Sprintf("ok: off by %.2f of what is allowed", c.Worst)
		if c.Fallback {
			verdict = "WRONG, so the plain kernel serves: " + c.Mismatch
		} else if !c.Passed() {
			verdict = "WRONG: " + c.Mismatch
		}
		if len(c.Kernels) > 0 {
			verdict += " (" + strings.Join(c.Kernels, ", ") + ")"
		}
		fmt.Fprintf(report, "check of %s\t%s\n", c.Name, verdict)
	}
	if facts.CheckTime > 0 {
		fmt.Fprintf(report, "those checks\ttook %.2f s\n", facts.CheckTime.Seconds())
	}
}
