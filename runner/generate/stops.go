package generate

import (
	"bytes"
	"slices"
	"strings"

	"lockstep/text/openai"
)

// skipped is a special token that was left out of a choice's text, and that a stop string spells.
type skipped struct {
	at        int // in the text
	text      string
	spelledBy [openai.MaxStops]bool
}

// view is the end of a text as one stop string sees it: with the skipped tokens that it spells put back.
type view struct {
	text     []byte
	from     int        // where it starts in the choice's text
	restored []*skipped // in it
}

// viewFor returns enough of text for a match of stop string i that reaches past its first seen bytes.
func (w *writer) viewFor(i int, text []byte, seen int) view {
	size := len(w.stopping.Stop[i])
	v := view{from: max(seen-size+1, 0)}
	room := 2 * size // for the latest token, and what a match may hold before it
	// Each has a byte at least, so no match holds more of them than this.
	recent := w.skipped[max(len(w.skipped)-size, 0):]
	for j := len(recent) - 1; j >= 0 && recent[j].at >= v.from; j-- {
		s := &recent[j]
		if !s.spelledBy[i] || s.at > len(text) {
			continue
		}
		if room -= len(s.text); room < 0 {
			v.from = s.at
			break
		}
		v.restored = append(v.restored, s)
	}
	if v.restored == nil {
		v.text = text[v.from:]
		return v
	}
	slices.Reverse(v.restored)
	done := v.from
	for _, s := range v.restored {
		v.text = append(append(v.text, text[done:s.at]...), s.text...)
		done = s.at
	}
	v.text = append(v.text, text[done:]...)
	return v
}

// inText turns a place in the view into one in the choice's text.
func (v view) inText(at int) int {
	at += v.from
	for _, s := range v.restored {
		if at > s.at {
			at = max(at-len(s.text), s.at)
		}
	}
	return at
}

// certain is the text with what the decoder holds back, if that is whole characters.
// SentencePiece holds back a run of byte tokens, as its newlines are, which may already spell a stop.
func (w *writer) certain() []byte {
	ahead := *w.decoder
	if text := ahead.Flush(w.Text); !bytes.HasSuffix(text, []byte("\ufffd")) {
		return text
	}
	return w.Text
}

// noteSkipped remembers a token that the decoder skips, if a stop string spells it.
func (w *writer) noteSkipped(token int32) {
	text := w.decoder.Skipped(token)
	if text == "" {
		return
	}
	s := skipped{text: text}
	for i, stop := range w.stopping.Stop {
		s.spelledBy[i] = strings.Contains(stop, text)
	}
	if !slices.Contains(s.spelledBy[:], true) {
		return
	}
	s.at = len(w.certain())
	if len(w.skipped) > 0 {
		s.at = max(s.at, w.skipped[len(w.skipped)-1].at) // half a character shortens what is certain
	}
	w.skipped = append(w.skipped, s)
}

// cutAtStop ends the text at the earliest stop string that reaches past its first seen bytes.
func (w *writer) cutAtStop(seen int) bool {
	if len(w.stopping.Stop) == 0 {
		return false
	}
	text := w.certain()
	start, end, found := 0, 0, ""
	for index, stop := range w.stopping.Stop {
		v := w.viewFor(index, text, seen)
		if i := bytes.Index(v.text, []byte(stop)); i >= 0 && (found == "" || v.inText(i) < start) {
			start, end, found = v.inText(i), v.inText(i+len(stop)), stop
		}
	}
	if found == "" {
		return false
	}
	if !w.stopping.IncludeStop {
		end = start
	}
	w.Text, w.StopReason = text[:max(end, w.sentText)], found
	return true
}

// settled is how much of the text no later token can cut.
func (w *writer) settled() int {
	end := len(w.Text)
	if w.FinishReason != "" || w.stopping.IncludeStop {
		return end
	}
	for index, stop := range w.stopping.Stop {
		v := w.viewFor(index, w.Text, len(w.Text))
		for i := max(len(v.text)-len(stop)+1, 0); i < len(v.text); i++ {
			if string(v.text[i:]) == stop[:len(v.text)-i] {
				end = min(end, v.inText(i))
				break
			}
		}
	}
	return max(end, w.sentText)
}
