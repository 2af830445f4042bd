package device

// StreamOps serve a model with several residual streams. A row holds them side by side, in equal runs of columns.
type StreamOps interface {
	// NormStreams adds to each stream of x its share of a delta, unless in is the zero Injection.
	// It sets each stream of dst, which is F32 or of any input type, to the norm of that of x. dst may be x.
	NormStreams(dst, x Tensor, in Injection, n StreamNorm)
	// MixStreams sets dst, which has one stream, to the mean of the streams of x * sigmoid(gates). x may be of any input type.
	MixStreams(dst, x, gates Tensor)
	// GateStreams sets each stream of dst to value, which has one, times sigmoid(sign(s) * sqrt(max(|s|, LeastGateScore))).
	// s is the dot product of that stream of queries and of keys, over the square root of its width. dst may be keys.
	GateStreams(dst, queries, keys, value Tensor)
}

// LeastGateScore is Qwen4's constant in GateStreams.
const LeastGateScore = 1e-6

// Injection adds Delta * 2 * sigmoid(logit) to each stream. Logits has a column for each stream.
type Injection struct{ Delta, Logits Tensor }

// StreamNorm takes each stream v to v / sqrt(mean(v²) + Eps) * gain.
type StreamNorm struct {
	Gains Tensor // a row for each stream
	Eps   float32
}
