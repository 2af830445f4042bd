package opcheck

import (
	"math"

	"lockstep/device"
)

func streamCases() []Case {
	return []Case{
		quick("Streams", streams(3, 2, 37)),
		thorough("Streams/wide", streams(9, 4, 1030)),
		quickFor(NGramFeature, "GateStreams", gateStreams(4, 2, 37)),
		thorough("GateStreams/wide", gateStreams(9, 3, 1030)),
	}
}

func streams(rows, count, width int) func(*bench) {
	return func(b *bench) {
		b.normStreams(device.F32, rows, count, width, false)
		b.normStreams(b.d.InputType(device.BF16), rows, count, width, true)
		b.mixStreams(device.F32, rows, count, width)
		b.mixStreams(b.d.InputType(device.BF16), rows, count, width)
	}
}

// normStreams works in place unless it injects.
func (b *bench) normStreams(out device.DType, rows, count, width int, inject bool) {
	x, gains := b.random(device.F32, rows, count*width), b.random(device.F32, count, width)
	delta, logits := b.random(device.F32, rows, width), b.random(device.F32, rows, count)
	norm, in := device.StreamNorm{Gains: b.upload(gains), Eps: 0.05}, device.Injection{}
	var sums, normed []float64
	for r := range rows {
		for s := range count {
			stream, _ := wide(x.row(r)[s*width:][:width])
			for i := 0; inject && i < width; i++ {
				stream[i] += 2 * logistic(logits.row(r)[s]) * float64(delta.row(r)[i])
			}
			sums, normed = append(sums, stream...), append(normed, normalized(stream, gains.row(s), norm.Eps)...)
		}
	}
	near := func(want []float64) func(r, c int) (float64, float64) {
		return func(r, c int) (float64, float64) { return want[r*x.Cols+c], 1e-5 * (1 + math.Abs(want[r*x.Cols+c])) }
	}
	if !inject {
		b.expect("NormStreams in place", out, rows, x.Cols, func(dst device.Tensor) {
			b.d.Write(dst, x.Mem.(device.HostMemory))
			b.d.NormStreams(dst, dst, in, norm)
		}, near(normed))
		return
	}
	in = device.Injection{Delta: b.upload(delta), Logits: b.upload(logits)}
	b.expect("NormStreams' streams", device.F32, rows, x.Cols, func(streams device.Tensor) {
		b.d.Write(streams, x.Mem.(device.HostMemory))
		b.expect("NormStreams", out, rows, x.Cols, func(dst device.Tensor) { b.d.NormStreams(dst, streams, in, norm) }, near(normed))
	}, near(sums))
}

func (b *bench) mixStreams(t device.DType, rows, count, width int) {
	x, gates := b.random(t, rows, count*width), b.random(device.F32, rows, count*width)
	b.expect("MixStreams of "+t.String(), device.F32, rows, width,
		func(dst device.Tensor) { b.d.MixStreams(dst, b.upload(x), b.upload(gates)) },
		func(r, c int) (mean, slack float64) {
			for ; c < x.Cols; c += width {
				mean += float64(x.row(r)[c]) * logistic(gates.row(r)[c]) / float64(count)
			}
			return mean, 1e-5
		})
}

// gateStreams has a row whose scores are zero, and one whose scores are below the least.
func gateStreams(rows, count, width int) func(*bench) {
	return func(b *bench) {
		queries := newMatrix(device.F32, rows, count*width, func(i int) float32 {
			return float32(b.rng.NormFloat64() * []float64{0, 1e-9, 1}[min(i/(count*width), 2)])
		})
		keys, value := b.random(device.F32, rows, count*width), b.random(device.F32, rows, width)
		b.expect("GateStreams", device.F32, rows, keys.Cols, func(dst device.Tensor) {
			b.d.Write(dst, keys.Mem.(device.HostMemory))
			b.d.GateStreams(dst, b.upload(queries), dst, b.upload(value))
		}, func(r, c int) (float64, float64) {
			score, _ := dot(queries.row(r)[c-c%width:][:width], keys.row(r)[c-c%width:][:width])
			root := math.Sqrt(max(math.Abs(score)/math.Sqrt(float64(width)), device.LeastGateScore))
			if score == 0 {
				root = 0
			}
			v := float64(value.row(r)[c%width])
			return v * logistic(float32(math.Copysign(root, score))), 2e-5 * math.Abs(v)
		})
	}
}
