package batchfile

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"lockstep/internal/permanent"
)

// endless repeats a text for ever, so only a guard can end a test that reads it.
type endless struct {
	text []byte
	at   int
}

func (e *endless) Read(p []byte) (int, error) {
	n := copy(p, e.text[e.at:])
	e.at = (e.at + n) % len(e.text)
	return n, nil
}

func TestEndlessInputIsRefused(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	slow(t)
	good := requestLine("a", "1") + "\n"
	member := func(text string) string { return gzipped(strings.Repeat(text, 1<<20)) }
	for name, tc := range map[string]struct{ start, repeated, says string }{
		"gzip of newlines":   {"", member("\n"), "more than 1000000 blank or bad lines"},
		"gzip of one line":   {gzipped(good), member("x"), "more than 200 times its size"},
		"gzip of long lines": {gzipped(good), member(" ") + gzipped("\n"), "more than 200 times its size"},
		"bad lines":          {good, strings.Repeat("1\n", 1000), "and only 1 requests"},
		"CSV":                {"", strings.Repeat("1,2\n", 1000), "looks like CSV"},
	} {
		t.Run(name, func(t *testing.T) {
			r := io.MultiReader(strings.NewReader(tc.start), &endless{text: []byte(tc.repeated)})
			wantError(t, Read(t.Context(), "the input", r, false, func(Line) error { return nil }), permanent.ErrUsage, tc.says)
		})
	}
}

func TestRequestsMayPackAnyAmount(t *testing.T) {
	slow(t)
	const members, perMember = 70, 100
	line := `{"prompt":"` + strings.Repeat("Write a story. ", 700) + `"}` + "\n"
	packed := strings.Repeat(gzipped(strings.Repeat(line, perMember)), members)
	if size := members * perMember * len(line); size <= max(freeGzipBytes+1<<20, mostGzipRatio*len(packed)) {
		t.Fatalf("%d bytes that unpack to %d are within the limit on any content", len(packed), size)
	}
	o := newJob(t)
	write(t, o.Input, packed+gzipped("bad\n"))
	// Begin reads the file once more, as far as the bad line.
	equal(t, "counts", open(t, o).Counts(), Counts{Total: members*perMember + 1, Pending: members * perMember, Failed: 1})
}

func TestReadAtMostCountsUnpackedBytes(t *testing.T) {
	text := requestLine("a", "1") + strings.Repeat("\n", 5000)
	read := func(most int) error {
		return ReadAtMost(t.Context(), "", bytes.NewBufferString(gzipped(text)), false, int64(most), func(Line) error { return nil })
	}
	must(t, read(len(text)))
	wantError(t, read(len(text)-1), ErrTooLarge)
}
