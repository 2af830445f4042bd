package grammar

import (
	"math/bits"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// A string is read a character at a time, however it is spelled. Part of a
// character is accepted only if some way of finishing it is.

// A cursor is a position in a string that counts the edges it searches, as a measure of work.
type cursor struct {
	position
	searched int
}

func (c *cache) stepString(out []frame, from frame, b byte) []frame {
	f := cursor{position: from.position}
	var ok bool
	switch {
	case f.phase == inEscape:
		ok = f.readEscape(b)
	case f.phase != inString:
		ok = f.readContinuation(b)
	case b == '"':
		if f.shape.chars.states[f.at].accepts && f.count >= f.shape.size.min {
			return append(out, from.parent.frames...)
		}
	case b == '\\':
		f.phase, f.left = inEscape, 1
		ok = f.escapable(0, unicode.MaxRune) || f.allows('"', '"') || f.allows('\\', '\\')
	case b < utf8.RuneSelf:
		ok = b >= ' ' && f.take(rune(b))
	default:
		size := bits.LeadingZeros8(^b)
		f.phase, f.left, f.code = inUTF8, uint8(size-1), uint32(b&(0x7f>>size))
		ok = 2 <= size && size <= utf8.UTFMax && f.narrowUTF8([]rune{0x80, 0x800, 0x10000}[size-2])
	}
	c.ticks += 2 * f.searched
	if ok {
		out = append(out, frame{f.position, from.parent})
	}
	return out
}

// leadsOn reports whether the string can end after one more character takes it to a state.
func (p *position) leadsOn(to int32) bool {
	s := p.shape
	return p.count < s.size.max && s.canEnd(s.size.after(p.count), to)
}

// allows reports whether some character from lo to hi may come next.
func (p *cursor) allows(lo, hi rune) bool {
	if p.count >= p.shape.size.max {
		return false
	}
	for _, e := range p.shape.chars.from(p.at, lo) {
		if p.searched++; max(e.lo, lo) > hi {
			break
		}
		if p.leadsOn(e.to) {
			return true
		}
	}
	return false
}

// take reads a whole character.
func (p *position) take(r rune) bool {
	to, ok := p.shape.chars.step(p.at, r)
	ok = ok && p.leadsOn(to)
	*p = position{shape: p.shape, phase: inString, at: to, count: p.shape.size.after(p.count)}
	return ok
}

// narrowUTF8 judges the characters from least up that begin with p.code and have
// p.left bytes to come. If all of them lead to one state, it goes there at once
// and forgets the bits, so that free text has few states.
func (p *cursor) narrowUTF8(least rune) bool {
	left := p.left
	lo := rune(p.code) << (6 * left)
	hi := lo | (1<<(6*left) - 1)
	if edges := p.shape.chars.from(p.at, lo); lo >= least && len(edges) > 0 && edges[0].lo <= lo && hi <= edges[0].hi {
		ok := p.take(lo)
		if left > 0 {
			p.phase, p.left = inKnownUTF8, left
		}
		return ok
	}
	return p.allows(max(lo, least), hi)
}

func (p *cursor) readContinuation(b byte) bool {
	if utf8.RuneStart(b) {
		return false
	}
	if p.phase == inKnownUTF8 {
		if p.left--; p.left == 0 {
			p.phase = inString
		}
		return true
	}
	var least rune
	if p.code == 0 { // after E0 or F0, the second byte could make the spelling overlong
		least = 1 << (5*p.left + 1)
	}
	p.left, p.code = p.left-1, p.code<<6|uint32(b&0x3f)
	return p.narrowUTF8(least)
}

// escapable is allows for a \u escape. Names, enums and patterns spell printable
// ASCII only as itself, so that a model cannot wander off into escapes.
func (p *cursor) escapable(lo, hi rune) bool {
	if p.shape.open {
		return p.allows(lo, hi)
	}
	return p.allows(lo, min(hi, ' '-1)) || p.allows(max(lo, '~'+1), hi)
}

// readEscape reads byte p.left of \n, of \u00e9 or of the pair \ud83d\ude00.
func (p *cursor) readEscape(b byte) bool {
	const unit = len(`\u0000`)
	at := int(p.left)
	p.left++
	switch {
	case at == 1 && b != 'u':
		i := strings.IndexByte(`"\/bfnrt`, b)
		return i >= 0 && (b != '/' || p.shape.open) && p.take(rune("\"\\/\b\f\n\r\t"[i]))
	case at == 1:
		return p.escapable(0, unicode.MaxRune)
	case at%unit < 2:
		return b == `\u`[at%unit]
	}
	digit := strings.IndexRune("0123456789abcdef", unicode.ToLower(rune(b)))
	if digit < 0 {
		return false
	}
	p.code = p.code<<4 | uint32(digit)
	missing := 4 * (unit - 1 - at%unit) // bits
	code := p.code << missing
	lo := rune(code & 0xffff)
	hi := lo | (1<<missing - 1)
	if at < unit {
		if missing == 0 && !utf16.IsSurrogate(lo) {
			return p.escapable(lo, lo) && p.take(lo)
		}
		first, last := max(lo, firstSurrogate), min(hi, firstLowSurrogate-1)
		return p.escapable(lo, hi) ||
			first <= last && p.allows(utf16.DecodeRune(first, firstLowSurrogate), utf16.DecodeRune(last, lastSurrogate))
	}
	high, first, last := rune(code>>16), max(lo, firstLowSurrogate), min(hi, lastSurrogate)
	if first > last {
		return false
	}
	if missing == 0 {
		return p.take(utf16.DecodeRune(high, first))
	}
	return p.allows(utf16.DecodeRune(high, first), utf16.DecodeRune(high, last))
}
