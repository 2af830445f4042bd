package tokenizer

import (
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// Offsets returns, for each id that Encode gives, the number of characters of text that come before it.
// The tokens of one character share its offset.
func (t *Tokenizer) Offsets(text string, addSpecial bool) ([]int, error) {
	post := t.postIf(addSpecial)
	starts := make([]int, len(post.before)) // in bytes, until the end
	err := t.raw.split(piece{text: text, first: true}, func(_ int32, start int) { starts = append(starts, start) }, func(p piece) error {
		e := t.newEncoder(encoding{limit: noLimit}, len(p.text))
		if err := e.between(p); err != nil {
			return err
		}
		starts = append(starts, t.align(p, e.ids)...)
		return nil
	})
	if err != nil {
		return nil, err
	}
	starts = append(starts, slices.Repeat([]int{len(text)}, len(post.after))...)

	counted, chars := 0, 0
	for i, start := range starts {
		start = max(start, counted)
		chars += utf8.RuneCountInString(text[counted:start])
		starts[i], counted = chars, start
	}
	return starts, nil
}

// align finds where each of the ids of a piece starts in the input. It matches their bytes with the
// normalized text from the end, since the spaces that the stages add are all at the start of something.
func (t *Tokenizer) align(p piece, ids []int32) []int {
	text, origins := t.spell(p)
	starts, at := make([]int, len(ids)), len(text)
	for i, id := range slices.Backward(ids) {
		token := t.TokenBytes(id)
		if a := t.normalized.byID[id]; a != nil {
			token = []byte(t.decoding.spaces(a.pattern(t.normalizer))) // its bytes may be another spelling
		}
		if id == t.model.unknownID() && !strings.HasSuffix(text[:at], string(token)) {
			_, size := utf8.DecodeLastRuneInString(text[:at])
			at, token = at-size, nil
		}
		for _, b := range slices.Backward(token) {
			// Pass over what no token stands for, but not for the sake of a space that was added.
			for at > 0 && text[at-1] != b && (b != ' ' || slices.Contains(t.bound.dropped, text[at-1])) {
				at--
			}
			if at > 0 && text[at-1] == b {
				at--
			}
		}
		starts[i] = origins[at]
	}
	return starts
}

// spell returns a piece as its tokens decode, but for added spaces. For each byte of that, and for
// its end, origins has the place in the input of the character that it came from.
func (t *Tokenizer) spell(p piece) (text string, origins []int) {
	var spelled strings.Builder
	normalizer := t.normalizer.withoutPrefix()
	for at := 0; at < len(p.text); {
		cluster := firstCluster(p.text[at:])
		form := t.decoding.spaces(normalizer.apply(cluster))
		// What a cluster loses has gone into its first character, and what it gains comes from its last.
		origin, stride := 0, 1+max(utf8.RuneCountInString(cluster)-utf8.RuneCountInString(form), 0)
		for _, r := range form {
			for range utf8.RuneLen(r) {
				origins = append(origins, p.start+at+origin)
			}
			for range stride {
				if _, size := utf8.DecodeRuneInString(cluster[origin:]); origin+size < len(cluster) {
					origin += size
				}
			}
			stride = 1
		}
		spelled.WriteString(form)
		at += len(cluster)
	}
	return spelled.String(), append(origins, p.start+len(p.text))
}

// firstCluster returns a text's first character, with those after it that a normalizer may join to it or reorder.
func firstCluster(text string) string {
	for i := range text {
		if i > 0 && norm.NFKC.PropertiesString(text[i:]).BoundaryBefore() {
			return text[:i]
		}
	}
	return text
}
