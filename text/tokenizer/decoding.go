package tokenizer

import (
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// A decoding is the file's decoder, worked out in advance for every token.
type decoding struct {
	tokens []decodedToken // by id
	text   []byte         // the bytes of all tokens

	byteLevel    bool
	byteFallback bool
	wordPiece    *wordPieceDecoder
	replacements [][2]string
	mark         string // Metaspace's stand-in for a space, if any
	// opening holds the bytes of the tokens that read differently at the start
	// of a text, where Metaspace drops every mark in them and WordPiece adds no space.
	opening    map[int32][]byte
	stripChar  string // up to stripCount of these are cut from the start of a text
	stripCount int
}

type decodedToken struct {
	start, end int // in text
	exists     bool
	special    bool
	fallback   bool // it is a <0xNN> byte
}

// token returns nil if no token has this id.
func (d *decoding) token(id int32) *decodedToken {
	if id < 0 || int(id) >= len(d.tokens) || !d.tokens[id].exists {
		return nil
	}
	return &d.tokens[id]
}

func (d *decoding) bytes(t *decodedToken) []byte { return d.text[t.start:t.end:t.end] }

func parseDecoding(stage gjson.Result, vocab *vocabulary, added []addedToken, n normalizer) (*decoding, error) {
	d := &decoding{text: make([]byte, 0, 8*len(vocab.names))}
	if err := d.parseSteps(steps(stage, "decoders")); err != nil {
		return nil, err
	}
	size := len(vocab.names)
	for _, a := range added {
		size = max(size, int(a.id)+1)
	}
	d.tokens = make([]decodedToken, size)
	for id, name := range vocab.names {
		if name != "" {
			d.define(int32(id), name)
		}
	}
	for _, a := range added {
		d.define(a.id, a.pattern(n))
		d.tokens[a.id].special = a.special
	}
	return d, nil
}

// parseSteps accepts the decoders that can stream: ByteLevel or WordPiece alone, or
// steps on single tokens, then ByteFallback, then Fuse and a Strip of the fused text.
func (d *decoding) parseSteps(list []gjson.Result) error {
	const supported = "ByteLevel, WordPiece, or Replace, Metaspace, ByteFallback, Fuse and a leading Strip in that order"
	if len(list) == 0 {
		return unsupported("decoder", "null", supported)
	}
	fused := false
	for _, step := range list {
		perToken := !fused && !d.byteFallback && d.mark == ""
		switch kind := step.Get("type").Str; {
		case kind == "ByteLevel" && len(list) == 1:
			d.byteLevel = true
		case kind == "WordPiece" && len(list) == 1:
			d.wordPiece = &wordPieceDecoder{step.Get("prefix").Str, flag(step, "cleanup", true)}
			d.opening = map[int32][]byte{}
		case kind == "Replace" && perToken:
			from, to, err := parseReplace("decoder", step)
			if err != nil {
				return err
			}
			d.replacements = append(d.replacements, [2]string{from, to})
		case kind == "Metaspace" && perToken:
			mark, scheme, err := parseMetaspace(step)
			if err != nil {
				return err
			}
			if d.mark = mark; scheme != "never" {
				d.opening = map[int32][]byte{}
			}
		case kind == "ByteFallback" && !fused:
			d.byteFallback = true
		case kind == "Fuse":
			fused = true
		case kind == "Strip" && fused && d.stripChar == "" && step.Get("stop").Num == 0 && step.Get("content").Str != "":
			d.stripChar, d.stripCount = step.Get("content").Str, int(step.Get("start").Int())
		default:
			return unsupported("decoder", kind, supported)
		}
	}
	return nil
}

func (d *decoding) replace(text string) string {
	for _, r := range d.replacements {
		text = strings.ReplaceAll(text, r[0], r[1])
	}
	return text
}

// spaces turns what stands for a space in normalized text into one, as decoding does.
func (d *decoding) spaces(text string) string {
	if text = d.replace(text); d.mark != "" {
		text = strings.ReplaceAll(text, d.mark, " ")
	}
	return text
}

func (d *decoding) define(id int32, name string) {
	name = d.replace(name)
	delete(d.opening, id)
	if d.mark != "" && strings.Contains(name, d.mark) {
		if d.opening != nil {
			d.opening[id] = []byte(strings.ReplaceAll(name, d.mark, ""))
		}
		name = strings.ReplaceAll(name, d.mark, " ")
	}
	if d.wordPiece != nil {
		middle, opening := d.wordPiece.spell(name)
		name, d.opening[id] = middle, []byte(opening)
	}
	t := decodedToken{start: len(d.text), exists: true}
	switch b, isByte := fallbackByte(name); {
	case d.byteLevel:
		d.text = appendUnspelled(d.text, name)
	case d.byteFallback && isByte:
		d.text, t.fallback = append(d.text, b), true
	default:
		d.text = append(d.text, name...)
	}
	t.end = len(d.text)
	d.tokens[id] = t
}

func fallbackByte(name string) (byte, bool) {
	if len(name) != len("<0x00>") || name[:3] != "<0x" || name[5] != '>' {
		return 0, false
	}
	b, err := strconv.ParseUint(name[3:5], 16, 8)
	return byte(b), err == nil
}
