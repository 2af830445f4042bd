//go:build cuda

package cuda

import (
	"fmt"
	"slices"
	"unsafe"

	"gorgonia.org/cu"

	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
	"lockstep/device/nvidia/driver"
)

// maxThreads is the most threads in a block.
const maxThreads = 1024

// loadedKernel is the state of an entry of kernels.All on one GPU.
type loadedKernel struct {
	function    cu.Function
	sharedBytes int  // the dynamic shared memory that it has been allowed
	hasFallback bool // its op has asked mayUse
	retired     bool // it failed the start-up check, so a plain kernel serves in its place
	launches    int  // a replayed pass does not count
}

func (d *Device) loadKernels() error {
	module, err := cu.LoadData(kernels.Fatbin)
	if err != nil {
		return fmt.Errorf("load the kernels for compute capability %s: %w; Blackwell needs a driver for CUDA 12.8 or later, and a newer GPU one for 12.9",
			d.facts.Capability, driver.Wrap("cuModuleLoadData", err))
	}
	d.atClose("cuModuleUnload", module.Unload)
	for i, entry := range kernels.All {
		d.kernels[i].function, err = module.Function(entry.Name)
		if err != nil {
			return fmt.Errorf("load kernel %s: %w", entry.Name, driver.Wrap("cuModuleGetFunction", err))
		}
	}
	return nil
}

// mayUse reports whether a tensor-core kernel may be launched. The caller must have
// a plain kernel to use otherwise, since asking is what lets the start-up check retire k.
func mayUse[Args any](d *Device, k kernels.Kernel[Args]) bool {
	d.kernels[k].hasFallback = true
	return !d.options.Float32 && !d.options.Plain && !d.kernels[k].retired
}

// warnOfPlain says once that no tensor-core kernel takes something, unless plain kernels were asked for.
// It takes the facts as a function, so that a pass which has nothing to say allocates nothing.
func (d *Device) warnOfPlain(what string, facts func() []any) {
	if d.checking || d.options.Float32 || d.options.Plain || slices.Contains(d.warned, what) {
		return
	}
	d.warned = append(d.warned, what)
	d.options.Log.Warn("no tensor-core kernel takes "+what+", so a much slower plain kernel serves", facts()...)
}

// grid is a launch's extent: x by y blocks of so many threads, with so much dynamic shared memory.
type grid struct{ x, y, threads, sharedBytes int }

// across is a grid with a row of blocks for each row, and a thread for each of its items.
func across(rows, items int) grid {
	threads := min(intmath.RoundUp(max(items, 1), kernels.Warp), 256)
	return grid{x: rows, y: intmath.CeilDiv(items, threads), threads: threads}
}

// byRows is a grid with a block for each row, and a thread for each of its items, up to most.
func byRows(rows, items, most int) grid {
	return grid{x: rows, y: 1, threads: min(intmath.RoundUp(items, kernels.Warp), most)}
}

// launch enqueues k, unless the grid is empty.
func launch[Args any](d *Device, k kernels.Kernel[Args], g grid, args Args) {
	if d.err != nil || g.x == 0 || g.y == 0 {
		return
	}
	d.joinLanes()
	loaded := &d.kernels[k]
	loaded.launches++
	err := loaded.allowShared(g.sharedBytes)
	if err == nil {
		blocks, threads := driver.Dim{X: g.x, Y: g.y}, driver.Dim{X: g.threads}
		err = driver.Launch(loaded.function, blocks, threads, g.sharedBytes, d.overlap && !d.lanes.forked, d.stream, unsafe.Pointer(&args), kernels.All[k].Offsets)
	}
	if err != nil {
		err = fmt.Errorf("kernel %s: %w", k, err)
	}
	d.enqueued(err)
}

// allowShared never lowers the limit, which a recorded pass may rely on.
func (k *loadedKernel) allowShared(bytes int) error {
	if bytes <= k.sharedBytes {
		return nil
	}
	k.sharedBytes = bytes
	return driver.AllowSharedMemory(k.function, bytes)
}

// flag is a bool as kernels take it.
func flag(set bool) int32 {
	if set {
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
