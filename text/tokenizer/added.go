package tokenizer

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// An addedToken is found in the text as a whole, ahead of the model.
type addedToken struct {
	text           string
	id             int32
	special        bool // decoding can skip it
	normalized     bool // it is looked for in normalized text
	singleWord     bool // it must not touch a word character
	lstrip, rstrip bool // it absorbs the whitespace on that side
}

func parseAdded(object gjson.Result) addedToken {
	special := flag(object, "special", false)
	return addedToken{
		text:       object.Get("content").Str,
		special:    special,
		normalized: flag(object, "normalized", !special),
		singleWord: flag(object, "single_word", false),
		lstrip:     flag(object, "lstrip", false),
		rstrip:     flag(object, "rstrip", false),
	}
}

// pattern returns the text by which the token is found.
func (a addedToken) pattern(n normalizer) string {
	if a.normalized {
		return n.apply(a.text)
	}
	return a.text
}

// resolveAdded merges the file's added tokens with the config's. As in the
// tokenizers library, the ids that the files state do not count: a token takes
// its id in the vocabulary, or else the next after it.
func resolveAdded(list gjson.Result, config *Config, vocab *vocabulary) []addedToken {
	var tokens []addedToken
	index := map[string]int{}
	next := int32(vocab.count)
	add := func(a addedToken, override bool) {
		if i, ok := index[a.text]; ok {
			if override {
				a.id, a.special = tokens[i].id, a.special || tokens[i].special
				tokens[i] = a
			}
			return
		}
		if a.text == "" {
			return
		}
		if a.id = vocab.id(a.text); a.id == none {
			a.id = next
		}
		next = max(next, a.id+1)
		index[a.text] = len(tokens)
		tokens = append(tokens, a)
	}
	for _, object := range list.Array() {
		add(parseAdded(object), true)
	}
	named := map[string]bool{}
	for _, text := range config.SpecialTokens {
		named[text] = true
	}
	for _, a := range config.added {
		if i, ok := index[a.text]; ok {
			if a.id = tokens[i].id; a == tokens[i] {
				continue
			}
		}
		a.special = a.special || named[a.text]
		add(a, true)
	}
	for _, a := range config.fallback {
		add(a, false)
	}
	return tokens
}

// An addedMatcher finds added tokens, leftmost first and then longest, in a trie.
type addedMatcher struct {
	root         [256]int32 // the node for each first byte; 0 if there is none
	edges        map[trieEdge]int32
	ends         []*addedToken // by node
	byID         map[int32]*addedToken
	splitSpecial bool
}

type trieEdge struct{ from, label int32 }

func newAddedMatcher(splitSpecial bool) addedMatcher {
	return addedMatcher{edges: map[trieEdge]int32{}, ends: []*addedToken{nil}, byID: map[int32]*addedToken{}, splitSpecial: splitSpecial}
}

func newAddedMatchers(tokens []addedToken, n normalizer, splitSpecial bool) (raw, normalized addedMatcher) {
	raw, normalized = newAddedMatcher(splitSpecial), newAddedMatcher(splitSpecial)
	for i, a := range tokens {
		m := &raw
		if a.normalized {
			m = &normalized
		}
		m.insert(a.pattern(n), &tokens[i])
	}
	return raw, normalized
}

func (m *addedMatcher) insert(pattern string, token *addedToken) {
	var node int32
	for i := range len(pattern) {
		edge := trieEdge{node, int32(pattern[i])}
		if node = m.edges[edge]; node == 0 {
			node = int32(len(m.ends))
			m.ends = append(m.ends, nil)
			m.edges[edge] = node
		}
		if i == 0 {
			m.root[pattern[0]] = node
		}
	}
	if m.ends[node] == nil {
		m.ends[node], m.byID[token.id] = token, token
	}
}

// find returns the first token at or after from, or nil.
func (m *addedMatcher) find(text string, from int) (token *addedToken, start, end int) {
	for start = from; start < len(text); start++ {
		for node, i := m.root[text[start]], start+1; node != 0; i++ {
			if m.ends[node] != nil {
				token, end = m.ends[node], i
			}
			if i == len(text) {
				break
			}
			node = m.edges[trieEdge{node, int32(text[i])}]
		}
		if token != nil {
			break
		}
	}
	return token, start, end
}

// split gives the added tokens in p to token and the text between them to rest.
func (m *addedMatcher) split(p piece, token func(id int32, start int), rest sink) error {
	done := 0
	for from := 0; ; {
		a, start, end := m.find(p.text, from)
		if a == nil {
			break
		}
		from = end // even after rstrip, which can therefore overlap the next match
		if a.special && m.splitSpecial || a.singleWord && touchesWord(p.text, start, end) {
			continue
		}
		if a.lstrip && done < start {
			start = done + len(strings.TrimRightFunc(p.text[done:start], unicode.IsSpace))
		}
		if a.rstrip {
			end = len(p.text) - len(strings.TrimLeftFunc(p.text[max(end, done):], unicode.IsSpace))
		}
		if a.lstrip && done >= end {
			continue // the previous token absorbed all of it
		}
		if done < start {
			if err := rest(p.slice(done, start)); err != nil {
				return err
			}
		}
		token(a.id, p.start+start)
		done = end
	}
	if done < len(p.text) {
		return rest(p.slice(done, len(p.text)))
	}
	return nil
}

func touchesWord(text string, start, end int) bool {
	before, _ := utf8.DecodeLastRuneInString(text[:start])
	after, _ := utf8.DecodeRuneInString(text[end:])
	return isWord(before) || isWord(after)
}
