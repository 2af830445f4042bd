//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

// attentionPair is the tensor-core kernels of one kind of head.
type attentionPair struct {
	prefill kernels.Kernel[kernels.PrefillArgs]
	decode  kernels.Kernel[kernels.DecodeArgs]
}

// headKind is a Head of kernels/attention_page.cuh. Its methods repeat the sizes there.
type headKind struct {
	dim    int
	stored device.DType
}

var attentionKernels = map[headKind]attentionPair{
	{32, device.F16}:   {kernels.AttendPrefill32, kernels.AttendDecode32},
	{64, device.F16}:   {kernels.AttendPrefill64, kernels.AttendDecode64},
	{80, device.F16}:   {kernels.AttendPrefill80, kernels.AttendDecode80},
	{96, device.F16}:   {kernels.AttendPrefill96, kernels.AttendDecode96},
	{128, device.F16}:  {kernels.AttendPrefill128, kernels.AttendDecode128},
	{256, device.F16}:  {kernels.AttendPrefill256, kernels.AttendDecode256},
	{512, device.F16}:  {kernels.AttendPrefill512, kernels.AttendDecode512},
	{576, device.F16}:  {kernels.AttendPrefill576, kernels.AttendDecode576},
	{128, device.BF16}: {kernels.AttendPrefill128BF16, kernels.AttendDecode128BF16},
	{256, device.BF16}: {kernels.AttendPrefill256BF16, kernels.AttendDecode256BF16},
	{512, device.BF16}: {kernels.AttendPrefill512BF16, kernels.AttendDecode512BF16},
	{32, device.E4M3}:  {kernels.AttendPrefill32FP8, kernels.AttendDecode32FP8},
	{64, device.E4M3}:  {kernels.AttendPrefill64FP8, kernels.AttendDecode64FP8},
	{80, device.E4M3}:  {kernels.AttendPrefill80FP8, kernels.AttendDecode80FP8},
	{96, device.E4M3}:  {kernels.AttendPrefill96FP8, kernels.AttendDecode96FP8},
	{128, device.E4M3}: {kernels.AttendPrefill128FP8, kernels.AttendDecode128FP8},
	{256, device.E4M3}: {kernels.AttendPrefill256FP8, kernels.AttendDecode256FP8},
	{512, device.E4M3}: {kernels.AttendPrefill512FP8, kernels.AttendDecode512FP8},
	{576, device.E4M3}: {kernels.AttendPrefill576FP8, kernels.AttendDecode576FP8},
}

var wgmmaPrefillKernels = map[headKind]kernels.Kernel[kernels.PrefillArgs]{
	{kernels.WgmmaDim, device.F16}:  kernels.WgmmaPrefill128,
	{kernels.WgmmaDim, device.E4M3}: kernels.WgmmaPrefill128FP8,
}

// biasedPrefillKernels follow Scoring.Bias, which no other tensor-core kernel does.
var biasedPrefillKernels = map[headKind]kernels.Kernel[kernels.PrefillArgs]{
	{64, device.F16}: kernels.AttendPrefill64Biased,
}

// fastAttention finds the tensor-core kernels for a cache.
func (d *Device) fastAttention(spec device.CacheSpec) (attentionPair, bool) {
	dim := spec.Heads.Dim
	k, exists := attentionKernels[headKind{dim, d.cacheType(spec)}]
	return k, exists && spec.Heads.Latent == (dim == kernels.LatentDim) && (spec.IndexDim == 0 || dim == kernels.SparseDim)
}

// parts is how many warps share a head's dimensions.
func (h headKind) parts() int {
	switch {
	case h.dim <= 128:
		return 1
	case h.dim <= 256:
		return 2
	}
	return 4
}

// slabBytes is the size of a Slab whose numbers have that many bytes.
func (h headKind) slabBytes(size int) int {
	chunks, rows := h.dim/h.parts()*size/16, 2*kernels.Page
	if chunks != 2 && chunks != 4 && chunks%8 != 0 {
		chunks |= 1
	}
	if h.dim == kernels.LatentDim {
		rows = kernels.Page
	}
	return rows * chunks * 16
}

// exchangeBytes is the size of an Exchange for so many pages, or 0 if the head has no parts.
func (h headKind) exchangeBytes(pages int) int {
	return min(h.parts()-1, 1) * pages * kernels.Page * kernels.Queries * 4
}

func (h headKind) prefillWarps() int { return min(h.parts(), 2) * kernels.AttentionWarps }

// prefillQueries is how many a block of the prefill kernel takes.
func (h headKind) prefillQueries() int { return h.prefillWarps() / h.parts() * kernels.Queries }

func (h headKind) prefillGrid(heads, tiles int) grid {
	warps := h.prefillWarps()
	shared := kernels.AttentionWarps*kernels.AttentionStages*h.slabBytes(2) + warps*h.exchangeBytes(kernels.AttentionWarps/h.parts())
	if h.stored == device.E4M3 {
		shared += kernels.AttentionWarps * h.slabBytes(1) // where slabs wait to be widened
	}
	return grid{heads * kernels.TileRows / h.prefillQueries(), tiles, warps * kernels.Warp, shared}
}

func (h headKind) decodeGrid(blocksPerPiece, pieces int) grid {
	return grid{blocksPerPiece, pieces, kernels.AttentionThreads, kernels.AttentionWarps * kernels.AttentionStages * (h.slabBytes(2) + h.exchangeBytes(1))}
}
