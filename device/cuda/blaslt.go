//go:build cuda

package cuda

/*
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// These are the declarations of cublasLt.h, whose enums are all ints, so that building needs no cuBLASLt.
enum { LT_OP_T = 1, LT_COMPUTE_32F = 68, LT_R_32F = 0, LT_REDUCE_IN_COMPUTE_TYPE = 2 };
enum { LT_INVALID_VALUE = 7, LT_ARCH_MISMATCH = 8, LT_NOT_SUPPORTED = 15 };
enum { TRANSA = 3, SM_COUNT_TARGET = 15, A_SCALE_POINTER = 17, B_SCALE_POINTER = 18, A_SCALE_MODE = 31, B_SCALE_MODE = 32 };
enum { SCALE_SCALAR = 0, SCALE_OUTER_VEC = 3, SCALE_VEC128 = 4, SCALE_BLK128x128 = 5 };
enum { MAX_WORKSPACE_BYTES = 1, REDUCTION_SCHEME_MASK = 3, MIN_ALIGNMENT_A_BYTES = 5, MIN_ALIGNMENT_D_BYTES = 8 };
enum { LT_VARIANTS = 8 };

// Descriptors lie on the stack, so a product allocates nothing. Each has twice the room that cuBLAS 12.9 asks for.
typedef struct { uint64_t data[64]; } lt_description;
typedef struct { uint64_t data[16]; } lt_layout, lt_preference;
typedef struct { uint64_t algorithm[8]; size_t workspace; int state; float waves; int reserved[4]; } lt_result;

typedef struct {
	size_t (*version)(void);
	int (*create)(uintptr_t *handle);
	int (*destroy)(uintptr_t handle);
	int (*init_description)(lt_description *, size_t, int compute_type, int scale_type);
	int (*describe)(lt_description *, int attribute, const void *, size_t);
	int (*init_layout)(lt_layout *, size_t, int type, uint64_t rows, uint64_t cols, int64_t leading);
	int (*init_preference)(lt_preference *, size_t);
	int (*prefer)(lt_preference *, int attribute, const void *, size_t);
	int (*heuristic)(uintptr_t handle, lt_description *, lt_layout *a, lt_layout *b, lt_layout *c, lt_layout *d,
	                 lt_preference *, int wanted, lt_result *, int *found);
	int (*check)(uintptr_t handle, lt_description *, lt_layout *a, lt_layout *b, lt_layout *c, lt_layout *d,
	             const uint64_t *algorithm, lt_result *);
	int (*matmul)(uintptr_t handle, lt_description *, const float *alpha, uintptr_t a, lt_layout *, uintptr_t b, lt_layout *,
	              const float *beta, uintptr_t c, lt_layout *, uintptr_t d, lt_layout *, const uint64_t *algorithm,
	              uintptr_t workspace, size_t workspace_bytes, uintptr_t stream);
	uintptr_t handle;
	uint64_t last_algorithm[8];
	int last_as_asked;
} lt_library;

typedef struct {
	int rows, outputs, inputs;
	uintptr_t x, w, dst, x_scales, w_scales;
	int x_stride, w_stride, dst_stride, x_mode, w_mode, input_type, dst_type;
	float factor;
	uintptr_t stream, workspace;
	uint64_t workspace_bytes;
	int32_t multiprocessors;
	int variant, has_algorithm;
	uint64_t algorithm[8];
} lt_product;

static size_t lt_version(lt_library *l) { return l->version(); }
static int lt_create(lt_library *l) { return l->create(&l->handle); }
static int lt_destroy(lt_library *l) { return l->destroy(l->handle); }

// As with cuBLAS, dst = x w^T is asked for as dst^T = w x^T. That is the "TN" layout, which FP8 needs.
// Whatever keeps the library from choosing an algorithm gives LT_NOT_SUPPORTED.
static int lt_multiply(lt_library *l, lt_product p) {
	static const int32_t transposed = LT_OP_T;
	static const uint32_t alignment = 16, reductions = LT_REDUCE_IN_COMPUTE_TYPE;
	static const float zero = 0;
	lt_description how;
	lt_layout w, x, dst;
	lt_preference preference;
	int failed = l->init_description(&how, sizeof how, LT_COMPUTE_32F, LT_R_32F) ||
		l->describe(&how, TRANSA, &transposed, sizeof transposed) ||
		l->init_layout(&w, sizeof w, p.input_type, p.inputs, p.outputs, p.w_stride) ||
		l->init_layout(&x, sizeof x, p.input_type, p.inputs, p.rows, p.x_stride) ||
		l->init_layout(&dst, sizeof dst, p.dst_type, p.outputs, p.rows, p.dst_stride) ||
		l->init_preference(&preference, sizeof preference) ||
		l->prefer(&preference, MAX_WORKSPACE_BYTES, &p.workspace_bytes, sizeof p.workspace_bytes) ||
		l->prefer(&preference, REDUCTION_SCHEME_MASK, &reductions, sizeof reductions) ||
		(p.multiprocessors && l->describe(&how, SM_COUNT_TARGET, &p.multiprocessors, sizeof p.multiprocessors));
	for (int matrix = MIN_ALIGNMENT_A_BYTES; matrix <= MIN_ALIGNMENT_D_BYTES; matrix++) {
		failed = failed || l->prefer(&preference, matrix, &alignment, sizeof alignment);
	}
	if (p.w_mode != SCALE_SCALAR) {
		failed = failed ||
			l->describe(&how, A_SCALE_MODE, &p.w_mode, sizeof p.w_mode) ||
			l->describe(&how, B_SCALE_MODE, &p.x_mode, sizeof p.x_mode) ||
			l->describe(&how, A_SCALE_POINTER, &p.w_scales, sizeof p.w_scales) ||
			l->describe(&how, B_SCALE_POINTER, &p.x_scales, sizeof p.x_scales);
	}
	if (failed) return LT_NOT_SUPPORTED;

	// The library keeps its rankings, so asking again for a shape is quick. An algorithm that was
	// timed for other rows may not take these, even if it passes the check. The first in the ranking then serves.
	lt_result ranked[LT_VARIANTS];
	int found = 0, status = LT_NOT_SUPPORTED;
	for (int chosen = p.has_algorithm || p.variant; chosen >= 0 && status; chosen--) {
		const uint64_t *algorithm = p.algorithm;
		if (chosen && p.has_algorithm) {
			if (l->check(l->handle, &how, &w, &x, &dst, &dst, algorithm, ranked) || ranked[0].workspace > p.workspace_bytes) continue;
		} else {
			int place = chosen ? p.variant : 0;
			if (l->heuristic(l->handle, &how, &w, &x, &dst, &dst, &preference, place + 1, ranked, &found) || found <= place || ranked[place].state) continue;
			algorithm = ranked[place].algorithm;
		}
		memcpy(l->last_algorithm, algorithm, sizeof l->last_algorithm);
		l->last_as_asked = chosen || !(p.has_algorithm || p.variant);
		status = l->matmul(l->handle, &how, &p.factor, p.w, &w, p.x, &x, &zero, p.dst, &dst, p.dst, &dst, algorithm,
			p.workspace, p.workspace_bytes, p.stream);
	}
	return status;
}
*/
import "C"

import (
	"errors"
	"unsafe"

	"lockstep/device"
	"lockstep/device/cuda/tuning"
	"lockstep/device/nvidia/driver"
	"lockstep/device/nvidia/libs"
)

const (
	// fp8Capability is that of Ada, the first GPU with FP8 products.
	fp8Capability = 89
	// ltVariants is how many of the library's algorithms a trial times.
	ltVariants = C.LT_VARIANTS
)

// scaling is a way in which cuBLASLt scales a product. All but unscaled are of FP8 matrices.
type scaling uint8

const (
	// byFactor multiplies all sums by one number.
	byFactor scaling = iota
	// byRow has a scale for each row of the input and of the weight.
	byRow
	// byBlock has one for each 128 x 128 of the weight, and each 128 of a row of the input.
	// The weight's lie row by row, at a multiple of 4 apart. The input's lie column by column.
	byBlock
	unscaled
	scalings
)

var scaleModes = [scalings]struct{ x, w C.int }{
	byFactor: {C.SCALE_SCALAR, C.SCALE_SCALAR},
	byRow:    {C.SCALE_OUTER_VEC, C.SCALE_OUTER_VEC},
	byBlock:  {C.SCALE_VEC128, C.SCALE_BLK128x128},
	unscaled: {C.SCALE_SCALAR, C.SCALE_SCALAR},
}

// blasLt is a cuBLASLt handle. It is of no use, and offers nothing, unless it has been opened.
type blasLt struct {
	library *C.lt_library
	offers  [scalings]bool
	ran     [scalings]bool
	missed  bool          // a weight has lacked its scaling, and the log says so
	choice  tuning.Choice // for the product in hand
}

// scaled is a matrix and, if it is of E4M3, its float32 scales.
type scaled struct{ codes, scales device.Tensor }

// openBLASLt binds the cuBLASLt that cuBLAS was built on, and loaded with it. The two share each lane's workspace.
// Nothing is lost without it but speed, so a failure is only logged.
func (d *Device) openBLASLt(cublas *libs.Library) {
	o, fp8 := &d.options, d.capability >= fp8Capability
	if o.Float32 || o.Plain || !fp8 && !d.mayChoose(tuning.CuBLASLt) {
		return
	}
	l := &C.lt_library{}
	var err error
	for name, function := range map[string]**[0]byte{
		"cublasLtGetVersion": &l.version, "cublasLtCreate": &l.create, "cublasLtDestroy": &l.destroy,
		"cublasLtMatmulDescInit_internal": &l.init_description, "cublasLtMatmulDescSetAttribute": &l.describe,
		"cublasLtMatmulPreferenceInit_internal": &l.init_preference, "cublasLtMatmulPreferenceSetAttribute": &l.prefer,
		"cublasLtMatrixLayoutInit_internal": &l.init_layout, "cublasLtMatmulAlgoGetHeuristic": &l.heuristic, "cublasLtMatmul": &l.matmul,
		"cublasLtMatmulAlgoCheck": &l.check,
	} {
		symbol, missing := cublas.Symbol(name)
		*(*unsafe.Pointer)(unsafe.Pointer(function)) = symbol
		err = errors.Join(err, missing)
	}
	if err == nil {
		err = blasError("cublasLtCreate", C.lt_create(l))
	}
	if err != nil {
		d.options.Log.Warn("cuBLASLt is not usable, so FP8 weights are multiplied in 16 bits", "error", err)
		return
	}
	d.atClose("close cuBLASLt", func() error { return blasError("cublasLtDestroy", C.lt_destroy(l)) })
	// The manual gives the finer scales to Hopper alone.
	fine := d.capability == 90 && C.lt_version(l) >= 120900
	d.lt = blasLt{library: l, offers: [scalings]bool{byFactor: fp8, byRow: fine, byBlock: fine, unscaled: true}}
}

// multiplyLt enqueues dst = factor * x times the transpose of w, with the scales that how names, unless the library
// has no algorithm for that, or gives an error for its arguments. Addresses, strides and widths are multiples of 16 bytes.
func (d *Device) multiplyLt(dst device.Tensor, x, w scaled, how scaling, factor float32) (enqueued bool, err error) {
	b, choice := &d.lt, d.lt.choice
	if !b.offers[how] {
		return false, nil
	}
	if choice.Candidate != tuning.CuBLASLt {
		choice = tuning.Choice{}
	}
	status := C.lt_multiply(b.library, C.lt_product{
		stream: C.uintptr_t(uintptr(driver.StreamPointer(d.stream))), multiprocessors: C.int32_t(d.blas.multiprocessors),
		workspace: C.uintptr_t(address(d.blas.workspace)), workspace_bytes: workspaceBytes,
		variant: C.int(choice.Variant), has_algorithm: C.int(flag(choice.Algorithm != [8]uint64{})),
		algorithm:  *(*[8]C.uint64_t)(unsafe.Pointer(&choice.Algorithm)),
		input_type: blasTypes[x.codes.Type], dst_type: blasTypes[dst.Type],
		rows: C.int(dst.Rows), outputs: C.int(dst.Cols), inputs: C.int(x.codes.Cols), factor: C.float(factor),
		dst: C.uintptr_t(address(dst)), dst_stride: C.int(dst.Stride),
		x: C.uintptr_t(address(x.codes)), x_stride: C.int(x.codes.Stride), x_scales: C.uintptr_t(address(x.scales)), x_mode: scaleModes[how].x,
		w: C.uintptr_t(address(w.codes)), w_stride: C.int(w.codes.Stride), w_scales: C.uintptr_t(address(w.scales)), w_mode: scaleModes[how].w,
	})
	switch status {
	case C.LT_NOT_SUPPORTED:
		return false, nil
	case C.LT_INVALID_VALUE, C.LT_ARCH_MISMATCH:
		return false, blasError("cublasLtMatmul", status)
	}
	b.ran[how] = true
	if choice.Candidate != "" && b.library.last_as_asked != 0 {
		d.candidateOps++
	}
	return true, blasError("cublasLtMatmul", status)
}

func (b *blasLt) lastAlgorithm() [8]uint64 {
	return *(*[8]uint64)(unsafe.Pointer(&b.library.last_algorithm))
}

func (b *blasLt) withdraw(how scaling) { b.offers[how], b.ran[how] = false, false }

// keepChecked withdraws each scaling of FP8 that has not run. After the start-up check, what is left has been checked.
func (b *blasLt) keepChecked() { copy(b.offers[:unscaled], b.ran[:]) }
