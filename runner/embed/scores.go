package embed

import (
	"math"
	"slices"

	"lockstep/device"
	"lockstep/runner"
	"lockstep/text/openai"
)

// scores is the runner.Collector of a request to classify or score. It gets the logits of the inputs in order, some at a time.
type scores struct {
	model          *Model
	request        *openai.PoolingRequest
	inputs, tokens int
	logits         []float32
}

func (s *scores) Add(data []byte) (ended bool) {
	have := len(s.logits)
	s.logits = append(s.logits, make([]float32, len(data)/device.F32.Size())...)
	copy(device.Raw(s.logits[have:]), data)
	return len(s.logits) == s.inputs*s.model.Folder.Config.OutputWidth()
}

func (s *scores) Result() ([]byte, *runner.Failure) {
	// The bound leaves the difference of two logits finite too.
	if slices.ContainsFunc(s.logits, func(v float32) bool { return !(math.Abs(float64(v)) < math.MaxFloat32/2) }) {
		return nil, &runner.Failure{Code: openai.CodeNotFinite, Message: "a logit is not finite; try --dtype float32, and check the weights"}
	}
	rows := slices.Collect(slices.Chunk(s.logits, s.model.Folder.Config.OutputWidth()))
	if s.request.URL == openai.ClassifyURL {
		classes := make([]openai.Class, len(rows))
		for i, row := range rows {
			classes[i] = s.classify(row)
		}
		return openai.Classified(classes, s.model.options.Name, s.tokens), nil
	}
	values := make([]float32, len(rows))
	for i, row := range rows {
		values[i] = s.score(row)
	}
	return s.request.Scored(values, s.model.options.Name, s.tokens), nil
}

// classify follows Transformers' text-classification pipeline. It overwrites the logits.
func (s *scores) classify(logits []float32) openai.Class {
	head := &s.model.Folder.Config.Head
	best := slices.Max(logits)
	class := openai.Class{Label: head.Labels[slices.Index(logits, best)], Probs: logits}
	switch {
	case s.request.Logits || head.Problem == "regression":
	case head.Problem == "multi_label_classification" || len(logits) == 1:
		for i, v := range logits {
			logits[i] = sigmoid(v)
		}
	default:
		var sum float64
		for _, v := range logits {
			sum += math.Exp(float64(v - best))
		}
		for i, v := range logits {
			logits[i] = float32(math.Exp(float64(v-best)) / sum)
		}
	}
	return class
}

// score follows sentence-transformers' CrossEncoder. A second logit is that of the token for "no".
func (s *scores) score(logits []float32) float32 {
	v := logits[0]
	if len(logits) > 1 {
		v -= logits[1]
	}
	switch activation := s.model.recipe.Activation; {
	case s.request.Logits || activation == "Identity":
		return v
	case activation == "Tanh":
		return float32(math.Tanh(float64(v)))
	}
	return sigmoid(v)
}

func sigmoid(v float32) float32 { return float32(1 / (1 + math.Exp(-float64(v)))) }
