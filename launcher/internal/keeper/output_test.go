package keeper

// Package launcher tests the keeper's process, with real ranks and signals.

import (
	"bytes"
	"strings"
	"testing"
)

func FuzzLineSplitter(f *testing.F) {
	f.Add([]byte("a\r\n\nb\rc\r\r\nd"), 2)
	f.Fuzz(func(t *testing.T, text []byte, cut int) {
		cut = min(max(cut, 0), len(text))
		var s lineSplitter
		var got []byte
		for _, line := range append(s.split(text[:cut], false), s.split(text[cut:], true)...) {
			got = append(append(got, line...), '\n')
		}
		want := []byte(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)))
		if len(want) > 0 && !bytes.HasSuffix(want, []byte("\n")) {
			want = append(want, '\n')
		}
		if len(text) < longestLine && !bytes.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func FuzzTail(f *testing.F) {
	f.Add([]byte("twenty-three bytes long"), uint8(200))
	f.Fuzz(func(t *testing.T, text []byte, times uint8) {
		var end tail
		for range times {
			end.add(text)
		}
		all := strings.Repeat(string(text), int(times))
		if got := end.String(); got != all[max(0, len(all)-tailBytes):] {
			t.Errorf("got %q", got)
		}
	})
}
