//go:build cuda

package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/hashicorp/go-hclog"
	"gorgonia.org/cu"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/cuda/tuning"
	"lockstep/device/nvidia/driver"
)

// Options configures a Device.
type Options struct {
	// Ordinal is the GPU's index among those that CUDA_VISIBLE_DEVICES leaves.
	Ordinal int
	// Float32 widens the weights and computes everything in float32. Otherwise
	// weights are multiplied in their stored type, and keys and values are float16.
	Float32 bool
	// Plain leaves the tensor-core kernels unused.
	Plain bool
	// NoOverlap has each kernel wait for the end of the one before it.
	NoOverlap bool
	// Eager runs every pass op by op, and records no graph.
	Eager bool
	// Deterministic sums in orders that depend neither on the batch nor on how many outputs or heads a rank has.
	Deterministic bool
	// Choices says where candidates serve. If it is nil, none does. All ranks give the same.
	Choices tuning.Chooser

	// MaxRows and MaxDraws bound a batch, which has at most MaxDraws spans. Pass may
	// pad a batch up to the lesser of them, so the model's buffers must be as large.
	// All ranks give the same values.
	MaxRows, MaxDraws int
	// MaxContext is the most positions that a sequence has.
	MaxContext int

	// Log may be nil.
	Log hclog.Logger
}

// Facts describes a GPU and the software that drives it.
type Facts struct {
	GPU             string // the product's name
	Capability      string // such as 9.0
	Multiprocessors int
	Memory          int    // in all, in bytes
	Driver          string // the newest CUDA that it supports
	CUBLAS          string // its version
	CUBLASPath      string
	CheckTime       time.Duration // of the checks so far
}

// Device implements device.Device.
type Device struct {
	options  Options
	facts    Facts
	checks   []Check
	checked  map[string]error // the verdict on each feature that has been needed
	checking bool

	warned []string // see warnOfPlain

	queue
	kernels     [len(kernels.All)]loadedKernel
	overlap     bool // a kernel may start while the one before it ends
	capability  int  // 10*major + minor
	sharedBytes int  // of a multiprocessor
	integrated  bool // its memory is the host's
	lt          blasLt
	allocations []*memory
	staging     staging
	batch       batch
	passes      passes
	*lane       // on which work is enqueued
	lanes       lanes

	mostSlots    int // of any router
	candidateOps int // how many ops a candidate has run

	closers []func() error // Close runs them last to first
}

var _ device.Device = (*Device)(nil)

// New starts a GPU and checks its kernels. It locks the calling goroutine, which
// makes all later calls, to its thread. A kernel that fails its check and has no
// fallback gives a *MismatchError.
func New(o Options) (*Device, error) {
	if o.MaxRows < 1 || o.MaxDraws < 1 || o.MaxContext < 1 {
		return nil, errors.New("cuda.Options needs a positive MaxRows, MaxDraws and MaxContext")
	}
	if o.Float32 || o.Plain {
		o.Choices = nil
	}
	if o.Log == nil {
		o.Log = hclog.NewNullLogger()
	}
	if err := driver.Load(); err != nil {
		return nil, err
	}
	d := &Device{options: o, lane: &lane{}}
	d.lanes.main = d.lane
	runtime.LockOSThread()
	for _, step := range []func() error{d.openGPU, d.openQueue, d.loadKernels, d.openBLAS, d.openLanes, d.openStaging, d.openBatch, d.openSampling} {
		if err := step(); err != nil {
			_ = d.Close() // anything wrong there is an echo of err
			return nil, fmt.Errorf("start GPU %d: %w", o.Ordinal, err)
		}
	}
	if err := d.check(d); err != nil {
		_ = d.Close()
		return nil, err
	}
	return d, nil
}

// findGPU fills in the facts. It makes no context.
func (d *Device) findGPU() (cu.Device, error) {
	count, err := cu.NumDevices()
	if err != nil {
		return 0, driver.Wrap("cuDeviceGetCount", err)
	}
	if d.options.Ordinal < 0 || d.options.Ordinal >= count {
		return 0, fmt.Errorf("this process sees %d GPUs; check CUDA_VISIBLE_DEVICES", count)
	}
	gpu, err := cu.GetDevice(d.options.Ordinal)
	if err != nil {
		return 0, driver.Wrap("cuDeviceGet", err)
	}
	return gpu, d.describe(gpu)
}

func (d *Device) openGPU() error {
	gpu, err := d.findGPU()
	if err != nil {
		return err
	}

	// cuBLAS and NCCL work in the primary context.
	context, err := gpu.RetainPrimaryCtx()
	if err != nil {
		return fmt.Errorf("%w; see with nvidia-smi whether another process holds the GPU", driver.Wrap("cuDevicePrimaryCtxRetain", err))
	}
	d.atClose("cuDevicePrimaryCtxRelease", gpu.ReleasePrimaryCtx)
	return driver.Wrap("cuCtxSetCurrent", cu.SetCurrentContext(context))
}

func (d *Device) describe(gpu cu.Device) error {
	name, nameErr := gpu.Name()
	bytes, bytesErr := gpu.TotalMem()
	major, majorErr := gpu.Attribute(cu.ComputeCapabilityMajor)
	minor, minorErr := gpu.Attribute(cu.ComputeCapabilityMinor)
	multiprocessors, countErr := gpu.Attribute(cu.MultiprocessorCount)
	shared, sharedErr := gpu.Attribute(cu.MaxSharedMemoryPerMultiprocessor)
	integrated, integratedErr := gpu.Attribute(cu.Integrated)
	if err := errors.Join(nameErr, bytesErr, majorErr, minorErr, countErr, sharedErr, integratedErr); err != nil {
		return fmt.Errorf("read its properties: %w", err)
	}
	d.facts = Facts{
		GPU: name, Capability: fmt.Sprintf("%d.%d", major, minor), Multiprocessors: multiprocessors,
		Memory: int(bytes), Driver: driver.FormatVersion(driver.Version()),
	}
	d.capability, d.sharedBytes, d.integrated = 10*major+minor, shared, integrated != 0
	// Older drivers cannot record overlapped launches in a graph.
	d.overlap = major >= 9 && driver.Version() >= 12030 && !d.options.NoOverlap
	if major < 8 {
		return fmt.Errorf("the %s has compute capability %s, and Lockstep needs 8.0 (Ampere) or later; use --device cpu", name, d.facts.Capability)
	}
	return nil
}

// Name implements device.Device.
func (d *Device) Name() string { return fmt.Sprintf("cuda:%d (%s)", d.options.Ordinal, d.facts.GPU) }

// Facts describes the GPU.
func (d *Device) Facts() Facts { return d.facts }

// InputType implements device.Device.
func (d *Device) InputType(w device.DType) device.DType { return d.WeightType(w) }

// SumType implements device.Device. Sums may exceed float16.
func (d *Device) SumType(input device.DType) device.DType {
	if input == device.BF16 {
		return device.BF16
	}
	return device.F32
}

// isSum reports whether t has a type that SumType may give. The zero Tensor does.
func isSum(t device.Tensor) bool {
	return t.Mem == nil || t.Type == device.F32 || t.Type == device.BF16
}

// choose is how to run an op. A start-up check is of the proven kernels.
func (d *Device) choose(s tuning.Shape) tuning.Choice {
	if d.options.Choices == nil || d.checking {
		return tuning.Choice{}
	}
	s.Size = s.Op.Class(s.Size)
	return d.options.Choices.Choose(s)
}

func (d *Device) mayChoose(c tuning.Candidate) bool {
	return d.options.Choices != nil && d.options.Choices.Uses(c)
}

// hasWgmma reports whether the kernels' code for this GPU has Hopper's own products.
func (d *Device) hasWgmma() bool { return d.capability == 90 }

// WeightType implements device.Device.
func (d *Device) WeightType(w device.DType) device.DType {
	if d.options.Float32 {
		return device.F32
	}
	return w
}

func (d *Device) atClose(call string, release func() error) {
	d.closers = append(d.closers, func() error { return driver.Wrap(call, release()) })
}

// Close implements device.Device. It does not repeat a failure that the device
// had already. If work is stuck on the stream it frees nothing, because freeing
// would wait for that work; the end of the process then does.
func (d *Device) Close() error {
	if d.closed {
		return nil
	}
	defer runtime.UnlockOSThread()
	d.ReleaseGraphs()
	failed := d.err != nil
	idle, err := d.drain()
	if idle {
		err = errors.Join(err, d.freeFrom(0))
		for i := len(d.closers) - 1; i >= 0; i-- {
			err = errors.Join(err, d.closers[i]())
		}
	}
	d.closed, d.closers = true, nil
	d.fail(errors.New("the device is closed"))
	if failed {
		return nil
	}
	return err
}
