//go:build cuda

package cuda

import (
	_ "embed"
	"fmt"
	"math"

	"gorgonia.org/cu"

	"lockstep/device"
	"lockstep/device/internal/intmath"
	"lockstep/device/nvidia/driver"
)

//go:embed kernels/kernels.fatbin
var fatbin string

// These repeat constants of the kernels' source.
const (
	warpSize         = 32
	maxThreads       = 1024
	pageSize         = 16      // kPage
	ropeHeads        = 4       // kRopeHeads
	plainThreads     = 64      // kPlainKeys
	warpQueries      = 16      // kQueries
	attentionWarps   = 4       // kAttentionWarps
	attentionStages  = 2       // kAttentionStages
	partialExtra     = 8       // kPartialExtra
	maxVocab         = 1 << 24 // kTokenMask + 1
	attentionThreads = attentionWarps * warpSize
)

// tensorCoreDims are the head sizes that have tensor-core kernels.
var tensorCoreDims = []int{32, 64, 128}

// halfTypes are those that tensor cores multiply.
var halfTypes = []device.DType{device.F16, device.BF16}

type kernel struct {
	name     string
	function cu.Function
}

type kernels struct {
	copyRows, embed, addNorm, activate, rope, attendPlain, attendMerge, pool, sample kernel
	route, groupSlots, expertsPlain, combine                                         kernel

	// These lose the kernels that fail their check.
	tensorCore map[int]*tensorCoreKernels // by head size
	experts    map[expertKind]kernel
	thin       map[device.DType]kernel
}

type expertKind struct {
	tiling
	stored device.DType
}

// expertKinds are those that have a tensor-core kernel.
var expertKinds = []expertKind{{narrow, device.F16}, {narrow, device.BF16}, {wide, device.F16}, {wide, device.BF16}}

type tensorCoreKernels struct {
	prefill, decode kernel
	sharedBytes     int
}

func (d *Device) loadKernels() error {
	module, err := cu.LoadData(fatbin)
	if err != nil {
		return fmt.Errorf("load the kernels for compute capability %s: %w; a GPU newer than Hopper needs a driver for CUDA 12.9 or later",
			d.facts.Capability, driver.Wrap("cuModuleLoadData", err))
	}
	d.atClose("cuModuleUnload", module.Unload)
	d.unchecked = map[string]bool{}
	find := func(name string, sharedBytes int) kernel {
		if err != nil {
			return kernel{}
		}
		var f cu.Function
		f, err = module.Function(name)
		if err = driver.Wrap("cuModuleGetFunction", err); err == nil && sharedBytes > 0 {
			err = driver.AllowSharedMemory(f, sharedBytes)
		}
		if err != nil {
			err = fmt.Errorf("load kernel %s: %w", name, err)
		}
		d.unchecked[name] = true
		return kernel{name, f}
	}
	d.kernels = kernels{
		copyRows: find("copy_rows", 0), embed: find("embed", 0), addNorm: find("add_norm", 0), activate: find("activate", 0),
		rope: find("rope", 0), attendPlain: find("attend_plain", 0), attendMerge: find("attend_merge", 0), sample: find("sample", 0),
		pool: find("pool", 0), route: find("route", 0), groupSlots: find("group_slots", 0),
		expertsPlain: find("experts_plain", 0), combine: find("combine", 0),
		tensorCore: map[int]*tensorCoreKernels{}, experts: map[expertKind]kernel{}, thin: map[device.DType]kernel{},
	}
	if d.options.Float32 || d.options.Plain {
		return err
	}
	for _, dim := range tensorCoreDims {
		shared := attentionWarps * attentionStages * 2 * pageSize * dim * 2 // pages of float16 keys and values
		d.kernels.tensorCore[dim] = &tensorCoreKernels{
			prefill: find(fmt.Sprint("attend_prefill_", dim), shared), decode: find(fmt.Sprint("attend_decode_", dim), shared),
			sharedBytes: shared,
		}
	}
	for _, stored := range halfTypes {
		d.kernels.thin[stored] = find(fmt.Sprint("thin_", stored), 0)
	}
	for _, kind := range expertKinds {
		d.kernels.experts[kind] = find(fmt.Sprintf("experts_%s_%s", kind.name, kind.stored), kind.sharedBytes())
	}
	return err
}

// grid is a launch's extent: x by y blocks of so many threads.
type grid struct{ x, y, threads, sharedBytes int }

// across is a grid with a row of blocks for each row, and a thread for each of its items.
func across(rows, items int) grid {
	threads := min(intmath.RoundUp(max(items, 1), warpSize), 256)
	return grid{x: rows, y: intmath.CeilDiv(items, threads), threads: threads}
}

// launch enqueues k, unless the grid is empty. Each argument fills a slot of 8 bytes.
func (d *Device) launch(k kernel, g grid, args ...uint64) {
	if d.err != nil || g.x == 0 || g.y == 0 {
		return
	}
	if d.checking {
		delete(d.unchecked, k.name)
	}
	err := driver.Launch(k.function, driver.Dim{X: g.x, Y: g.y}, driver.Dim{X: g.threads}, g.sharedBytes, d.overlap, d.stream, args...)
	if err != nil {
		err = fmt.Errorf("kernel %s: %w", k.name, err)
	}
	d.enqueued(err)
}

func floatArg(v float32) uint64 { return uint64(math.Float32bits(v)) }

func boolArg(v bool) uint64 {
	if v {
		return 1
	}
	return 0
}

// must stops a kernel from reading or writing outside its tensors, which no later error would explain.
func must(fits bool, op string) {
	if !fits {
		panic("cuda: the arguments of " + op + " do not fit each other, the batch or the device's limits")
	}
}
