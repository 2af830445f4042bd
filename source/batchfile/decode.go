package batchfile

import (
	"bytes"
	"errors"
	"io"

	"github.com/go-json-experiment/json/jsontext"
)

var (
	errNotObject = errors.New("not a JSON object")
	errTrailing  = errors.New("text after the JSON value")
)

// decoder walks one line of JSON after another without allocating. Unless told
// otherwise it rejects invalid UTF-8 and repeated keys.
type decoder struct {
	dec  jsontext.Decoder
	text []byte
	buf  bytes.Buffer // dec reads a Buffer in place
}

func (d *decoder) reset(text []byte, opts ...jsontext.Options) {
	d.text, d.buf = text, *bytes.NewBuffer(text)
	d.dec.Reset(&d.buf, opts...)
}

// members reads an object. visit must read the value of the member that it is given.
func (d *decoder) members(visit func(name []byte) error) error {
	open, err := d.dec.ReadToken()
	if err != nil {
		return err
	}
	if open.Kind() != '{' {
		return errNotObject
	}
	for d.dec.PeekKind() != '}' {
		name, err := d.raw()
		if err != nil {
			return err
		}
		if err := visit(unquote(nil, name)); err != nil {
			return err
		}
	}
	_, err = d.dec.ReadToken()
	return err
}

// raw reads a value and returns it as written, as a part of the line.
func (d *decoder) raw() ([]byte, error) {
	value, err := d.dec.ReadValue()
	if err != nil {
		return nil, err
	}
	end := int(d.dec.InputOffset())
	return d.text[end-len(value) : end], nil
}

// end checks that nothing follows the value that was read.
func (d *decoder) end() error {
	if _, err := d.dec.ReadToken(); !errors.Is(err, io.EOF) {
		return errTrailing
	}
	return nil
}

// unquote returns the content of a JSON string that has been read. If it has
// escapes the content is built in *scratch, which may be nil.
func unquote(scratch *[]byte, quoted []byte) []byte {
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
