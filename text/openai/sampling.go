package openai

import (
	"encoding/json"
	"math"
	"slices"
)

// The range of a repetition penalty, within which no logit overflows.
const (
	MinRepetitionPenalty = 0.001
	MaxRepetitionPenalty = 1000
)

// Sampling is the parameters that pick a token.
type Sampling struct {
	Temperature, TopP, MinP *float64
	TopK                    *int // 0 is off
	Seed                    *int64

	RepetitionPenalty                 *float64
	PresencePenalty, FrequencyPenalty float64
	LogitBias                         map[int32]float32
}

func (s *Sampling) read(b *fields) {
	s.Temperature, s.MinP = b.number("temperature", 0, 2), b.number("min_p", 0, 1)
	if s.TopP = read[float64](b, "top_p", "a number"); s.TopP != nil && (*s.TopP <= 0 || *s.TopP > 1) {
		b.refuse(CodeInvalid, "top_p", "must be above 0 and at most 1, not %v", *s.TopP)
	}
	if s.TopK = b.integer("top_k", -1, math.MaxInt32); s.TopK != nil {
		*s.TopK = max(*s.TopK, 0)
	}
	s.Seed = b.seed("seed")

	s.RepetitionPenalty = b.number("repetition_penalty", MinRepetitionPenalty, MaxRepetitionPenalty)
	s.PresencePenalty, s.FrequencyPenalty = value(b.number("presence_penalty", -2, 2)), value(b.number("frequency_penalty", -2, 2))
	s.LogitBias = value(read[map[int32]float32](b, b.atMost("logit_bias", maxBiases), "an object from token ids to numbers"))
	for _, bias := range s.LogitBias {
		if bias < -100 || bias > 100 {
			b.refuse(CodeInvalid, "logit_bias", "must hold numbers from -100 to 100")
		}
	}
}

// Limits on stops, each of which is looked for after every token.
const (
	MaxStops      = 64
	maxStopBytes  = 1024
	maxStopTokens = 1024
)

// Stopping is the parameters that end an answer.
type Stopping struct {
	MaxTokens   *int
	MinTokens   int
	Stop        []string
	StopTokens  []int32
	IncludeStop bool // in the text
	IgnoreEOS   bool
}

func (s *Stopping) read(b *fields) {
	if limit := b.integer("max_tokens", 0, math.MaxInt32); s.MaxTokens == nil {
		s.MaxTokens = limit
	}
	s.MinTokens = value(b.integer("min_tokens", 0, math.MaxInt32))
	s.IncludeStop, s.IgnoreEOS = b.flag("include_stop_str_in_output"), b.flag("ignore_eos")

	if stop := b.take(b.atMost("stop", MaxStops)); stop.Exists() {
		if !stop.IsArray() {
			stop.Raw = "[" + stop.Raw + "]"
		}
		err := json.Unmarshal([]byte(stop.Raw), &s.Stop)
		if err != nil || slices.ContainsFunc(s.Stop, func(s string) bool { return s == "" || len(s) > maxStopBytes }) {
			b.refuse(CodeInvalid, "stop", "must be a string of 1 to %d bytes, or a list of up to %d of them", maxStopBytes, MaxStops)
		}
	}
	if ids := b.take(b.atMost("stop_token_ids", maxStopTokens)); ids.Exists() {
		if s.StopTokens = tokenIDs(ids); s.StopTokens == nil {
			b.refuse(CodeInvalid, "stop_token_ids", "must be a list of up to %d token ids", maxStopTokens)
		}
	}
}
