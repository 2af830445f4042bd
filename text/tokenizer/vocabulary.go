package tokenizer

import (
	"errors"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
)

// maxTokens keeps a damaged id from sizing the tables. The largest vocabularies
// in use have about 260,000 tokens.
const maxTokens = 1 << 22

// A vocabulary names the model's tokens, spelled as in tokenizer.json.
type vocabulary struct {
	ids     map[string]int32
	names   []string // by id; empty where there is no token
	count   int      // of tokens; added ones are numbered from here
	longest int      // bytes in a name
}

func parseVocabulary(object gjson.Result) (*vocabulary, error) {
	if !object.IsObject() {
		return nil, errors.New("model.vocab is not an object of token ids; download the file again")
	}
	estimate := min(strings.Count(object.Raw, ":"), maxTokens)
	v := &vocabulary{ids: make(map[string]int32, estimate), names: make([]string, 0, estimate)}
	for name, value := range object.ForEach {
		id, ok := parseID(value, maxTokens)
		if !ok {
			return nil, fmt.Errorf("token %q has id %s; ids must be whole numbers below %d", name.Str, value.Raw, maxTokens)
		}
		if missing := int(id) + 1 - len(v.names); missing > 0 {
			v.names = append(v.names, make([]string, missing)...)
		}
		v.ids[name.Str], v.names[id] = id, name.Str
		v.longest = max(v.longest, len(name.Str))
	}
	v.count = len(v.ids)
	return v, nil
}

func parseID(value gjson.Result, limit int) (int32, bool) {
	if value.Type != gjson.Number || value.Num < 0 || value.Num >= float64(limit) {
		return 0, false
	}
	id := int32(value.Num)
	return id, float64(id) == value.Num
}

// id returns the id of name, or none.
func (v *vocabulary) id(name string) int32 {
	if id, ok := v.ids[name]; ok {
		return id
	}
	return none
}

// none stands where there is no token, or no neighbouring symbol.
const none = -1
