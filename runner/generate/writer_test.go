package generate

import (
	"slices"
	"strings"
	"testing"

	"lockstep/device"
	"lockstep/runner/schedule"
	"lockstep/test/fixture"
	"lockstep/text/openai"
	"lockstep/text/tokenizer"
)

// write gives a writer ids until it ends. It calls each, unless that is nil, after every id.
func write(tokens *tokenizer.Tokenizer, stopping openai.Stopping, ids []int32, each func(*writer)) *writer {
	w := &writer{Choice: new(openai.Choice), stopping: &stopping, decoder: tokens.NewDecoder(true, false)}
	for i := 0; i < len(ids) && w.FinishReason == ""; i++ {
		if w.add([]device.Scored{{Token: ids[i]}}, schedule.NotEnded); each != nil {
			each(w)
		}
	}
	return w
}

func TestTextEndsAtTheTokenThatCompletesAStop(t *testing.T) {
	// In llama2's, the newline and each byte of the snowman are byte tokens.
	for _, name := range []string{"llama2", "llama3"} {
		tokens, err := tokenizer.Load(styleDir(name))
		fixture.Must(t, err)
		for _, c := range []struct {
			openai.Stopping
			upTo, want string
		}{
			{openai.Stopping{Stop: []string{"\n"}}, "the☃\n", "the☃"},
			{openai.Stopping{Stop: []string{"e☃"}}, "the☃", "th"},
			{openai.Stopping{Stop: []string{"☃\n"}, IncludeStop: true}, "the☃\n", "the☃\n"},
			{openai.Stopping{Stop: []string{"the"}, MinTokens: 5, IncludeStop: true}, "the☃\nthe", "the☃\nthe"},
		} {
			ids, _ := tokens.Encode("the☃\nthe end", false)
			needed, _ := tokens.Encode(c.upTo, false)
			w := write(tokens, c.Stopping, ids, nil)
			if string(w.Text) != c.want || len(w.Tokens) != len(needed) || w.StopReason != c.Stop[0] {
				t.Errorf("%s, %+v: got %q in %d tokens, want %d", name, c, w.Text, len(w.Tokens), len(needed))
			}
		}
	}
}

func TestAStopMaySpellSkippedTokens(t *testing.T) {
	tokens, err := tokenizer.Load(styleDir("llama3"))
	fixture.Must(t, err)
	ids, _ := tokens.Encode("the plan<s>ranks</s><s>step together", false)
	for stop, want := range map[string]string{
		"<s>":         "the plan",
		"</s>":        "the planranks",
		"plan<s>rank": "the ",
		"</s><s>step": "the planranks",
		"<s>step":     "the planranks",
		"ranksstep":   "the plan",
		"<s>x":        "the planranksstep together",
		"s>":          "the planranksstep together", // only part of a token that is not in the text
	} {
		// A stream never sends what is later cut.
		w := write(tokens, openai.Stopping{Stop: []string{stop}}, ids, func(w *writer) { w.sentText = w.settled() })
		if stopped := w.StopReason == stop; string(w.Text) != want || stopped != (want != "the planranksstep together") {
			t.Errorf("%q: got %q and the reason %v, want %q", stop, w.Text, w.StopReason, want)
		}
	}
}

// The lead looks for stops between two steps of all its requests.
func TestManySkippedTokensKeepAStopCheap(t *testing.T) {
	tokens, err := tokenizer.Load(styleDir("llama3"))
	fixture.Must(t, err)
	stop := strings.Repeat("<s>", 300) + "the"
	ids, _ := tokens.Encode("ranks"+strings.Repeat("<s>", 1200)+"the end", false)
	w := write(tokens, openai.Stopping{Stop: []string{stop}}, ids[:1100], nil)
	if allocations := testing.AllocsPerRun(10, func() { w.cutAtStop(len(w.Text)) }); allocations > 100 {
		t.Errorf("looking for the stop took %v allocations", allocations)
	}
	if w = write(tokens, *w.stopping, ids, nil); string(w.Text) != "ranks" || w.StopReason != stop {
		t.Errorf("got %q and the reason %.20v", w.Text, w.StopReason)
	}
}

func TestSkippedTokensAmongHeldBytes(t *testing.T) {
	tokens, err := tokenizer.Load(styleDir("llama2"))
	fixture.Must(t, err)
	// Each byte of the newline and the snowman is a token, and the decoder holds them all back.
	ids, _ := tokens.Encode("the\n☃", false)
	special, _ := tokens.Encode("</s>", false)
	last := len(ids) - 1
	ids = slices.Concat(ids[:last-2], special, ids[last-2:last], special, ids[last:], special)
	if w := write(tokens, openai.Stopping{Stop: []string{"☃</s>"}}, ids, nil); string(w.Text) != "the\n" {
		t.Errorf("got %q", w.Text)
	}
}
