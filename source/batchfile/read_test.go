package batchfile

import (
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"lockstep/internal/permanent"
	"lockstep/text/openai"
)

func TestRead(t *testing.T) {
	text := "{\"prompt\":\"a\"}\n\n{\"custom_id\":\"1\",\"input\":\"b\"}\n"
	var lines []Line
	keep := func(l Line) error {
		lines = append(lines, l)
		return nil
	}
	must(t, Read(t.Context(), "the upload", strings.NewReader(gzipped(text)), false, keep))
	equal(t, "lines", lines, []Line{
		{Number: 1, ID: "1", Payload: []byte(`{"url":"/v1/completions","body":{"prompt":"a"}}`)},
		{Number: 3, ID: "1", Failure: openai.Refuse(codeDuplicateID, "custom_id", `duplicate custom_id "1": line 1 already uses it`)},
	})

	wantError(t, Read(t.Context(), "the upload", strings.NewReader("a,b\n"), false, keep), permanent.ErrUsage, "the upload looks like CSV")
	wantError(t, Read(t.Context(), "", strings.NewReader(text), false, func(Line) error { return io.ErrShortWrite }), io.ErrShortWrite)
	for _, start := range []string{"", text, gzipped(text)[:20]} {
		cut := io.MultiReader(strings.NewReader(start), iotest.ErrReader(io.ErrUnexpectedEOF))
		wantError(t, Read(t.Context(), "", cut, false, keep), io.ErrUnexpectedEOF, "read the input")
	}
}
