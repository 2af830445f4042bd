package generate

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"

	"lockstep/device"
	"lockstep/runner"
	"lockstep/runner/schedule"
	"lockstep/text/chat"
	"lockstep/text/grammar"
	"lockstep/text/openai"
	"lockstep/text/tokenizer"
)

// front turns requests into tokens. The lead has one, and the other ranks make theirs when they first meet a schema.
type front struct {
	*Model
	tokenizer *tokenizer.Tokenizer
	template  *chat.Template
	noChat    error   // why there is no template, which fails only chat requests
	markers   markers // of the template
	eos       []int32
	bos       int32 // or -1
	addsBOS   bool  // the tokenizer does, when it adds special tokens
	grammar   func() (*grammar.Vocabulary, error)
}

func newFront(m *Model) (*front, error) {
	f := &front{Model: m, eos: slices.Clone(m.defaults.EOS)}
	var err error
	if f.tokenizer, err = tokenizer.Load(m.Folder.Tokenizer); err != nil {
		return nil, err
	}
	if f.template, f.noChat = chat.Load(m.Folder.Tokenizer, m.options.ChatTemplate); f.noChat == nil {
		f.markers = newMarkers(f.tokenizer, f.template)
	}
	special, err := tokenizer.ReadConfig(m.Folder.Tokenizer)
	if err != nil {
		return nil, err
	}
	// Chat fine-tunes often name their end of turn here and nowhere else.
	f.eos = append(f.eos, f.tokenOf(special.SpecialTokens["eos_token"]))
	f.eos = slices.DeleteFunc(f.eos, f.outside)

	f.bos = f.tokenOf(special.SpecialTokens["bos_token"])
	if m.config.NeedsBOS() && f.bos >= 0 {
		f.tokenizer.EnsureBOS(f.bos)
	}
	added, err := f.tokenizer.Encode("", true)
	f.addsBOS = len(added) > 0 && added[0] == f.bos
	f.grammar = sync.OnceValues(func() (*grammar.Vocabulary, error) { return grammar.NewVocabulary(f.tokenizer, m.config.Vocab, f.eos) })
	return f, err
}

// tokenOf is the one token of a text, or -1.
func (f *front) tokenOf(text string) int32 {
	if ids, err := f.tokenizer.Encode(text, false); err == nil && len(ids) == 1 {
		return ids[0]
	}
	return -1
}

func (f *front) outside(id int32) bool { return id < 0 || int(id) >= f.config.Vocab }

func (f *front) checkIDs(param string, ids []int32) *runner.Failure {
	if i := slices.IndexFunc(ids, f.outside); i >= 0 {
		return openai.Refuse(openai.CodeInvalid, param, "token id %d in %s is outside the model's vocabulary of %d", ids[i], param, f.config.Vocab)
	}
	return nil
}

// prepare checks a subtask's request against the model, and works out what the ranks must do for it.
func (f *front) prepare(s runner.Subtask) (*openai.Request, *work, *runner.Failure) {
	r, failure := openai.Parse(s.Payload)
	if failure != nil {
		return nil, nil, failure
	}
	if r.Stream && !s.Stream {
		return nil, nil, openai.Refuse(openai.CodeUnsupported, "stream", `"stream" is not supported in a batch; remove it`)
	}
	w := &work{Request: schedule.Request{
		Samples: r.Samples, Sampling: f.sampling(r), Stops: r.StopTokens, MinTokens: r.MinTokens,
		Score: r.PromptAlternatives() != device.NoLogprobs, Alternatives: min(r.PromptAlternatives(), f.config.Vocab),
	}}
	biased := slices.Sorted(maps.Keys(r.LogitBias))
	if failure := cmp.Or(f.checkIDs("logit_bias", biased), f.checkIDs("stop_token_ids", r.StopTokens), f.constrain(s.Context(), w, r)); failure != nil {
		return nil, nil, failure
	}
	for _, id := range biased {
		w.Bias = append(w.Bias, device.LogitAdjustment{Token: id, Count: device.Unseen, Bias: r.LogitBias[id]})
	}
	for _, id := range f.defaults.Suppressed { // last, so that no bias undoes it
		if !f.outside(id) {
			w.Bias = append(w.Bias, device.LogitAdjustment{Token: id, Count: device.Unseen, Bias: device.Banned})
		}
	}
	ends := slices.Concat(f.eos, r.StopTokens)
	if !r.IgnoreEOS {
		w.Stops = ends
	}
	if r.MinTokens > 0 {
		w.Early = ends // even with ignore_eos, as in vLLM
	}
	if w.Prompts, failure = f.prompts(s.Context(), r); failure != nil {
		return nil, nil, failure
	}
	if r.Labels != nil {
		if failure := f.scoreLabels(s.Context(), w, r); failure != nil {
			return nil, nil, failure
		}
	}
	// A line keeps its answer whichever source it comes through, and whatever id that gives it.
	name := cmp.Or(r.CustomID, s.ID)
	for i := range w.Prompts {
		// With no seed given, equal prompts in one list must not get equal answers.
		w.Prompts[i].Seed = xxh3.HashStringSeed(name, uint64(f.options.Seed)) + uint64(i*r.Samples)
		if r.Seed != nil {
			w.Prompts[i].Seed = uint64(*r.Seed)
		}
	}
	w.Priority = s.Precedence(r.Choices())
	w.dropsChoices = len(r.Stop) > 0 && len(w.Prompts)*r.Samples > 1
	return r, w, nil
}

func (f *front) sampling(r *openai.Request) device.Sampling {
	d := &f.defaults
	s := device.Sampling{
		Temperature: float32(*cmp.Or(r.Temperature, &d.Temperature)),
		TopP:        max(float32(*cmp.Or(r.TopP, &d.TopP)), math.SmallestNonzeroFloat32),
		TopK:        int32(min(max(*cmp.Or(r.TopK, &d.TopK), 0), f.config.Vocab)),
		MinP:        float32(*cmp.Or(r.MinP, &d.MinP)),
		Logprobs:    int32(min(r.Logprobs, f.config.Vocab)),
		Frequency:   float32(r.FrequencyPenalty),
		Presence:    float32(r.PresencePenalty),
	}
	if penalty := *cmp.Or(r.RepetitionPenalty, &d.RepetitionPenalty); penalty != 1 {
		s.Repetition = float32(penalty)
	}
	return s
}
