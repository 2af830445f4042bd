package embed

import (
	"cmp"
	"math"

	"lockstep/device"
	"lockstep/runner"
	"lockstep/text/openai"
)

// answer is the runner.Collector of a request for embeddings. It gets the pooled rows of the inputs in order, some at a time.
type answer struct {
	model      *Model
	lengths    []int // of the inputs
	tokens     int   // their sum
	dimensions int   // that the request asks for, or 0
	response   openai.Embeddings
	failure    *runner.Failure
}

func (a *answer) Add(data []byte) (ended bool) {
	vector := make([]float32, a.model.Folder.Config.OutputWidth())
	for len(data) > 0 {
		data = data[copy(device.Raw(vector), data):]
		if a.failure = a.add(vector); a.failure != nil {
			return true
		}
	}
	return a.response.Count() == len(a.lengths)
}

func (a *answer) add(vector []float32) *runner.Failure {
	// A request's dimensions are cut before normalising, as at OpenAI, and the model's after, as in sentence-transformers.
	vector = vector[:cmp.Or(a.dimensions, len(vector))]
	var squares float64
	for _, v := range vector {
		squares += float64(v) * float64(v)
	}
	scale := 1.0
	if recipe := a.model.recipe; recipe.Normalize {
		scale = 1 / max(math.Sqrt(squares), 1e-12)
	} else if recipe.RootLength() {
		scale = math.Sqrt(float64(a.lengths[a.response.Count()]))
	}
	if length := math.Sqrt(squares) * scale; math.IsNaN(length) || length > math.MaxFloat32 {
		return &runner.Failure{Code: openai.CodeNotFinite, Message: "the embedding is not finite; try --dtype float32, and check the weights"}
	}
	for i, v := range vector {
		vector[i] = float32(float64(v) * scale)
	}
	a.response.Add(vector[:min(len(vector), a.model.Dimensions())])
	return nil
}

func (a *answer) Result() ([]byte, *runner.Failure) {
	if a.failure != nil {
		return nil, a.failure
	}
	return a.response.Finish(a.model.options.Name, a.tokens), nil
}
