package model_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/test/fixture"
)

// storedTensor is a tensor's bytes in a file that is being edited.
type storedTensor struct {
	Shape   []int
	Offsets [2]int `json:"data_offsets"`
	data    []byte
}

// misreading rewrites a checkpoint so that a right reader gets from it what a wrong one would get from the original.
type misreading struct {
	name    string
	folders string // a pattern for the checkpoints in which a reader could make the mistake
	tensors string // a pattern for the names of those that edit gets, in order
	edit    func(tensors []storedTensor)
}

// Patterns for tensors.
const (
	packedCodes = `\.(qweight|weight_packed)$|_blocks$`
	zeroPoints  = `\.(qzeros|weight_zero_point)$`
	scales      = `\.(weight_scale|weight_scale_inv|scales?)$`
	fusedScales = `_proj_(scales|scale_inv)$`
)

// Patterns for folders.
const (
	packedInt4  = `^awq|^gptq|^ct-w4a(16|8$)`
	asymmetric  = `^awq|^gptq-(asym|v2|channel|gpt2)|^ct-(w4a16-(asym|mixtral)|mixed)`
	modelOptFP4 = `^modelopt-(nvfp4|w4a16|mixed)`
	rowsFirst   = `block($|-[^f])|^ct-(w4|w8a16|mixed|mxfp4|nvfp4)|` + modelOptFP4 // with several scales in a row
	fused       = `^mxfp4|fused`
)

var misreadings = []misreading{
	{"the high nibble first", packedInt4 + `|^ct-(mixed|nvfp4)|mxfp4`, packedCodes, eachByte(swapNibbles)},
	{"the high nibble first", modelOptFP4, `(down_proj|w2)\.weight$`, eachByte(swapNibbles)},
	{"the high nibble first in zero points", asymmetric, zeroPoints, eachByte(swapNibbles)},
	{"columns in plain order", `^awq`, packedCodes + "|" + zeroPoints, interleaveNibbles},
	{"the high byte first", `^ct-w8a16`, packedCodes, reverseWords},

	{"stored zero points off by one", asymmetric, zeroPoints, eachByte(lowerNibbles)},
	{"levels off by one", packedInt4, packedCodes, eachByte(lowerNibbles)},
	{"levels off by one", `^ct-w8a16`, packedCodes, eachByte(func(b byte) byte { return max(b, 1) - 1 })},
	{"levels off by one", `^ct-(w8a8|w4a8-bytes)`, `_proj\.weight$`, eachByte(lowerSigned)},
	{"two's complement", packedInt4, packedCodes, eachByte(func(b byte) byte { return b ^ 0x88 })},
	{"exponents off by one", `mxfp4|^fp8-block-mixtral`, scales + "|" + fusedScales, eachByte(func(b byte) byte { return b + 1 })},

	{"the next group's scale", `^awq|^gptq($|-[^c])`, scales, roll(0)},
	{"the next row's scale", `^awq|^gptq`, scales, roll(1)},
	{"the next group's scale", rowsFirst, scales, roll(1)},
	{"the next row's scale", rowsFirst + `|^ct-(w8a8|fp8-channel)`, scales, roll(0)},
	{"the next group's scale", fused, fusedScales, roll(2)},
	{"the next row's scale", fused, fusedScales, roll(1)},
	{"the next expert's scales", fused, fusedScales, roll(0)},
	{"the next expert's scales", `^(awq|gptq|ct|fp8|modelopt).*(moe|mixtral)`, `experts\.[01]\.(down_proj|w2)` + scales, exchange},
	{"the key's scale for the value", `tensor|^modelopt-(fp8|mixed)`, `\.[01]\.self_attn\.[kv]_proj` + scales, exchange},
	{"the gate's global scale for up", `^ct-nvfp4`, `\.0\.mlp\.(gate|up)_proj\.weight_global_scale$`, exchange},
	{"the other dialect's global scale", modelOptFP4 + `|^ct-(nvfp4|mixed)`, `\.weight_(scale_2|global_scale)$`, invert},
}

func eachByte(change func(byte) byte) func([]storedTensor) {
	return func(tensors []storedTensor) {
		for _, t := range tensors {
			for i, b := range t.data {
				t.data[i] = change(b)
			}
		}
	}
}

func swapNibbles(b byte) byte { return b<<4 | b>>4 }

func lowerNibbles(b byte) byte { return (max(b>>4, 1)-1)<<4 | (max(b&0xf, 1) - 1) }

// lowerSigned leaves alone what would leave the range of 4 bits or of 8.
func lowerSigned(b byte) byte {
	if level := int8(b); level == -8 || level == -128 {
		return b
	}
	return b - 1
}

// interleaveNibbles moves nibble i of each word to where AWQ keeps column i.
func interleaveNibbles(tensors []storedTensor) {
	for _, t := range tensors {
		words := device.View[uint32](t.data)
		for i, word := range words {
			words[i] = 0
			for nibble, column := range []int{0, 2, 4, 6, 1, 3, 5, 7} {
				words[i] |= word >> (4 * column) & 0xf << (4 * nibble)
			}
		}
	}
}

func reverseWords(tensors []storedTensor) {
	for _, t := range tensors {
		for word := range slices.Chunk(t.data, 4) {
			slices.Reverse(word)
		}
	}
}

// roll gives each place along an axis the numbers of the next, and the last those of the first.
func roll(axis int) func([]storedTensor) {
	return func(tensors []storedTensor) {
		for _, t := range tensors {
			if axis >= len(t.Shape) {
				continue
			}
			size := len(t.data)
			for _, n := range t.Shape[:axis] {
				size /= n
			}
			step := size / t.Shape[axis]
			for line := range slices.Chunk(t.data, size) {
				copy(line, slices.Concat(line[step:], line[:step]))
			}
		}
	}
}

// exchange swaps the numbers of two tensors.
func exchange(tensors []storedTensor) {
	first := slices.Clone(tensors[0].data)
	copy(tensors[0].data, tensors[1].data)
	copy(tensors[1].data, first)
}

// invert takes the reciprocal of float32 scalars.
func invert(tensors []storedTensor) {
	for _, t := range tensors {
		scalar := device.View[float32](t.data)
		scalar[0] = 1 / scalar[0]
	}
}

// apply returns a rewritten copy of a checkpoint.
func (m misreading) apply(t *testing.T, folder string) string {
	dir := fixture.Copy(t, filepath.Join("quantized", folder), "config.json", nil)
	pattern := regexp.MustCompile(m.tensors)
	editWeights(t, dir, func(entries map[string]any, data []byte) []byte {
		edited := slices.Clone(data)
		var tensors []storedTensor
		for _, name := range slices.Sorted(maps.Keys(entries)) {
			if pattern.MatchString(name) {
				var tensor storedTensor
				entry, err := json.Marshal(entries[name])
				fixture.Must(t, cmp.Or(err, json.Unmarshal(entry, &tensor)))
				tensor.data = edited[tensor.Offsets[0]:tensor.Offsets[1]]
				tensors = append(tensors, tensor)
			}
		}
		m.edit(tensors)
		if bytes.Equal(edited, data) {
			t.Fatalf("%q changes nothing", m.name)
		}
		return edited
	})
	return dir
}

func TestReferencesCatchMisreadWeights(t *testing.T) {
	if testing.Short() {
		t.Skip("runs every checkpoint several times")
	}
	eachQuantized(t, func(t *testing.T, dir string) {
		// Otherwise a failure would prove nothing.
		fixture.Must(t, exact.run(t, dir).MatchFloat32())
		folder, tried := filepath.Base(dir), 0
		for _, m := range misreadings {
			if !regexp.MustCompile(m.folders).MatchString(folder) {
				continue
			}
			tried++
			if exact.run(t, m.apply(t, folder)).MatchFloat32() == nil {
				t.Errorf("it still matches with %s", m.name)
			}
		}
		if tried == 0 {
			t.Error("no misreading applies to it")
		}
	})
}
