package batchfile

import (
	"bytes"
	"fmt"

	"lockstep/internal/excerpt"
)

// form tells JSONL with some bad lines from a file of another kind, which deserves
// one message rather than an error for every line.
type form struct {
	requests   int
	firstLine  int64  // 0 until a line is seen
	firstFault string // what is wrong with that line
	start      []byte // its beginning
	opensList  bool   // it is a bad line that begins or ends with "["
	lastStart  byte   // the first byte of the latest line
}

func (f *form) observe(l line, req request) {
	if req.fault == nil {
		f.requests++
	}
	if f.firstLine == 0 {
		f.firstLine = l.number
		if req.fault != nil {
			f.firstFault = req.fault.Message
			f.start = bytes.Clone(l.text[:min(len(l.text), 4096)])
			f.opensList = bytes.HasPrefix(l.text, []byte("[")) || bytes.HasSuffix(l.text, []byte("["))
		}
	}
	if len(l.text) > 0 {
		f.lastStart = l.text[0]
	}
}

// problem says what the file is, if it is not JSONL with at least one request.
func (f *form) problem() string {
	const (
		array  = "is a JSON array (convert it with `jq -c '.[]'`)"
		pretty = "is JSON spread over several lines (convert it with `jq -c .`)"
	)
	switch {
	case f.firstLine == 0:
		return "holds no requests"
	case f.opensList && f.lastStart == ']': // its last element, having no comma, may pass for a request
		return array
	case string(f.start) == "{" && f.lastStart == '}': // and so may an object inside this one
		return pretty
	case f.requests > 0:
		return ""
	case bytes.IndexByte(f.start, 0) >= 0:
		return "is binary, or is UTF-16 without a byte order mark (save it as UTF-8, plain or gzip)"
	case bytes.HasPrefix(f.start, []byte("[")):
		return array
	case string(f.start) == "{":
		return pretty
	case !bytes.HasPrefix(f.start, []byte("{")) && bytes.ContainsAny(f.start, ",;\t"):
		return fmt.Sprintf("looks like CSV, beginning with %s", excerpt.Quote(f.start))
	default:
		return fmt.Sprintf("holds no valid request (line %d: %s)", f.firstLine, f.firstFault)
	}
}
