package batchfile

import "testing"

func TestFormat1MayHoldEitherValue(t *testing.T) {
	for _, c := range []struct {
		version int64
		job     string
		want    bool
	}{
		{1, "tokenizer=a", true},
		{1, "tokenizer=b", true},
		{1, "tokenizer=c", false},
		{2, "tokenizer=a", true},
		{2, "tokenizer=b", false},
	} {
		id := newIdentity([]Setting{{Name: "tokenizer", Value: "a", OtherFormat1: "b"}}, false)
		if got := id.adopts(record{version: c.version, job: []byte(c.job)}); got != c.want {
			t.Errorf("format %d with %s: got %v, want %v", c.version, c.job, got, c.want)
		}
	}
}
