package tokenizer

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// bpe is the byte-pair encoding model.
type bpe struct {
	vocab  *vocabulary
	merges mergeTable
	// byteIDs holds each byte's token, or none: its spelling in a byte-level
	// vocabulary, and otherwise its <0xNN> fallback.
	byteIDs      [256]int32
	unknown      int32 // or none, which drops unknown characters
	byteLevel    bool
	fuseUnknown  bool // a run of unknown characters is one token
	ignoreMerges bool // a word in the vocabulary is one token
	// merged says, by id, that merging the token's own spelling has been seen to give the token.
	// Most words of a text are such tokens, and then need one lookup.
	merged  []atomic.Bool
	mergers sync.Pool
}

func parseBPE(fields map[string]gjson.Result, vocab *vocabulary, byteLevel bool) (*bpe, error) {
	for _, option := range []string{"dropout", "continuing_subword_prefix", "end_of_word_suffix"} {
		if v := fields[option]; v.Num != 0 || v.Str != "" {
			return nil, unsupported("BPE option", option, "BPE without it")
		}
	}
	fallback := fields["byte_fallback"].Bool()
	m := &bpe{
		vocab:        vocab,
		unknown:      none,
		byteLevel:    byteLevel,
		fuseUnknown:  fields["fuse_unk"].Bool(),
		ignoreMerges: fields["ignore_merges"].Bool(),
		merged:       make([]atomic.Bool, len(vocab.names)),
		mergers:      sync.Pool{New: func() any { return new(merger) }},
	}
	for b := range m.byteIDs {
		switch {
		case byteLevel:
			m.byteIDs[b] = vocab.id(string(byteToRune(byte(b))))
		case fallback:
			m.byteIDs[b] = vocab.id(fmt.Sprintf("<0x%02X>", b))
		default:
			m.byteIDs[b] = none
		}
	}
	complete := len(m.missingBytes()) == 0
	if byteLevel && fallback && !complete {
		return nil, unsupported("BPE option", "byte_fallback after ByteLevel", "only one of them")
	}
	if name := fields["unk_token"].Str; name != "" {
		if m.unknown = vocab.id(name); m.unknown == none && !complete {
			return nil, fmt.Errorf("unk_token %q is not in the vocabulary; add it or set unk_token to null", name)
		}
	}
	var err error
	m.merges, err = parseMerges(fields["merges"], vocab)
	return m, err
}

// parseMerges accepts each merge as "left right" or as ["left", "right"].
func parseMerges(list gjson.Result, vocab *vocabulary) (mergeTable, error) {
	if !list.IsArray() {
		return mergeTable{}, errors.New("model.merges is not a list; download the file again")
	}
	table := mergeTable{ranks: make(map[uint64]int32, len(vocab.ids)), results: make([]int32, 0, len(vocab.ids)), joins: new([256][256]bool)}
	var joined []byte
	for _, merge := range list.ForEach {
		if strings.HasPrefix(merge.Str, "#version") {
			continue
		}
		left, right := mergeParts(merge)
		joined = append(append(joined[:0], left...), right...)
		a, b := vocab.id(left), vocab.id(right)
		result, ok := vocab.ids[string(joined)]
		if !ok || a == none || b == none {
			return mergeTable{}, fmt.Errorf("merge %s needs a token that is not in the vocabulary; download the file again", merge.Raw)
		}
		table.ranks[pack(a, b)] = int32(len(table.results))
		table.results = append(table.results, result)
		if left != "" && right != "" {
			table.joins[left[len(left)-1]][right[0]] = true
		}
	}
	return table, nil
}

func mergeParts(merge gjson.Result) (left, right string) {
	if merge.Type == gjson.String {
		left, right, _ = strings.Cut(merge.Str, " ")
		return left, right
	}
	for _, part := range merge.ForEach {
		left, right = right, part.Str
	}
	return left, right
}

func (m *bpe) appendIDs(ids []int32, word string) ([]int32, error) {
	whole := m.wholeWord(word)
	if whole != none && (m.ignoreMerges || m.merged[whole].Load()) {
		return append(ids, whole), nil
	}
	start := len(ids)
	if ids = m.appendSymbols(ids, word); len(ids)-start > 1 {
		count, err := m.merge(ids[start:])
		if err != nil {
			return nil, err
		}
		ids = ids[:start+count]
	}
	if len(ids)-start == 1 && ids[start] == whole {
		m.merged[whole].Store(true)
	}
	return ids, nil
}

// A long word, as a whole text is to SentencePiece, is merged in runs of at least minRun symbols.
// The time and memory that a run takes grow with its length, so maxRun bounds that.
const (
	minRun = 256
	maxRun = 1 << 20
)

var errLongRun = fmt.Errorf("the text has a run of more than %d bytes that the tokenizer reads as one word; shorten it or break it up", maxRun)

// merge merges a word's symbols in place, and returns how many tokens remain.
func (m *bpe) merge(symbols []int32) (int, error) {
	w := m.mergers.Get().(*merger)
	defer m.mergers.Put(w)
	count := 0
	for rest := symbols; len(rest) > 0; {
		end := min(minRun, len(rest))
		for end < len(rest) && m.mayJoin(rest[end-1], rest[end]) {
			end++
		}
		if end > maxRun {
			return 0, errLongRun
		}
		count += copy(symbols[count:], rest[:w.merge(&m.merges, rest[:end])])
		rest = rest[end:]
	}
	return count, nil
}

// mayJoin is false only if no token can reach across two adjacent symbols.
func (m *bpe) mayJoin(left, right int32) bool {
	before, after := m.vocab.names[left], m.vocab.names[right]
	return before == "" || after == "" || m.merges.joins[before[len(before)-1]][after[0]]
}

// wholeWord returns the token that is spelled as word, or none.
func (m *bpe) wholeWord(word string) int32 {
	if len(word) > m.vocab.longest {
		return none
	}
	if !m.byteLevel {
		return m.vocab.id(word)
	}
	var buf [64]byte
	if id, ok := m.vocab.ids[string(appendSpelling(buf[:0], word))]; ok {
		return id
	}
	return none
}

// appendSymbols appends the unmerged tokens of word. An unknown token is held
// until the next character in the vocabulary, so byte fallbacks overtake it, as
// they do in the tokenizers library.
func (m *bpe) appendSymbols(ids []int32, word string) []int32 {
	held := false
	for word != "" {
		id, size := m.firstSymbol(word)
		char := word[:size]
		word = word[size:]
		if id == none && m.hasBytes(char) {
			for i := range size {
				ids = append(ids, m.byteIDs[char[i]])
			}
			continue
		}
		if held && (id != none || !m.fuseUnknown) {
			ids = append(ids, m.unknown)
		}
		if id != none {
			ids = append(ids, id)
		}
		held = id == none && m.unknown != none
	}
	if held {
		ids = append(ids, m.unknown)
	}
	return ids
}

func (m *bpe) firstSymbol(word string) (id int32, size int) {
	if m.byteLevel {
		return m.byteIDs[word[0]], 1
	}
	_, size = utf8.DecodeRuneInString(word)
	return m.vocab.id(word[:size]), size
}

func (m *bpe) hasBytes(char string) bool {
	for i := range len(char) {
		if m.byteIDs[char[i]] == none {
			return false
		}
	}
	return true
}

// missingBytes lists the bytes that UTF-8 can hold and that have no token.
func (m *bpe) missingBytes() []byte {
	var missing []byte
	for b, id := range m.byteIDs {
		if id == none && b < 0xf5 && b != 0xc0 && b != 0xc1 {
			missing = append(missing, byte(b))
		}
	}
	return missing
}

func (m *bpe) coverage() bound {
	b := bound{maxBytes: utf8.UTFMax} // an unknown token
	for _, name := range m.vocab.names {
		if len(name) <= b.maxBytes {
			continue
		}
		if m.byteLevel {
			b.maxBytes = max(b.maxBytes, utf8.RuneCountInString(name))
		} else {
			b.maxBytes = len(name)
		}
	}
	switch missing := m.missingBytes(); {
	case len(missing) == 0 || m.unknown != none && !m.fuseUnknown:
		return b
	case m.unknown == none && m.byteLevel:
		b.dropped = missing
		return b
	}
	return bound{}
}

func (m *bpe) unknownID() int32 { return m.unknown }

func (m *bpe) without(hidden func(int32) bool) model { return plainBPE{m, hidden} }

// plainBPE takes a hidden token apart again, in the rare vocabulary whose merges lead to one.
type plainBPE struct {
	*bpe
	hidden func(int32) bool
}

func (m plainBPE) appendIDs(ids []int32, word string) ([]int32, error) {
	start := len(ids)
	ids, err := m.bpe.appendIDs(ids, word)
	if err != nil || !slices.ContainsFunc(ids[start:], m.hidden) {
		return ids, err
	}
	merged := slices.Clone(ids[start:])
	ids = ids[:start]
	for _, id := range merged {
		switch name := m.vocab.names[id]; {
		case id == m.unknown || !m.hidden(id):
			ids = append(ids, id)
		case m.byteLevel:
			ids = m.appendSymbols(ids, string(appendUnspelled(nil, name)))
		default:
			ids = m.appendSymbols(ids, name)
		}
	}
	return ids, nil
}
