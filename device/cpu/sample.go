package cpu

import (
	"math"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// vocabBlock is the number of logits that share a maximum and a partial sum.
const vocabBlock = 256

// Sample implements device.Device.
func (d *Device) Sample(picks, logits device.Tensor, first int) {
	d.sample.picks, d.sample.logits, d.sample.draws, d.sample.tokens = picks, logits, d.batch.Draws[first:], d.batch.Tokens
	d.pool.run(&d.sample, logits.Rows)
}

// sampleOp answers one draw in each task.
type sampleOp struct {
	picks, logits device.Tensor
	draws         []device.Draw
	tokens        []int32 // of the batch
	before        []int32 // the tokens that the batch before picked
}

// remember keeps the tokens in prev, which Sample is about to overwrite.
func (o *sampleOp) remember(prev device.Tensor) {
	o.before = o.before[:0]
	for row := range prev.Rows {
		o.before = append(o.before, device.Picks(prev.Row(row))[0].Token)
	}
}

// pending is the token that a draw's Adjustments lack, or a negative number.
func (o *sampleOp) pending(draw *device.Draw) int32 {
	if !draw.Penalizes() || o.tokens[draw.Row] >= 0 {
		return -1
	}
	return o.before[^o.tokens[draw.Row]]
}

func (o *sampleOp) run(w *worker, row int) {
	draw, pick, logits := &o.draws[row], &device.Picks(o.picks.Row(row))[0], floats(o.logits, row)
	s := newSampler(w, logits)
	top, logTotal := s.top, float32(0)
	if math.IsNaN(float64(top)) {
		pick.Token = device.NotFinite
		return
	}
	if draw.Logprobs != device.NoLogprobs {
		logTotal = float32(math.Log(s.weigh(1, 0)))
		for i, c := range s.likeliest(int(draw.Logprobs)) {
			pick.Top[i] = device.Scored{Token: c.token, Logprob: c.value - top - logTotal}
		}
	}
	if draw.Given {
		pick.Token = draw.Target
	} else {
		pick.Token = s.choose(draw, o.pending(draw))
	}
	if draw.Logprobs != device.NoLogprobs && pick.Token >= 0 {
		pick.Logprob = logits[pick.Token] - top - logTotal
	}
}

// sampler picks from one row of logits, in which a dropped token is device.Banned.
type sampler struct {
	*worker
	logits   []float32
	top      float32   // the largest logit, or NaN
	adjusted []float32 // room for a copy of the logits
	tail     []float32 // the last block, padded
	weights  []float32 // of each token, in whole blocks; stale in a block whose sum is 0
	maxima   []float32 // of each block's logits
	sums     []float32 // of each block's weights
}

func newSampler(w *worker, logits []float32) sampler {
	blocks := intmath.CeilDiv(len(logits), vocabBlock)
	scratch := w.floats((2*blocks+1)*vocabBlock + 2*blocks)
	s := sampler{worker: w}
	s.tail, scratch = scratch[:vocabBlock], scratch[vocabBlock:]
	s.weights, scratch = scratch[:blocks*vocabBlock], scratch[blocks*vocabBlock:]
	s.adjusted, scratch = scratch[:len(logits)], scratch[blocks*vocabBlock:]
	s.maxima, s.sums = scratch[:blocks], scratch[blocks:]
	s.scan(logits)
	return s
}

// scan makes logits the row to pick from.
func (s *sampler) scan(logits []float32) {
	s.logits, s.top = logits, device.Banned
	for i := copy(s.tail, logits[(len(s.maxima)-1)*vocabBlock:]); i < vocabBlock; i++ {
		s.tail[i] = device.Banned
	}
	for b := range s.maxima {
		s.maxima[b] = s.maximum(s.block(b), vocabBlock)
		s.top = max(s.top, s.maxima[b])
	}
}

func (s *sampler) choose(draw *device.Draw, pending int32) int32 {
	if len(draw.Adjustments) > 0 || len(draw.Mask) > 0 || pending >= 0 {
		adjustLogits(s.adjusted, s.logits, draw, pending)
		s.scan(s.adjusted)
	}
	switch {
	case math.IsNaN(float64(s.top)):
		return device.NotFinite
	case s.top == device.Banned:
		return device.NoneAllowed
	case draw.Temperature == 0:
		return s.likeliest(1)[0].token
	case draw.TopK > 0 && int(draw.TopK) < len(s.logits):
		return s.amongTopK(draw)
	}
	return s.amongAll(draw)
}

func (s *sampler) block(b int) *float32 {
	if b == len(s.maxima)-1 {
		return &s.tail[0]
	}
	return &s.logits[b*vocabBlock]
}

// weigh sets the weights to the unnormalised probabilities at a temperature, or to 0 below least, and returns their sum.
func (s *sampler) weigh(temperature, least float32) float64 {
	by := min(1/temperature, math.MaxFloat32)
	var total float64
	for b := range s.sums {
		if s.sums[b] = 0; s.maxima[b] == device.Banned {
			continue
		}
		s.sums[b] = s.expSum(&s.weights[b*vocabBlock], s.block(b), vocabBlock, s.top, by)
		if least > 0 {
			s.sums[b] = s.keepAbove(&s.weights[b*vocabBlock], vocabBlock, math.Nextafter32(least, 0))
		}
		total += float64(s.sums[b])
	}
	return total
}

func (s *sampler) amongTopK(draw *device.Draw) int32 {
	found := s.likeliest(int(draw.TopK))
	weights := s.weights[:0]
	var total, kept float64
	for _, c := range found {
		weight := float32(math.Exp(float64(c.value-s.top) / float64(draw.Temperature)))
		if weight < draw.MinP {
			break
		}
		weights, total = append(weights, weight), total+float64(weight)
	}
	n := 0
	for ; n < len(weights) && kept < float64(draw.TopP)*total; n++ {
		kept += float64(weights[n])
	}
	i, _ := locate(weights[:n], draw.Uniform(0)*kept)
	return found[i].token
}

// amongAll applies top-p without a sort. It draws from all tokens, and accepts
// the draw if the tokens ahead of it weigh less than the threshold. Otherwise it
// draws again from those alone, which still include every token that it may accept.
func (s *sampler) amongAll(draw *device.Draw) int32 {
	left := s.weigh(draw.Temperature, draw.MinP)
	threshold := float64(draw.TopP) * left
	for round := 0; ; round++ {
		b, rest := locate(s.sums, draw.Uniform(round)*left)
		i, _ := locate(s.weights[b*vocabBlock:][:vocabBlock], rest)
		token := b*vocabBlock + i
		if draw.TopP >= 1 {
			return int32(token)
		}
		if left = s.keepAhead(token); left < threshold {
			return int32(token)
		}
	}
}

// keepAhead zeroes the weight of token and of all that rank after it, and returns what is left.
func (s *sampler) keepAhead(token int) float64 {
	weight := s.weights[token]
	home := token / vocabBlock
	for i := token; i < (home+1)*vocabBlock; i++ {
		if s.weights[i] == weight {
			s.weights[i] = 0
		}
	}
	var left float64
	for b := range s.sums {
		pivot := weight
		if b <= home {
			pivot = math.Nextafter32(weight, 0) // an equal weight with a lower id ranks ahead
		}
		if s.sums[b] > 0 {
			s.sums[b] = s.keepAbove(&s.weights[b*vocabBlock], vocabBlock, pivot)
		}
		left += float64(s.sums[b])
	}
	return left
}

// locate finds the weight that covers a point on their running sum, and the
// point's offset within it. Rounding never leads it to a weight of zero.
func locate(weights []float32, point float64) (index int, offset float64) {
	for i, w := range weights {
		if w > 0 {
			index, offset = i, point
			if point -= float64(w); point < 0 {
				break
			}
		}
	}
	return index, offset
}
