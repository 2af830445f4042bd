// Package envelope is the format of an input line. It checks the outer object (custom_id, method,
// url and body, or a bare body), hashes what the line means, and tells JSONL from files of other kinds.
// It does no I/O, and does not know what a body asks for.
package envelope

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
	"lockstep/source/internal/jsonline"
	"lockstep/text/openai"
)

// Limits of one input line.
const (
	MaxLineBytes = 16 << 20
	MaxDepth     = 128 // objects and arrays inside one another, the envelope included
)

// Codes of the faults that only a line in a file can have.
const (
	codeInvalidJSON = "invalid_json"
	codeLineTooLong = "line_too_long"
)

// Request is a parsed input line, valid until its Parser is used again.
type Request struct {
	ID    []byte          // nil if there is no readable custom_id
	Hash  uint64          // the request_hash
	Fault *runner.Failure // why the line cannot run
	// bareURL is set if the line is only the body of a request to this url.
	bareURL string
	// A batch line that has Azure's url, or a number as its custom_id, is respelled for the runner.
	fullURL   string
	numericID bool

	Labels Labels // that it has
	Model  []byte // empty if it names none
}

// Parser checks input lines. It allocates nothing for a good one, which keeps the
// heap at the size of the index while a large file is scanned.
type Parser struct {
	hasher
	FromUTF16 bool // the file was UTF-16
	AnyObject bool // any JSON object is a request, and is passed on as it is
	id, key   []byte
}

// Parse checks and hashes a line. A bad one has a Fault, and still a Hash.
func (p *Parser) Parse(l jsonline.Line) Request {
	var req Request
	var err error
	switch {
	case l.TooLong:
		req.Fault = openai.Refuse(codeLineTooLong, "", "the line is longer than the limit of %d MiB", MaxLineBytes>>20)
	case p.FromUTF16 && bytes.ContainsRune(l.Text, utf8.RuneError):
		// The decoder writes U+FFFD for half a surrogate pair, and does not say so.
		req.Fault = openai.Refuse(codeInvalidJSON, "", `the line holds invalid UTF-16, or U+FFFD; if that is meant, write it as \ufffd`)
	default:
		if req, err = p.envelope(l); err == nil {
			return req
		}
		req.Fault = syntaxFault(l.Text, err)
	}
	return Request{ID: p.salvageID(l.Text), Hash: xxh3.Hash(l.Text), Fault: req.Fault}
}

// Format1Hash is the hash that format 1 gave a line, if it had only the counted labels. That format hashed them too.
func (p *Parser) Format1Hash(l jsonline.Line, counted Labels) uint64 {
	p.counted = counted
	defer func() { p.counted = 0 }()
	return p.Parse(l).Hash
}

// salvageID returns the custom_id of a broken line, if exactly one can be read intact.
func (p *Parser) salvageID(text []byte) []byte {
	p.Reset(text, jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))
	var id []byte
	_ = p.Members(func(name []byte) error {
		wanted := string(name) == "custom_id"
		raw, err := p.Tokens.ReadValue()
		if err != nil || !wanted {
			return err
		}
		unquoted, err := jsontext.AppendUnquote([]byte{}, raw)
		if err != nil || id != nil || p.FromUTF16 && bytes.ContainsRune(raw, utf8.RuneError) {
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
		cause = fmt.Sprintf("the line is nested deeper than the limit of %d levels", MaxDepth)
	case errors.Is(err, jsonline.ErrTrailing) && jsonline.JoinedByReturn(text):
		cause = "invalid JSON: a CR alone ends a request here, unlike the first of the file; end every line alike"
	case errors.Is(err, jsonline.ErrTrailing):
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
