package batchfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/zeebo/xxh3"

	"lockstep/internal/excerpt"
	"lockstep/runner"
	"lockstep/text/openai"
)

// Limits of one input line.
const (
	maxLineBytes = 16 << 20
	maxDepth     = 128 // objects and arrays inside one another, the envelope included
)

// Codes of the error lines that this package originates.
const (
	codeInvalidJSON    = "invalid_json"
	codeLineTooLong    = "line_too_long"
	codeDuplicateID    = "duplicate_custom_id"
	codeInvalidOutput  = "invalid_output"
	codeRequestCrashed = "request_crashed"
)

// request is a parsed input line, valid until its parser is used again.
type request struct {
	id    []byte // nil if there is no readable custom_id
	hash  uint64
	fault *runner.Failure // why the line cannot run
	// bareURL is set if the line is only the body of a request to this url.
	bareURL string
	// A batch line that has Azure's url, or a number as its custom_id, is respelled for the runner.
	fullURL   string
	numericID bool

	labels labels // that it has
	model  []byte // empty if it names none
}

// parser checks input lines. It allocates nothing for a good one, which keeps the
// heap at the size of the index while a large file is scanned.
type parser struct {
	hasher
	fromUTF16 bool
	anyObject bool // as in Options
	id, key   []byte
}

func (p *parser) parse(l line) request {
	var req request
	var err error
	switch {
	case l.tooLong:
		req.fault = openai.Refuse(codeLineTooLong, "", "the line is longer than the limit of %d MiB", maxLineBytes>>20)
	case p.fromUTF16 && bytes.ContainsRune(l.text, utf8.RuneError):
		// The decoder writes U+FFFD for half a surrogate pair, and does not say so.
		req.fault = openai.Refuse(codeInvalidJSON, "", `the line holds invalid UTF-16, or U+FFFD; if that is meant, write it as \ufffd`)
	default:
		if req, err = p.envelope(l); err == nil {
			return req
		}
		req.fault = syntaxFault(l.text, err)
	}
	return request{id: p.salvageID(l.text), hash: xxh3.Hash(l.text), fault: req.fault}
}

// salvageID returns the custom_id of a broken line, if exactly one can be read intact.
func (p *parser) salvageID(text []byte) []byte {
	p.reset(text, jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))
	var id []byte
	_ = p.members(func(name []byte) error {
		wanted := string(name) == "custom_id"
		raw, err := p.dec.ReadValue()
		if err != nil || !wanted {
			return err
		}
		unquoted, err := jsontext.AppendUnquote([]byte{}, raw)
		if err != nil || id != nil || p.fromUTF16 && bytes.ContainsRune(raw, utf8.RuneError) {
			id = nil
			return io.EOF
		}
		id = unquoted
		return nil
	})
	return id
}

func syntaxFault(text []byte, err error) *runner.Failure {
	syntax, _ := errors.AsType[*jsontext.SyntacticError](err)
	cause := err.Error()
	switch {
	case !utf8.Valid(text):
		cause = "the line is not valid UTF-8; save the file as UTF-8"
	case errors.Is(err, errTooDeep):
		cause = fmt.Sprintf("the line is nested deeper than the limit of %d levels", maxDepth)
	case errors.Is(err, errTrailing) && returnBetweenObjects.Match(text):
		cause = "invalid JSON: a CR alone ends a request here, unlike the first of the file; end every line alike"
	case errors.Is(err, errTrailing):
		cause = "invalid JSON: more follows the first value; put each request on a line of its own, with no comma after it"
	case errors.Is(err, io.ErrUnexpectedEOF):
		cause = "invalid JSON: the line ends before the request does"
	case syntax != nil && errors.Is(err, jsontext.ErrDuplicateName):
		cause = fmt.Sprintf("invalid JSON: the key %s appears twice in one object", excerpt.Quote(syntax.JSONPointer.LastToken()))
	case syntax != nil:
		cause = fmt.Sprintf("invalid JSON at byte %d: %v", syntax.ByteOffset+1, syntax.Err)
	}
	return openai.Refuse(codeInvalidJSON, "", "%s", cause)
}
