package jsonline

import "bytes"

// otherBreaks are the characters that JSON leaves as they are, but at which Python's splitlines ends a line.
var otherBreaks = [...]struct{ raw, escaped []byte }{
	{[]byte("\u0085"), []byte(`\u0085`)}, {[]byte("\u2028"), []byte(`\u2028`)}, {[]byte("\u2029"), []byte(`\u2029`)},
}

// EscapeBreaks escapes those in the JSON that begins at start.
func EscapeBreaks(buf []byte, start int) []byte {
	for _, b := range otherBreaks {
		if bytes.Contains(buf[start:], b.raw) {
			buf = append(buf[:start], bytes.ReplaceAll(buf[start:], b.raw, b.escaped)...)
		}
	}
	return buf
}
