package openai

import (
	"slices"

	"lockstep/device"
)

const (
	maxAnswerLabels = 1024
	maxLabelBytes   = 1024
)

// Label is one of a request's labels, as the model rates it.
type Label struct {
	Logprob     float64 // that it is the whole answer
	Probability float64 // the same, given that one of the labels is
}

func (r *Request) readLabels(b *fields) {
	const name = "labels"
	given := read[[]string](b, b.atMost(name, maxAnswerLabels), "a list of strings")
	if given == nil {
		return
	}
	r.Labels = *given
	distinct := slices.Compact(slices.Sorted(slices.Values(r.Labels)))
	if len(distinct) < max(len(r.Labels), 2) || slices.ContainsFunc(distinct, func(s string) bool { return s == "" || len(s) > maxLabelBytes }) {
		b.refuse(CodeInvalid, name, "must list 2 to %d different strings of 1 to %d bytes", maxAnswerLabels, maxLabelBytes)
	}
	for _, other := range []struct {
		name string
		set  bool
	}{
		{r.FormatParam, r.FormatParam != ""}, {"n", r.Samples > 1}, {"several prompts", len(r.Prompts) > 1}, {"stream", r.Stream}, {"echo", r.Echo},
		{"logprobs", r.Logprobs != device.NoLogprobs}, {"prompt_logprobs", r.PromptLogprobs != device.NoLogprobs}, {"logit_bias", len(r.LogitBias) > 0},
		{"return_token_ids", r.ReturnTokenIDs}, {"add_generation_prompt false", r.NoGenerationPrompt},
	} {
		if other.set {
			b.refuse(CodeInvalid, name, "cannot go with %s, since labels are scored and nothing is generated", other.name)
		}
	}
}

func (w *response) labels(rated []Label) {
	i := 0
	list(w.raw(`,"labels":`), rated, func(l *Label) {
		w.raw(`{"label":`).text([]byte(w.Labels[i])).raw(`,"probability":`).float64(l.Probability).raw(`,"logprob":`).float(float32(l.Logprob)).raw("}")
		i++
	})
}
