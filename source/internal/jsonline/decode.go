package jsonline

import (
	"bytes"
	"errors"
	"io"

	"github.com/go-json-experiment/json/jsontext"
)

var (
	errNotObject = errors.New("not a JSON object")
	// ErrTrailing says that a line goes on after its value.
	ErrTrailing = errors.New("text after the JSON value")
)

// Decoder walks one line of JSON after another without allocating. Unless told
// otherwise it rejects invalid UTF-8 and repeated keys.
type Decoder struct {
	Tokens jsontext.Decoder // for what the methods do not cover
	text   []byte
	buf    bytes.Buffer // Tokens reads a Buffer in place
}

// Reset starts on another line, which it does not copy.
func (d *Decoder) Reset(text []byte, opts ...jsontext.Options) {
	d.text, d.buf = text, *bytes.NewBuffer(text)
	d.Tokens.Reset(&d.buf, opts...)
}

// Members reads an object. visit must read the value of the member that it is given.
func (d *Decoder) Members(visit func(name []byte) error) error {
	open, err := d.Tokens.ReadToken()
	if err != nil {
		return err
	}
	if open.Kind() != '{' {
		return errNotObject
	}
	for d.Tokens.PeekKind() != '}' {
		name, err := d.Raw()
		if err != nil {
			return err
		}
		if err := visit(Unquote(nil, name)); err != nil {
			return err
		}
	}
	_, err = d.Tokens.ReadToken()
	return err
}

// Raw reads a value and returns it as written, as a part of the line.
func (d *Decoder) Raw() ([]byte, error) {
	value, err := d.Tokens.ReadValue()
	if err != nil {
		return nil, err
	}
	end := int(d.Tokens.InputOffset())
	return d.text[end-len(value) : end], nil
}

// End checks that nothing follows the value that was read.
func (d *Decoder) End() error {
	if _, err := d.Tokens.ReadToken(); !errors.Is(err, io.EOF) {
		return ErrTrailing
	}
	return nil
}

// Unquote returns the content of a JSON string that has been read. If it has
// escapes the content is built in *scratch, which may be nil.
func Unquote(scratch *[]byte, quoted []byte) []byte {
	if bytes.IndexByte(quoted, '\\') < 0 {
		return quoted[1 : len(quoted)-1]
	}
	if scratch == nil {
		content, _ := jsontext.AppendUnquote(nil, quoted)
		return content
	}
	*scratch, _ = jsontext.AppendUnquote((*scratch)[:0], quoted)
	return *scratch
}
