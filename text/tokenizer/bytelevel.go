package tokenizer

import "unicode/utf8"

// Byte-level vocabularies spell each byte as a printable character: itself where
// Latin-1 has one, and otherwise the next from U+0100 on.

func byteToRune(b byte) rune {
	switch {
	case b <= ' ':
		return 0x100 + rune(b)
	case 0x7f <= b && b <= 0xa0:
		return 0x121 + rune(b-0x7f)
	case b == 0xad:
		return 0x143
	}
	return rune(b)
}

func runeToByte(r rune) (b byte, ok bool) {
	switch {
	case r < 0x100:
		b = byte(r)
	case r <= 0x120:
		b = byte(r - 0x100)
	case r <= 0x142:
		b = byte(r - 0x121 + 0x7f)
	default:
		b = 0xad
	}
	return b, byteToRune(b) == r
}

// appendSpelling appends the byte-level spelling of raw.
func appendSpelling(dst []byte, raw string) []byte {
	for i := range len(raw) {
		dst = utf8.AppendRune(dst, byteToRune(raw[i]))
	}
	return dst
}

// appendUnspelled appends the bytes that name spells. A name with any character
// outside the alphabet, as an added token may have, stands for itself.
func appendUnspelled(dst []byte, name string) []byte {
	start := len(dst)
	for _, r := range name {
		b, ok := runeToByte(r)
		if !ok {
			return append(dst[:start], name...)
		}
		dst = append(dst, b)
	}
	return dst
}
