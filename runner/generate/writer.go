package generate

import (
	"slices"
	"unicode/utf8"

	"lockstep/device"
	"lockstep/runner/schedule"
	"lockstep/text/openai"
	"lockstep/text/tokenizer"
)

// writer turns the tokens of one choice into its text, and finds where that ends.
type writer struct {
	*openai.Choice
	stopping *openai.Stopping
	decoder  *tokenizer.Decoder
	chars    int // in Text
	skipped  []skipped

	// What a stream has had of the choice.
	sentText, sentTokens int
	opened               bool
}

// add takes a pick with its alternatives, the end of the sequence, or both.
func (w *writer) add(scored []device.Scored, end schedule.End) {
	seen := len(w.Text)
	if len(scored) > 0 {
		token := scored[0].Token
		w.Tokens = append(w.Tokens, openai.Token{Scored: scored[0], Top: scored[1:], Offset: w.chars + w.decoder.HeldBefore(token)})
		if end != schedule.Stopped && len(w.Tokens) > w.stopping.MinTokens {
			w.noteSkipped(token)
		}
		if end != schedule.Stopped || w.stopping.IncludeStop {
			w.Text = w.decoder.Append(w.Text, token)
		}
		if end == schedule.Stopped && slices.Contains(w.stopping.StopTokens, token) {
			w.StopReason = token
		}
	}
	if end != schedule.NotEnded {
		w.Text = w.decoder.Flush(w.Text)
	}
	w.chars += utf8.RuneCount(w.Text[seen:])

	switch {
	case len(w.Tokens) > w.stopping.MinTokens && w.cutAtStop(seen), end == schedule.Stopped, end == schedule.Complete:
		w.FinishReason = "stop"
	case end == schedule.Length:
		w.FinishReason = "length"
	}
}
