package cpu

import (
	"fmt"
	"math"
	"slices"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// router holds a routing, and is the op that makes it.
type router struct {
	spec      device.RouterSpec
	logits    device.Tensor
	perExpert device.PerExpert

	// For each slot.
	experts []int32   // counted from the first that is held; negative if it is not held
	shares  []float32 // and then the shared expert's, for each row

	byExpert []int32 // the slots, sorted
	ends     []int   // of each expert's part of byExpert
	blocks   []block
}

// block is some slots of one expert, which meet its weights together.
type block struct {
	expert int
	slots  []int32
}

func (r *router) Spec() device.RouterSpec { return r.spec }

// NewRouter implements device.Device.
func (d *Device) NewRouter(spec device.RouterSpec) (device.Router, error) {
	slots := spec.MaxRows * spec.Chosen
	return &router{
		spec: spec, experts: make([]int32, slots), shares: make([]float32, spec.MaxRows*spec.Terms()), byExpert: make([]int32, slots),
		ends: make([]int, spec.HeldExperts()), blocks: make([]block, 0, spec.Experts+slots/blockRows),
	}, nil
}

// Route implements device.Device.
func (d *Device) Route(routing device.Router, logits device.Tensor, t device.PerExpert) {
	r := routing.(*router)
	if logits.Cols != r.spec.Logits() {
		panic(fmt.Sprintf("cpu: Route of %v among %d experts", logits.Shape, r.spec.Experts))
	}
	r.logits, r.perExpert, r.experts = logits, t, r.experts[:logits.Rows*r.spec.Chosen]
	d.pool.run(r, intmath.CeilDiv(logits.Rows, rowsPerTask))
	r.group()
}

func (r *router) run(w *worker, task int) {
	n, k := r.spec.Experts, r.spec.Chosen
	padded := intmath.RoundUp(n, group)
	scratch := w.floats(padded + n)
	scores, biased := scratch[:padded], scratch[padded:][:n]
	for row, end := rowsOf(task, r.logits.Rows); row < end; row++ {
		logits, chosen := floats(r.logits, row), r.experts[row*k:][:k]
		var total float32 // NaN if a logit is not finite
		if r.spec.Sigmoid {
			total = r.chooseBySigmoid(chosen, scores, biased, logits[:n])
		} else {
			total = w.chooseBySoftmax(chosen, scores, logits[:n])
		}
		if r.spec.Renormalize && !math.IsNaN(float64(total)) {
			total = 1e-20 // too little to change a sum of softmaxes, the largest of which is 1 here
			for _, e := range chosen {
				total += scores[e]
			}
		}
		for j, e := range chosen {
			r.fill(row*k+j, int(e), scores[e]/total)
		}
		if r.spec.SharedGate {
			r.shares[len(r.experts)+row] = sigmoid(logits[n])
		} else if r.spec.Shared {
			r.shares[len(r.experts)+row] = 1
		}
	}
}

// fill gives a slot its expert and its share.
func (r *router) fill(slot, expert int, share float32) {
	if r.perExpert.Scale.Mem != nil {
		share *= floats(r.perExpert.Scale, 0)[expert]
	}
	if expert -= r.spec.First; expert >= len(r.ends) {
		expert = -1
	}
	r.experts[slot], r.shares[slot] = int32(expert), share
}

// chooseBySoftmax fills chosen and scores, and returns what to divide the scores by.
func (w *worker) chooseBySoftmax(chosen []int32, scores, logits []float32) (total float32) {
	choose(chosen, logits)
	hide(scores[copy(scores, logits):])
	top := w.maximum(&scores[0], len(scores))
	return w.expSum(&scores[0], &scores[0], len(scores), top, 1) + 0*top
}

// chooseBySigmoid does as chooseBySoftmax. It overwrites biased.
func (r *router) chooseBySigmoid(chosen []int32, scores, biased, logits []float32) (total float32) {
	total = 1
	for e, logit := range logits {
		scores[e] = sigmoid(logit)
		total += 0 * logit
	}
	copy(biased, scores)
	if r.perExpert.Bias.Mem != nil {
		for e, bias := range floats(r.perExpert.Bias, 0) {
			biased[e] += bias
		}
	}
	if r.spec.Groups > 0 {
		keepBestGroups(biased, r.spec.Groups, r.spec.ChosenGroups)
	}
	choose(chosen, biased)
	return total
}

func sigmoid(x float32) float32 { return float32(1 / (1 + math.Exp(-float64(x)))) }

// keepBestGroups puts the scores of all other groups below every number.
func keepBestGroups(scores []float32, groups, kept int) {
	var worth [device.MaxExpertGroups]float32
	var best [device.MaxExpertGroups]int32
	size := len(scores) / groups
	for g := range groups {
		members := scores[g*size:][:size]
		choose(best[:2], members)
		worth[g] = members[best[0]] + members[best[1]]
	}
	choose(best[:kept], worth[:groups])
	for g := range groups {
		if !slices.Contains(best[:kept], int32(g)) {
			for e := g * size; e < (g+1)*size; e++ {
				scores[e] = float32(math.Inf(-1))
			}
		}
	}
}

// choose fills chosen with the places of the largest logits, in increasing order.
func choose(chosen []int32, logits []float32) {
	last := len(chosen) - 1
	for e, logit := range logits {
		if e > last && !(logit > logits[chosen[last]]) {
			continue
		}
		j := min(e, last)
		for ; j > 0 && logit > logits[chosen[j-1]]; j-- {
			chosen[j] = chosen[j-1]
		}
		chosen[j] = int32(e)
	}
	slices.Sort(chosen)
}

// group sorts the slots by expert, and cuts them into blocks.
func (r *router) group() {
	clear(r.ends)
	for _, e := range r.experts {
		if e >= 0 {
			r.ends[e]++
		}
	}
	r.blocks = r.blocks[:0]
	first := 0
	for e, count := range r.ends {
		blocks := intmath.CeilDiv(count, blockRows)
		for b := range blocks {
			r.blocks = append(r.blocks, block{e, r.byExpert[first+b*count/blocks : first+(b+1)*count/blocks]})
		}
		r.ends[e], first = first, first+count
	}
	for slot, e := range r.experts {
		if e >= 0 {
			r.byExpert[r.ends[e]] = int32(slot)
			r.ends[e]++
		}
	}
}
