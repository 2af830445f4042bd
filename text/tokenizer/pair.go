package tokenizer

import (
	"fmt"

	"github.com/tidwall/gjson"
)

// A pairTemplate lays out two texts and the special tokens around them.
type pairTemplate struct {
	parts []pairPart
	err   error // why the file's template cannot be followed; only pairs need it
}

// A pairPart is one of the two texts, or some special tokens.
type pairPart struct {
	text   int // 0 or 1, or none
	ids    []int32
	typeID int
}

// concatenation is the layout where no post-processor adds tokens.
var concatenation = pairTemplate{parts: []pairPart{{text: 0}, {text: 1, typeID: 1}}}

// EncodePair returns at most limit ids for two texts, laid out by the post-processor's template for pairs. It
// shortens the longer text first, as Transformers does for truncation="longest_first". The ids from secondStart
// on have token type 1, and those before it type 0; RoBERTa's template gives them all type 0.
func (t *Tokenizer) EncodePair(first, second string, limit int) (ids []int32, secondStart int, err error) {
	if t.pair.err != nil {
		return nil, 0, t.pair.err
	}
	added := 0
	for _, part := range t.pair.parts {
		added += len(part.ids)
	}
	if limit <= added {
		return nil, 0, errNoRoom(limit, added)
	}
	var texts [2][]int32
	for i, text := range []string{first, second} {
		if texts[i], err = t.encode(text, encoding{limit: noLimit}); err != nil {
			return nil, 0, err
		}
	}
	for i, keep := range shareRoom(len(texts[0]), len(texts[1]), limit-added) {
		if t.truncatesLeft {
			texts[i] = texts[i][len(texts[i])-keep:]
		}
		texts[i] = texts[i][:keep]
	}
	ids = make([]int32, 0, added+len(texts[0])+len(texts[1]))
	for _, part := range t.pair.parts {
		if ids = append(ids, part.ids...); part.text != none {
			ids = append(ids, texts[part.text]...)
		}
		if part.typeID == 0 {
			secondStart = len(ids)
		}
	}
	return ids, secondStart, nil
}

// shareRoom returns how many ids two texts keep. The shorter, or the first of equals, gets up to half of the room, rounded down.
func shareRoom(first, second, room int) [2]int {
	if first > second {
		second = min(second, room/2)
		return [2]int{min(first, room-second), second}
	}
	first = min(first, room/2)
	return [2]int{first, min(second, room-first)}
}

// bertPair builds the layout of BertProcessing or RobertaProcessing from the tokens around a single text.
func bertPair(kind string, single postProcessor) pairTemplate {
	cls, sep := pairPart{text: none, ids: single.before}, pairPart{text: none, ids: single.after}
	if kind == "RobertaProcessing" {
		return pairTemplate{parts: []pairPart{cls, {text: 0}, sep, sep, {text: 1}, sep}}
	}
	return pairTemplate{parts: []pairPart{cls, {text: 0}, sep, {text: 1, typeID: 1}, {text: none, ids: single.after, typeID: 1}}}
}

// parsePairTemplate reads a TemplateProcessing's layout for pairs.
func parsePairTemplate(step gjson.Result, size int) pairTemplate {
	refusal := pairTemplate{err: unsupported("post-processor template for pairs", step.Get("pair|@ugly").Raw,
		"one that holds each text once, with token type 0 and then type 1")}
	tokens := step.Get("special_tokens").Map()
	var parts []pairPart
	var uses [2]int
	lastType := 0
	for _, item := range step.Get("pair").Array() {
		part := pairPart{text: none, typeID: int(item.Get("*.type_id").Int())}
		if part.typeID < lastType || part.typeID > 1 {
			return refusal
		}
		switch item.Get("Sequence.id").Str {
		case "A":
			part.text = 0
		case "B":
			part.text = 1
		}
		if part.text != none {
			uses[part.text]++
		} else {
			var err error
			if part.ids, err = specialIDs(item, tokens, size); err != nil {
				return pairTemplate{err: fmt.Errorf("for a pair of texts, %w", err)}
			}
		}
		parts, lastType = append(parts, part), part.typeID
	}
	if uses != [2]int{1, 1} {
		return refusal
	}
	return pairTemplate{parts: parts}
}
