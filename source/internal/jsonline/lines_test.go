package jsonline

import (
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"
)

// checkLines compares a Reader with strings.Lines.
func checkLines(t *testing.T, text string, limit int) {
	t.Helper()
	r := NewReader(iotest.HalfReader(strings.NewReader(text)), limit)
	var want Line
	for raw := range strings.Lines(text) {
		content := strings.TrimSuffix(strings.TrimSuffix(raw, "\n"), "\r")
		want.Number++
		got, err := r.Next()
		must(t, err)
		if string(got.Text) != content[:min(limit, len(content))] || got.Number != want.Number || got.Offset != want.Offset ||
			got.TooLong != (len(content) > limit) || got.Ended != strings.HasSuffix(raw, "\n") {
			t.Fatalf("line %d of %d bytes, limit %d: got %d bytes, too long: %v", want.Number, len(raw), limit, len(got.Text), got.TooLong)
		}
		if len(r.joined) > limit+2+BufferSize {
			t.Fatalf("%d bytes are held", len(r.joined))
		}
		want.Offset += int64(len(raw))
	}
	if _, err := r.Next(); !errors.Is(err, io.EOF) {
		t.Fatalf("after the last line: %v", err)
	}
}

func TestLinesAroundTheBufferAndTheLimit(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	nearBuffers := func(most int) int { return max(0, rng.IntN(most+1)*BufferSize+rng.IntN(7)-3) }
	for range 20 {
		var text strings.Builder
		for range 4 {
			text.WriteString(strings.Repeat("x", nearBuffers(4)) + []string{"\n", "\r\n", "\r", ""}[rng.IntN(4)])
		}
		checkLines(t, text.String(), nearBuffers(2))
	}
}

func FuzzLines(f *testing.F) {
	f.Add("a\r\n\nlonger\nend\r", uint8(3))
	f.Fuzz(func(t *testing.T, text string, limit uint8) { checkLines(t, text, int(limit)) })
}

// A text stays as it is, or has all its line ends turned into LF, however it is cut into reads.
func FuzzLineEnds(f *testing.F) {
	f.Add("{}\r{}\r\n\r{}")
	f.Add("{\r}\n{}\r{}")
	f.Fuzz(func(t *testing.T, text string) {
		r, err := WithLineFeeds(iotest.OneByteReader(strings.NewReader(text)), 1<<20)
		must(t, err)
		got, err := io.ReadAll(iotest.OneByteReader(r))
		must(t, err)
		if first, _, _ := strings.Cut(text, "\n"); returnBetweenObjects.MatchString(first) {
			text = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)
		}
		equal(t, "text", string(got), text)
	})
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
