package tuning

import (
	"fmt"
	"slices"

	"lockstep/device"
)

// Op is something that a device can do in several ways.
type Op string

// The ops. A Size counts the rows of a batch, but for Prefill the positions that its longest span reaches.
const (
	Product Op = "product"
	Prefill Op = "prefill"
	// Every rank must record the same passes, so the shapes of these two have nothing that differs between ranks.
	Decode Op = "decode"
	Pass   Op = "pass"
)

// Sizes are the largest of each class of sizes for which an op has a choice of its own.
var Sizes = map[Op][]int{
	Product: {16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192},
	Prefill: {256, 1024, 8192},
	Decode:  {256},
	Pass:    {32, 128, 256, 512, 1024},
}

// Class is the entry of Sizes that stands for a size. The last takes all that are larger too.
func (op Op) Class(size int) int {
	sizes := Sizes[op]
	i, _ := slices.BinarySearch(sizes, size)
	return sizes[min(i, len(sizes)-1)]
}

// Shape is what a choice is made for.
type Shape struct {
	Op   Op
	Size int // a Class

	// A Product has these. A Prefill has only the Format's Type, which is the cache's.
	Format                   device.Format     `json:",omitzero"`
	Activation               device.Activation `json:",omitzero"`
	Bias                     bool              `json:",omitzero"`
	OneScale                 bool              `json:",omitzero"` // the weight and its input have one each, which takes other algorithms
	Result                   device.DType      `json:",omitzero"`
	Outputs, Inputs, Experts int               `json:",omitzero"`
}

func (s Shape) String() string {
	if s.Size == 0 {
		return string(s.Op)
	}
	if s.Op != Product {
		return fmt.Sprintf("%s of %d", s.Op, s.Size)
	}
	return fmt.Sprintf("product of %d rows and %d x %d x %d in %s", s.Size, max(s.Experts, 1), s.Outputs, s.Inputs, s.Format)
}

// Choice is a way to run an op. The zero Choice is the proven kernel.
type Choice struct {
	Candidate Candidate
	// Variant is, for CuBLASLt, a place in the library's own ranking, which counts unless there is an Algorithm.
	// For HalfBatches it is the quarters of the GPU that products leave to attention.
	Variant   int       `json:",omitzero"`
	Algorithm [8]uint64 `json:",omitzero"` // a cublasLtMatmulAlgo_t
}

// Chooser tells a device what to run. A device takes the proven kernel if a choice does not suit the op.
type Chooser interface {
	Choose(Shape) Choice
	Uses(Candidate) bool // for any shape
}

// Choose implements Chooser. A Choice makes itself for every shape.
func (c Choice) Choose(Shape) Choice { return c }

// Uses implements Chooser.
func (c Choice) Uses(candidate Candidate) bool { return c.Candidate == candidate }

// Result is the fastest variant of a candidate for a shape.
type Result struct {
	Shape           Shape
	Choice          Choice
	Seconds, Proven float64 // that it takes, and that the proven kernel does
	Mismatch        string  `json:",omitzero"` // describes its first wrong answer
}

// margin is how many times as fast as the choice so far a later one must be, which keeps noise from choosing.
const margin = 1.03

// Table is the Chooser that trials make.
type Table map[Shape]Choice

// NewTable picks among right results, in their order. With force, any of them beats the proven kernel.
func NewTable(results []Result, force bool) Table {
	table, best := Table{}, map[Shape]float64{}
	for _, r := range results {
		seconds, taken := best[r.Shape]
		if !taken {
			seconds = r.Proven
		}
		if r.Seconds*margin <= seconds || force && !taken {
			table[r.Shape], best[r.Shape] = r.Choice, r.Seconds
		}
	}
	return table
}

// Choose implements Chooser.
func (t Table) Choose(s Shape) Choice { return t[s] }

// Uses implements Chooser.
func (t Table) Uses(c Candidate) bool { return t.count(c) > 0 }

func (t Table) count(c Candidate) (shapes int) {
	for _, choice := range t {
		if choice.Candidate == c {
			shapes++
		}
	}
	return shapes
}

// Facts has, for the log, each of the candidates and the number of shapes that it has won.
func (t Table) Facts(candidates []Candidate) (facts []any) {
	for _, c := range candidates {
		facts = append(facts, string(c), t.count(c))
	}
	return facts
}
