package tokenizer

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"strings"
	"unicode/utf8"

	"github.com/rivo/uniseg"
)

// A charsmap is SentencePiece's table of replacements, which the Precompiled normalizer holds. It is
// stored as the size of a double-array trie, that trie, and the replacements, each ended by a zero byte.
type charsmap struct {
	units        []dartsUnit
	replacements string
}

// A dartsUnit is a node of the trie, or with its top bit set, the value of one.
type dartsUnit uint32

const dartsValueBit = 1 << 31

func (u dartsUnit) endsKey() bool  { return u&(dartsValueBit|1<<8) == 1<<8 }
func (u dartsUnit) label() uint32  { return uint32(u & (dartsValueBit | 0xff)) }
func (u dartsUnit) value() int     { return int(u &^ dartsValueBit) }
func (u dartsUnit) children() uint { return uint(u>>10) << (u >> 9 & 1 * 8) }

var errCharsmap = errors.New("the precompiled_charsmap of the normalizer \"Precompiled\" is damaged; download the file again")

// parseCharsmap checks that every key has a replacement, so that lookups cannot fail.
func parseCharsmap(encoded string) (*charsmap, error) {
	data, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil || len(data) < 4 {
		return nil, errCharsmap
	}
	size, data := int(binary.LittleEndian.Uint32(data)), data[4:]
	if size == 0 || size%4 != 0 || size > len(data) || !utf8.Valid(data[size:]) {
		return nil, errCharsmap
	}
	c := &charsmap{units: make([]dartsUnit, size/4), replacements: string(data[size:])}
	for i := range c.units {
		c.units[i] = dartsUnit(binary.LittleEndian.Uint32(data[4*i:]))
	}
	for i, unit := range c.units {
		if !unit.endsKey() {
			continue
		}
		leaf := uint(i) ^ unit.children()
		if leaf >= uint(len(c.units)) {
			return nil, errCharsmap
		}
		if start := c.units[leaf].value(); start >= len(c.replacements) || !utf8.RuneStart(c.replacements[start]) {
			return nil, errCharsmap
		}
	}
	return c, nil
}

// lookup returns the replacement of the shortest key that text starts with.
func (c *charsmap) lookup(text string) (replacement string, found bool) {
	at := c.units[0].children()
	for i := 0; i < len(text) && text[i] != 0; i++ {
		at ^= uint(text[i])
		if at >= uint(len(c.units)) || c.units[at].label() != uint32(text[i]) {
			break
		}
		unit := c.units[at]
		if at ^= unit.children(); unit.endsKey() {
			replacement, _, _ = strings.Cut(c.replacements[c.units[at].value():], "\x00")
			return replacement, true
		}
	}
	return "", false
}

// apply follows the tokenizers library, not SentencePiece: a short grapheme that starts
// with a key is replaced whole, and any other is replaced character by character.
func (c *charsmap) apply(text string) string {
	const longestWhole = 5 // bytes
	var out strings.Builder
	out.Grow(len(text))
	for state := -1; text != ""; {
		var grapheme string
		if text[0] < utf8.RuneSelf && text[0] != '\r' && (len(text) == 1 || text[1] < utf8.RuneSelf) {
			grapheme, text, state = text[:1], text[1:], -1 // within ASCII, only CR LF is joined
		} else {
			grapheme, text, _, state = uniseg.FirstGraphemeClusterInString(text, state)
		}
		if len(grapheme) <= longestWhole {
			if replacement, found := c.lookup(grapheme); found {
				out.WriteString(replacement)
				continue
			}
		}
		for i := range grapheme {
			_, size := utf8.DecodeRuneInString(grapheme[i:])
			char := grapheme[i : i+size]
			if replacement, found := c.lookup(char); found {
				char = replacement
			}
			out.WriteString(char)
		}
	}
	return out.String()
}
