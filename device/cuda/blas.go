//go:build cuda

package cuda

/*
#include <stddef.h>
#include <stdint.h>

// These are the declarations of cublas_api.h, whose enums are all ints, so that
// building needs no cuBLAS. Handles and device addresses cross as integers.
enum { OP_N = 0, OP_T = 1, COMPUTE_32F = 68, GEMM_DEFAULT = -1, DISALLOW_REDUCED_PRECISION_REDUCTION = 16 };
enum { MAJOR_VERSION = 0, MINOR_VERSION = 1, PATCH_LEVEL = 2 };
enum { R_32F = 0, R_16F = 2, R_16BF = 14, R_8F_E4M3 = 28 };

static int create(void *f, uintptr_t *handle) { return ((int (*)(void **))f)((void **)handle); }
static int destroy(void *f, uintptr_t handle) { return ((int (*)(void *))f)((void *)handle); }
static int get_property(void *f, int which, int *value) { return ((int (*)(int, int *))f)(which, value); }
static int set_stream(void *f, uintptr_t handle, uintptr_t stream) { return ((int (*)(void *, void *))f)((void *)handle, (void *)stream); }
static int set_number(void *f, uintptr_t handle, int number) { return ((int (*)(void *, int))f)((void *)handle, number); }

static int set_workspace(void *f, uintptr_t handle, uintptr_t workspace, size_t bytes) {
	return ((int (*)(void *, void *, size_t))f)((void *)handle, (void *)workspace, bytes);
}

typedef int gemm_ex(void *handle, int transa, int transb, int m, int n, int k, const void *alpha,
                    const void *a, int a_type, int lda, const void *b, int b_type, int ldb, const void *beta,
                    void *c, int c_type, int ldc, int compute_type, int algorithm);

// A row-major matrix is its own transpose to column-major cuBLAS, so dst = x w^T is asked for as dst^T = w x^T.
static int gemm(void *f, uintptr_t handle, int rows, int outputs, int inputs, int input_type,
                   uintptr_t x, int x_stride, uintptr_t w, int w_stride, uintptr_t dst, int dst_stride, int dst_type) {
	static const float one = 1, zero = 0;
	return ((gemm_ex *)f)((void *)handle, OP_T, OP_N, outputs, rows, inputs, &one,
		(void *)w, input_type, w_stride, (void *)x, input_type, x_stride, &zero,
		(void *)dst, dst_type, dst_stride, COMPUTE_32F, GEMM_DEFAULT);
}

typedef int gemm_strided_batched_ex(void *handle, int transa, int transb, int m, int n, int k, const void *alpha,
                                    const void *a, int a_type, int lda, long long a_step, const void *b, int b_type, int ldb,
                                    long long b_step, const void *beta, void *c, int c_type, int ldc, long long c_step,
                                    int count, int compute_type, int algorithm);

// The heads lie side by side in x and in dst, and one after the other in w.
static int gemm_heads(void *f, uintptr_t handle, int heads, int rows, int outputs, int inputs, int type,
                      uintptr_t x, int ldx, uintptr_t w, int ldw, uintptr_t dst, int ldd, int dst_type) {
	static const float one = 1, zero = 0;
	return ((gemm_strided_batched_ex *)f)((void *)handle, OP_T, OP_N, outputs, rows, inputs, &one,
		(void *)w, type, ldw, (long long)outputs * ldw, (void *)x, type, ldx, inputs, &zero,
		(void *)dst, dst_type, ldd, outputs, heads, COMPUTE_32F, GEMM_DEFAULT);
}
*/
import "C"

import (
	"cmp"
	"fmt"
	"unsafe"

	"gorgonia.org/cu"

	"lockstep/device"
	"lockstep/device/nvidia/driver"
	"lockstep/device/nvidia/libs"
)

// workspaceBytes is what NVIDIA recommends for Hopper. With a workspace of its
// own cuBLAS allocates nothing in a GEMM, which can therefore be captured.
const workspaceBytes = 32 << 20

var blasTypes = [...]C.int{device.F32: C.R_32F, device.F16: C.R_16F, device.BF16: C.R_16BF, device.E4M3: C.R_8F_E4M3}

var blasStatuses = map[C.int]string{
	1: "NOT_INITIALIZED", 3: "ALLOC_FAILED", 7: "INVALID_VALUE", 8: "ARCH_MISMATCH",
	11: "MAPPING_ERROR", 13: "EXECUTION_FAILED", 14: "INTERNAL_ERROR", 15: "NOT_SUPPORTED",
}

// blas is a cuBLAS handle on a lane's stream.
type blas struct {
	library           *libs.Library
	handle            C.uintptr_t
	workspace         device.Tensor
	multiprocessors   int // that its products aim to fill, or 0 for all
	gemmEx, batchedEx unsafe.Pointer
}

func blasError(call string, status C.int) error {
	if status == 0 {
		return nil
	}
	return fmt.Errorf("%s: CUBLAS_STATUS_%s", call, cmp.Or(blasStatuses[status], fmt.Sprint(status)))
}

// versionOf gives the major version, the minor one and the patch.
func versionOf(library *libs.Library) (version [3]C.int, err error) {
	getProperty, err := library.Symbol("cublasGetProperty")
	for i, property := range []C.int{C.MAJOR_VERSION, C.MINOR_VERSION, C.PATCH_LEVEL} {
		if err == nil {
			err = blasError("cublasGetProperty", C.get_property(getProperty, property, &version[i]))
		}
	}
	return version, err
}

// knowsThisGPU passes over a cuBLAS from before the GPU, which would load and then fail.
func (d *Device) knowsThisGPU(library *libs.Library) error {
	v, err := versionOf(library)
	if err == nil && d.capability >= 100 && v[0] == 12 && v[1] < 8 {
		return fmt.Errorf("%s is cuBLAS %d.%d, and the %s needs 12.8 or later", library.Path, v[0], v[1], d.facts.GPU)
	}
	d.facts.CUBLAS, d.facts.CUBLASPath = fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]), library.Path
	return err
}

func (d *Device) openBLAS() error {
	library, err := libs.CUBLAS(driver.Version(), d.knowsThisGPU)
	if err != nil {
		return err
	}
	if d.blas, err = d.newBLAS(library, d.stream); err == nil {
		d.openBLASLt(library)
	}
	return err
}

func (d *Device) newBLAS(library *libs.Library, stream cu.Stream) (_ *blas, err error) {
	symbol := func(name string) (f unsafe.Pointer) {
		if err == nil {
			f, err = library.Symbol(name)
		}
		return f
	}
	create, destroy := symbol("cublasCreate_v2"), symbol("cublasDestroy_v2")
	setStream, setWorkspace, setMathMode := symbol("cublasSetStream_v2"), symbol("cublasSetWorkspace_v2"), symbol("cublasSetMathMode")
	gemmEx, batchedEx := symbol("cublasGemmEx"), symbol("cublasGemmStridedBatchedEx")
	if err != nil {
		return nil, err
	}
	workspace, err := d.reserve(device.Dense(device.F32, 1, workspaceBytes/4))
	if err != nil {
		return nil, err
	}

	var handle C.uintptr_t
	if err := blasError("cublasCreate", C.create(create, &handle)); err != nil {
		return nil, fmt.Errorf("start %s: %w; check that the GPU has free memory, and that the driver supports this cuBLAS", library.Path, err)
	}
	d.atClose("close cuBLAS", func() error { return blasError("cublasDestroy", C.destroy(destroy, handle)) })
	return &blas{library: library, handle: handle, workspace: workspace, gemmEx: gemmEx, batchedEx: batchedEx}, cmp.Or(
		// Setting the stream resets the workspace, so it comes first.
		blasError("cublasSetStream", C.set_stream(setStream, handle, C.uintptr_t(uintptr(driver.StreamPointer(stream))))),
		blasError("cublasSetWorkspace", C.set_workspace(setWorkspace, handle, C.uintptr_t(address(workspace)), workspaceBytes)),
		// The mode is otherwise the default, in which float32 GEMMs do not use TF32.
		blasError("cublasSetMathMode", C.set_number(setMathMode, handle, C.DISALLOW_REDUCED_PRECISION_REDUCTION)),
	)
}

// aimAt has later products leave the other multiprocessors free. 0 is all of them.
func (b *blas) aimAt(multiprocessors int) error {
	if multiprocessors == b.multiprocessors {
		return nil
	}
	b.multiprocessors = multiprocessors
	setTarget, err := b.library.Symbol("cublasSetSmCountTarget")
	if err != nil {
		return err
	}
	return blasError("cublasSetSmCountTarget", C.set_number(setTarget, b.handle, C.int(multiprocessors)))
}

// gemm enqueues dst = x times the transpose of w, with float32 sums. No extent is 0.
func (b *blas) gemm(dst, x, w device.Tensor) error {
	return blasError("cublasGemmEx", C.gemm(b.gemmEx, b.handle, C.int(x.Rows), C.int(w.Rows), C.int(w.Cols), blasTypes[w.Type],
		C.uintptr_t(address(x)), C.int(x.Stride), C.uintptr_t(address(w)), C.int(w.Stride),
		C.uintptr_t(address(dst)), C.int(dst.Stride), blasTypes[dst.Type]))
}

// gemmHeads is gemm for each of so many heads.
func (b *blas) gemmHeads(dst, x, w device.Tensor, heads int) error {
	return blasError("cublasGemmStridedBatchedEx", C.gemm_heads(b.batchedEx, b.handle, C.int(heads),
		C.int(x.Rows), C.int(w.Rows/heads), C.int(w.Cols), blasTypes[w.Type],
		C.uintptr_t(address(x)), C.int(x.Stride), C.uintptr_t(address(w)), C.int(w.Stride),
		C.uintptr_t(address(dst)), C.int(dst.Stride), blasTypes[dst.Type]))
}
