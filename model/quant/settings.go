package quant

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lockstep/internal/excerpt"
)

// What to use in place of a scheme that is refused.
const (
	useAnother     = "use the model's bf16, FP8, W8A8, W4A16, AWQ, GPTQ, MXFP4 or NVFP4 release"
	useInt4        = "use the model's AWQ or W4A16 release, or the bf16 one with --quantization int8"
	useUnshuffled  = "use a release without act-order, such as AWQ, W4A16, or GPTQ with desc_act false"
	useE4M3        = "use a release in FP8 E4M3, or the bf16 one with --quantization fp8"
	useSymmetric   = "use a release whose weights are symmetric, or are 4-bit integers"
	useOtherWidths = "use a release of 4 bits, or the bf16 one with --quantization int8"
)

// maxBlock bounds a group or a block, so that sums of them cannot overflow.
const maxBlock = 1 << 24

// settings is an object in a config file. It keeps the first error, after which its methods
// return harmless values, so dialects need no checks. A null counts as absent.
type settings struct {
	path   string // from the top of the file, ending in a dot
	keys   []string
	values map[string]gjson.Result
	paths  map[string]string // of the keys that came from another object
	err    *error
}

// newSettings reads valid JSON. Of repeated keys the last counts, as in Python.
func newSettings(path string, object gjson.Result, err *error) settings {
	s := settings{path: path, values: map[string]gjson.Result{}, err: err}
	if !object.IsObject() {
		return s
	}
	for key, value := range object.ForEach {
		if _, repeated := s.values[key.Str]; !repeated {
			s.keys = append(s.keys, key.Str)
		}
		s.values[key.Str] = value
	}
	return s
}

// over is s, with the keys of base that it lacks.
func (s settings) over(base settings, keys ...string) settings {
	merged := settings{path: s.path, keys: s.keys, values: maps.Clone(s.values), paths: map[string]string{}, err: s.err}
	maps.Copy(merged.paths, s.paths)
	for _, key := range keys {
		if value, stated := base.values[key]; stated && !s.has(key) {
			merged.values[key], merged.paths[key] = value, base.pathOf(key)
		}
	}
	return merged
}

// pathOf is the path of the object in which a key was written.
func (s settings) pathOf(key string) string { return cmp.Or(s.paths[key], s.path) }

func (s settings) has(key string) bool { return s.values[key].Type != gjson.Null }

// says reports whether a key has a value other than false or an empty one.
func (s settings) says(key string) bool {
	v := s.values[key]
	if v.Type == gjson.JSON {
		return strings.TrimSpace(v.Raw[1:len(v.Raw)-1]) != ""
	}
	return v.Type == gjson.True || v.Str != "" || v.Num != 0
}

// spelling is the first of a key's spellings that is present, or else the first.
func (s settings) spelling(keys ...string) string { return keys[max(slices.IndexFunc(keys, s.has), 0)] }

func (s settings) fail(key, format string, args ...any) {
	if *s.err == nil {
		*s.err = fmt.Errorf("%s%s %s", s.pathOf(key), keyName(key), fmt.Sprintf(format, args...))
	}
}

// keyName quotes a key, unless it is a plain word.
func keyName(key string) string {
	if quoted := excerpt.Quote(key); quoted != `"`+key+`"` || strings.ContainsAny(key, ". ") {
		return quoted
	}
	return key
}

// refuse names a key and its value, and says what to do.
func (s settings) refuse(key, advice string) {
	if s.has(key) {
		s.fail(key, "%s is not supported; %s", s.show(key), advice)
	} else {
		s.fail(key, "is missing; %s", advice)
	}
}

// refuseAny refuses the keys that say anything.
func (s settings) refuseAny(advice string, keys ...string) {
	for _, key := range keys {
		if s.says(key) {
			s.refuse(key, advice)
		}
	}
}

func (s settings) show(key string) string {
	v := s.values[key]
	if v.Type == gjson.String {
		return excerpt.Quote(v.Str)
	}
	return fmt.Sprintf("%.80s", excerpt.Line(strings.Join(strings.Fields(v.Raw), " ")))
}

// is reports whether a key is present and ok, which says that its value is what it must be.
func (s settings) is(key string, ok bool, what string) bool {
	if s.has(key) && !ok {
		s.fail(key, "is %s, and must be %s", s.show(key), what)
	}
	return s.has(key) && ok
}

func (s settings) object(key string) settings {
	s.is(key, s.values[key].IsObject(), "an object")
	return newSettings(s.pathOf(key)+keyName(key)+".", s.values[key], s.err)
}

func (s settings) flag(key string, otherwise bool) bool {
	if v := s.values[key]; s.is(key, v.IsBool(), "true or false") {
		return v.Bool()
	}
	return otherwise
}

// word is a string in lower case.
func (s settings) word(key, otherwise string) string {
	if v := s.values[key]; s.is(key, v.Type == gjson.String, "a string") {
		return strings.ToLower(v.Str)
	}
	return otherwise
}

// oneOf is a word that must be among those allowed. The first is the default.
func (s settings) oneOf(key, advice string, allowed ...string) string {
	word := s.word(key, allowed[0])
	if !slices.Contains(allowed, word) {
		s.refuse(key, advice)
	}
	return word
}

func isSize(v gjson.Result) bool {
	return v.Type == gjson.Number && v.Num >= 1 && v.Num <= maxBlock && v.Num == float64(int(v.Num))
}

func (s settings) size(key string, otherwise int) int {
	if v := s.values[key]; s.is(key, isSize(v), "a positive whole number") {
		return int(v.Num)
	}
	return otherwise
}

// group is a size, or 0 for -1, which stands for a whole row.
func (s settings) group(key string, otherwise int) int {
	if s.values[key].Num == -1 {
		return 0
	}
	return s.size(key, otherwise)
}

// block is rows and columns, or zeros if the key is absent. Early files spell it "128x128".
func (s settings) block(key string) (rows, cols int) {
	v := s.values[key]
	if r, c, ok := strings.Cut(v.Str, "x"); ok {
		v = gjson.Parse("[" + r + "," + c + "]")
	}
	if pair := v.Array(); s.is(key, v.IsArray() && len(pair) == 2 && isSize(pair[0]) && isSize(pair[1]), "two positive whole numbers") {
		return int(pair[0].Num), int(pair[1].Num)
	}
	return 0, 0
}

func (s settings) texts(key string) []string { return s.textsIn(key, s.values[key]) }

// textsIn reads a list of strings, which is a key's value or a part of it.
func (s settings) textsIn(key string, list gjson.Result) (texts []string) {
	if !s.is(key, list.IsArray(), "a list of names") {
		return nil
	}
	for _, v := range list.Array() {
		if s.is(key, v.Type == gjson.String, "a list of names") {
			texts = append(texts, v.Str)
		}
	}
	return texts
}
