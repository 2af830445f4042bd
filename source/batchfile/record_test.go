package batchfile

import (
	"strings"
	"testing"

	"lockstep/runner"
)

// What is written is read back, and arbitrary text is survived.
func FuzzRecord(f *testing.F) {
	f.Add("a", `{"lockstep":{"version":9}}`, uint64(1))
	f.Add("\"\n", "\xff", ^uint64(0))
	f.Fuzz(func(t *testing.T, id, text string, hash uint64) {
		var r recordReader
		if rec, err := r.parse([]byte(text)); err == nil && text[rec.stampStart] != '{' {
			t.Fatalf("stamp at %d", rec.stampStart)
		}
		id = strings.ToValidUTF8("x"+id, "")
		w, e := recordWriter{job: jobHash([]Setting{{Name: "name", Value: text}})}, &entry{request: hash, line: 7}
		success := w.success([]byte(id), e, []byte(text)) == nil
		if !success {
			w.failure([]byte(id), e, &runner.Failure{Message: text, Param: text, Invalid: hash%2 == 0})
		}
		written, ok := strings.CutSuffix(string(w.buf), "\n")
		rec, err := r.parse([]byte(written))
		must(t, err)
		if !ok || strings.ContainsAny(written, "\r\n") || string(rec.id) != id || rec.success != success || rec.request != hash || rec.line != 7 || string(rec.job) != w.job {
			t.Fatalf("%s is read as %+v", written, rec)
		}
	})
}
