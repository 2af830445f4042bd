package envelope

import (
	"bytes"
	"fmt"

	"lockstep/internal/excerpt"
	"lockstep/source/internal/jsonline"
)

// Form tells JSONL with some bad lines from a file of another kind, which deserves
// one message rather than an error for every line.
type Form struct {
	requests   int
	firstLine  int64  // 0 until a line is seen
	firstFault string // what is wrong with that line
	start      []byte // its beginning
	opensList  bool   // it is a bad line that begins or ends with "["
	lastStart  byte   // the first byte of the latest line
}

// Requests counts the good lines so far.
func (f *Form) Requests() int { return f.requests }

// Empty is true until a line is seen.
func (f *Form) Empty() bool { return f.firstLine == 0 }

// Observe takes in the next line that is not blank.
func (f *Form) Observe(l jsonline.Line, req Request) {
	if req.Fault == nil {
		f.requests++
	}
	if f.firstLine == 0 {
		f.firstLine = l.Number
		if req.Fault != nil {
			f.firstFault = req.Fault.Message
			f.start = bytes.Clone(l.Text[:min(len(l.Text), 4096)])
			f.opensList = bytes.HasPrefix(l.Text, []byte("[")) || bytes.HasSuffix(l.Text, []byte("["))
		}
	}
	if len(l.Text) > 0 {
		f.lastStart = l.Text[0]
	}
}

// Problem says what the file is, if it is not JSONL with at least one request.
func (f *Form) Problem() string {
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
	case bytes.HasPrefix(f.start, []byte("PAR1")):
		return "is Parquet (a table needs --template)"
	case bytes.IndexByte(f.start, 0) >= 0:
		return "is binary, or is UTF-16 without a byte order mark (save it as UTF-8, plain or gzip)"
	case bytes.HasPrefix(f.start, []byte("[")):
		return array
	case string(f.start) == "{":
		return pretty
	case !bytes.HasPrefix(f.start, []byte("{")) && bytes.ContainsAny(f.start, ",;\t"):
		return fmt.Sprintf("looks like CSV, beginning with %s (a table needs --template)", excerpt.Quote(f.start))
	default:
		return fmt.Sprintf("holds no valid request (line %d: %s)", f.firstLine, f.firstFault)
	}
}
