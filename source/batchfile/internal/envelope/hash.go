package envelope

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/zeebo/xxh3"

	"lockstep/source/internal/jsonline"
)

var errTooDeep = errors.New("nested too deeply")

// hasher computes the request_hash, which depends on what a JSON value means and
// not on its spacing, key order, escapes or spelling of numbers. Only the order of a
// schema's properties counts, since the answer has them in that order. A model's labels
// do not count. Stored outputs depend on every detail of it, so a change needs a new version of the output format.
//
// It hashes the tree bottom-up, summing an object's members, which takes one pass
// and spares sorting the line into a canonical text.
type hasher struct {
	jsonline.Decoder
	scratch []byte
	str     []byte // content of the last string or number read
	place   place  // of the next value
	scope   scope  // likewise

	counted Labels // that are hashed after all, as format 1 did
	met     Labels // in this line
	model   []byte // that this line names
}

var emptyObjectHash = Mix('{', 0)

// place is where a value lies in a request.
type place uint8

const (
	outsideFormat place = iota
	inFormat
	atProperties // of a schema in a format
)

// of returns the place of a member of an object.
func (p place) of(name []byte) place {
	switch name := string(name); {
	case p == inFormat && name == "properties":
		return atProperties
	case p != outsideFormat, name == "response_format", name == "structured_outputs", name == "guided_json":
		return inFormat
	}
	return outsideFormat
}

// memberFunc is told of a member of an object; str is its content if it is a string or a number.
type memberFunc func(name []byte, kind jsontext.Kind, str []byte)

// value reads and hashes the next value. If that is an object, each of its own
// members is passed to visit, which may be nil.
func (h *hasher) value(visit memberFunc) (uint64, error) {
	kind := h.Tokens.PeekKind()
	if (kind == '{' || kind == '[') && h.Tokens.StackDepth() >= MaxDepth {
		return 0, errTooDeep
	}
	switch kind {
	case '{':
		return h.object(visit)
	case '[':
		return h.array()
	}
	raw, err := h.Raw()
	if err != nil {
		return 0, err
	}
	switch kind {
	case '"':
		h.str = jsonline.Unquote(&h.scratch, raw)
		return Mix('"', xxh3.Hash(h.str)), nil
	case '0':
		h.str = h.number(raw)
		return Mix('0', xxh3.Hash(h.str)), nil
	default:
		return Mix(uint64(kind), 0), nil
	}
}

func (h *hasher) object(visit memberFunc) (uint64, error) {
	var sum uint64
	here, within := h.place, h.scope
	err := h.Members(func(name []byte) error {
		kind := h.Tokens.PeekKind()
		h.place, h.scope = here.of(name), within.of(name)
		value, err := h.value(nil)
		h.place, h.scope = here, within
		if err != nil {
			return err
		}
		if visit != nil {
			visit(name, kind, h.str)
		}
		if within != elsewhere && h.skips(name, kind, value) {
			return nil
		}
		if within == inLine && kind == '"' && string(name) == "url" {
			if url := fromAzure(h.str); url != "" {
				value = Mix('"', xxh3.HashString(url))
			}
		}
		if here == atProperties {
			value = Mix(sum, value)
		}
		sum += Mix(xxh3.Hash(name), value)
		return nil
	})
	return Mix('{', sum), err
}

// skips notes the member that was just read if that is a label, and reports whether to leave it out.
func (h *hasher) skips(name []byte, kind jsontext.Kind, value uint64) bool {
	label := h.scope.label(name, value)
	if label == LabelModel && kind == '"' {
		h.model = append(h.model[:0], h.str...)
	}
	h.met |= label
	return label&^h.counted != 0
}

func (h *hasher) array() (uint64, error) {
	if _, err := h.Tokens.ReadToken(); err != nil {
		return 0, err
	}
	chain := Mix('[', 0)
	for h.Tokens.PeekKind() != ']' {
		element, err := h.value(nil)
		if err != nil {
			return 0, err
		}
		chain = Mix(chain, element)
	}
	_, err := h.Tokens.ReadToken()
	return chain, err
}

// number spells 1, 1.0 and 1e0 alike. It leaves as written whatever a float64
// might round, so that 64-bit seeds stay distinct.
func (h *hasher) number(raw []byte) []byte {
	if !bytes.ContainsAny(raw, ".eE") {
		return raw
	}
	f, err := strconv.ParseFloat(string(raw), 64)
	if err != nil || math.Abs(f) >= 1<<53 {
		return raw
	}
	h.scratch = strconv.AppendFloat(h.scratch[:0], f, 'f', -1, 64)
	return h.scratch
}

// Mix hashes a pair of hashes. Stored outputs depend on it.
func Mix(a, b uint64) uint64 {
	var pair [16]byte
	binary.LittleEndian.PutUint64(pair[:8], a)
	binary.LittleEndian.PutUint64(pair[8:], b)
	return xxh3.Hash(pair[:])
}
