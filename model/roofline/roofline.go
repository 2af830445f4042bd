// Package roofline works out the least time that a machine needs for a load of requests. It is arithmetic, and cannot fail.
//
// It is the serial limit: products take the longer of their arithmetic and the reading of their weights, and attention
// and collectives come on top. It leaves out norms, activations and sampling, and takes routing to be even.
package roofline

import (
	"cmp"
	"math"

	"lockstep/device"
)

// Machine is the rates of one GPU, a second.
type Machine struct {
	Bandwidth       float64 // bytes of its memory
	Flops, FP8Flops float64
	// Link is the bytes that it sends to others, and Latency the seconds of the least collective. Without a Link they cost nothing.
	Link, Latency float64
}

// Typical is an H100's. Other GPUs have much the same ratios, but for their links.
func Typical(nvlink bool) Machine {
	m := Machine{Bandwidth: 3e12, Flops: 764e12, FP8Flops: 1400e12, Link: 20e9, Latency: 30e-6}
	if nvlink {
		m.Link, m.Latency = 350e9, 15e-6
	}
	return m
}

// Shard is one rank's part of a decoder.
type Shard struct {
	device.Shapes
	Ranks, Hidden, Layers int
	CacheWidth            int // bytes of each number in the cache
	StateBytes            int // of a sequence's recurrent state
}

// Load is requests of one length, whose prompts start with the same Shared tokens.
type Load struct {
	Requests int `json:"requests"`
	Input    int `json:"input"`
	Output   int `json:"output"`
	Shared   int `json:"shared"`
}

// Seconds is the least time for a load, of which so many requests fit at once. A shared prefix is computed and read once.
func (s Shard) Seconds(m Machine, l Load, atOnce int) float64 {
	n, atOnce := float64(l.Requests), min(atOnce, l.Requests)
	own, picks := l.Input-l.Shared, n*float64(l.Output)
	rows, passes := float64(l.Shared)+n*float64(own+l.Output-1), picks/float64(atOnce)

	var arithmetic, weights float64
	for _, p := range s.Linears {
		met, read, rate := rows, 1.0, m.Flops
		switch {
		case p.HeadRows > 0:
			met = picks
		case p.Chosen > 0:
			share := float64(p.Chosen) / float64(p.Among)
			met, read = rows*share, 1-math.Pow(1-share, float64(atOnce))
		}
		if p.Format.Code == device.FP8 && p.Format.Inputs == device.FP8 {
			rate = cmp.Or(m.FP8Flops, rate)
		}
		matrices := float64(p.Count * max(p.Experts, 1))
		arithmetic += matrices * met * 2 * float64(p.Lines()*p.Inputs) / rate
		weights += matrices * read * passes * float64(p.Format.Bytes(p.Lines(), p.Inputs)) / m.Bandwidth
	}
	seconds := max(arithmetic, weights) + 2*picks*float64(s.StateBytes)/m.Bandwidth

	for _, c := range s.Caches {
		_, kvHeads := c.Heads.KV()
		perPair := float64(4*c.Layers*c.Heads.Count*c.Heads.Dim) / m.Flops
		perPosition := float64(c.Layers*c.Heads.Vectors()*kvHeads*c.Heads.Dim*s.CacheWidth) / m.Bandwidth
		decoded := n * seen(l.Input, l.Input+l.Output-1, c.Window)
		if c.Window == 0 && l.Shared > 0 {
			sharedPairs := n * float64((l.Output-1)*l.Shared)
			decoded -= sharedPairs
			seconds += sharedPairs * max(perPair, perPosition/float64(atOnce))
		}
		seconds += decoded*max(perPosition, perPair) + (seen(0, l.Shared, c.Window)+n*seen(l.Shared, l.Input, c.Window))*perPair
	}

	if s.Ranks > 1 && m.Link > 0 {
		// Each layer has two all-reduces of 16-bit rows. A rank sends nearly twice the bytes of one.
		sent := 2 * float64(s.Ranks-1) / float64(s.Ranks) * rows * float64(2*s.Hidden)
		seconds += float64(2*s.Layers) * (sent/m.Link + passes*m.Latency)
	}
	return seconds
}

// seen adds up the positions that the rows from first to end-1 attend to.
func seen(first, end, window int) float64 {
	upTo := func(rows int) float64 {
		rising := min(rows, cmp.Or(window, rows))
		return float64(rising)*float64(rising+1)/2 + float64(rows-rising)*float64(window)
	}
	return upTo(end) - upTo(first)
}
