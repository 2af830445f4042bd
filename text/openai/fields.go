package openai

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"lockstep/runner"
)

// fields reads a valid JSON object field by field, and keeps the first failure.
type fields struct {
	left    []field // none of them null, which is the same as missing
	path    string  // to the object, for messages
	failure *runner.Failure
}

type field struct {
	name  string
	value gjson.Result
}

func fieldsOf(object gjson.Result, path string) *fields {
	b := &fields{path: path}
	for name, value := range object.ForEach {
		if len(b.left) == maxFields {
			b.refuse(CodeInvalid, name.Str, "follows %d other fields, which is the limit for an object", maxFields)
			break
		}
		if value.Type != gjson.Null {
			b.left = append(b.left, field{name.Str, value})
		}
	}
	return b
}

// longestName keeps a refusal short, whatever field it names.
const longestName = 200

func (b *fields) refuse(code, name, format string, args ...any) {
	if b.failure == nil {
		param := fmt.Sprintf("%s%.*s", b.path, longestName, name)
		b.failure = Refuse(code, param, "%q %s", param, fmt.Sprintf(format, args...))
	}
}

// take removes the first field of a name. The result of a missing one does not exist.
func (b *fields) take(name string) (v gjson.Result) {
	for i := range b.left {
		if b.left[i].name == name {
			v = b.left[i].value
			b.left = slices.Delete(b.left, i, i+1)
			break
		}
	}
	return v
}

// atMost drops and refuses a field that is a list or an object of more than limit members. It returns the name.
func (b *fields) atMost(name string, limit int) string {
	if slices.ContainsFunc(b.left, func(f field) bool { return f.name == name && exceeds(f.value, limit) }) {
		b.take(name)
		b.refuse(CodeInvalid, name, "has more than the limit of %d entries", limit)
	}
	return name
}

// read takes a field of type T, which kind describes.
func read[T any](b *fields, name, kind string) *T {
	given := b.take(name)
	if !given.Exists() {
		return nil
	}
	v := new(T)
	var ok bool
	switch to := any(v).(type) {
	case *string:
		*to, ok = given.Str, given.Type == gjson.String
	case *float64:
		*to, ok = given.Num, given.Type == gjson.Number
	case *bool:
		*to, ok = given.Type == gjson.True, given.IsBool()
	default:
		ok = json.Unmarshal([]byte(given.Raw), v) == nil
	}
	if !ok {
		b.refuse(CodeInvalid, name, "must be %s, not %.40s", kind, given.Raw)
		return nil
	}
	return v
}

// within has visit read an object inside this one, and refuses what it leaves.
func (b *fields) within(name string, object gjson.Result, visit func(*fields)) {
	if !object.IsObject() {
		b.refuse(CodeInvalid, name, "must be an object, not %.40s", object.Raw)
		return
	}
	inner := fieldsOf(object, b.path+name+".")
	visit(inner)
	inner.refuseRest()
	b.failure = cmp.Or(b.failure, inner.failure)
}

// object takes a field that is an object, if it is there, and has visit read it.
func (b *fields) object(name string, visit func(*fields)) {
	if object := b.take(name); object.Exists() {
		b.within(name, object, visit)
	}
}

// each has visit read every object in a list.
func (b *fields) each(name string, list gjson.Result, visit func(*fields)) {
	for i, object := range list.ForEach {
		if b.within(name+"["+strconv.Itoa(int(i.Num))+"]", object, visit); b.failure != nil {
			break
		}
	}
}

func (b *fields) number(name string, lo, hi float64) *float64 {
	v := read[float64](b, name, "a number")
	if v != nil && (*v < lo || *v > hi) {
		b.refuse(CodeInvalid, name, "must be from %v to %v, not %v", lo, hi, *v)
	}
	return v
}

// integer takes a whole number, also one written as 16.0, as pandas writes a column with gaps.
func (b *fields) integer(name string, lo, hi int) *int {
	v := read[float64](b, name, "an integer")
	if v == nil {
		return nil
	}
	if *v != math.Trunc(*v) || *v < float64(lo) || *v > float64(hi) {
		b.refuse(CodeInvalid, name, "must be an integer from %d to %d, not %v", lo, hi, *v)
		return nil
	}
	return new(int(*v))
}

// seed takes a 64-bit integer. With a fraction or exponent it must be small enough that no digit can have been lost.
func (b *fields) seed(name string) *int64 {
	if i := slices.IndexFunc(b.left, func(f field) bool { return f.name == name }); i >= 0 {
		if exact, err := strconv.ParseInt(b.left[i].value.Raw, 10, 64); err == nil {
			b.take(name)
			return &exact
		}
	}
	if n := b.integer(name, -(1<<53 - 1), 1<<53-1); n != nil {
		return new(int64(*n))
	}
	return nil
}

// prompts takes a text or a list of token ids, or a list of up to limit of either. It returns nil for a missing field.
func (b *fields) prompts(name string, limit int) (prompts []Prompt) {
	given := b.take(name)
	if !given.Exists() {
		return nil
	}
	// A list of prompts is told from a list of token ids by a string or a list in it.
	list := []gjson.Result{given}
	if given.IsArray() && strings.ContainsAny(given.Raw[1:], `"[`) {
		if exceeds(given, limit) {
			b.refuse(CodeInvalid, name, "holds more than %d items; divide them among several requests", limit)
			return nil
		}
		list = given.Array()
	}
	prompts = make([]Prompt, len(list))
	for i, item := range list {
		if item.Type == gjson.String {
			prompts[i].Text = item.Str
		} else if prompts[i].Tokens = tokenIDs(item); prompts[i].Tokens == nil {
			b.refuse(CodeInvalid, name, "must be a string or a list of token ids, or a list of either")
			break
		}
	}
	return prompts
}

// tokenIDs reads a list of ids, or returns nil.
func tokenIDs(list gjson.Result) []int32 {
	if !list.IsArray() {
		return nil
	}
	ids, items := make([]int32, 0, strings.Count(list.Raw, ",")+1), strings.TrimSpace(list.Raw[1:len(list.Raw)-1])
	if items == "" {
		return ids
	}
	for item := range strings.SplitSeq(items, ",") {
		id, err := strconv.ParseInt(strings.TrimSpace(item), 10, 32)
		if err != nil {
			return nil
		}
		ids = append(ids, int32(id))
	}
	return ids
}

// truncation takes truncate_prompt_tokens: a number of tokens, -1 for as many as fit, or 0 if it is unset.
func (b *fields) truncation() int {
	const name = "truncate_prompt_tokens"
	n := b.integer(name, -1, math.MaxInt32)
	if n != nil && *n == 0 {
		b.refuse(CodeInvalid, name, "must be at least 1, or -1 for as many as fit")
	}
	return value(n)
}

func (b *fields) flag(name string) bool { return b.flagOr(name, false) }

func (b *fields) flagOr(name string, unset bool) bool {
	return valueOr(read[bool](b, name, "true or false"), unset)
}

func value[T any](p *T) (zero T) { return valueOr(p, zero) }

func valueOr[T any](p *T, unset T) T {
	if p == nil {
		return unset
	}
	return *p
}

// neutral gives, for parameters that are not supported, the values that ask for
// nothing. Programs that write every parameter out send these.
var neutral = map[string][]string{
	"best_of": {"1"}, "echo": {"false"}, "use_beam_search": {"false"}, "length_penalty": {"1"}, "bad_words": {"[]"},
	"tools": {"[]"}, "tool_calls": {"[]"}, "annotations": {"[]"}, "functions": {"[]"}, "documents": {"[]"},
	"tool_choice": {`"none"`, `"auto"`}, "function_call": {`"none"`, `"auto"`}, // there are no tools to choose from
	"continue_final_message": {"false"}, "continuous_usage_stats": {"false"}, "include_reasoning": {"true"},
	"priority": {"0"}, "spaces_between_special_tokens": {"true"}, "suffix": {`""`}, "modalities": {`["text"]`},
	"return_tokens_as_token_ids": {"false"}, "mm_processor_kwargs": {"{}"}, "vllm_xargs": {"{}"},
	"embed_dtype": {`"float32"`}, "endianness": {`"native"`},
}

// refuseRest refuses the first field that nothing has taken, unless it asks for nothing.
func (b *fields) refuseRest() {
	for _, f := range b.left {
		if only, known := neutral[f.name]; !known {
			b.refuse(CodeUnsupported, f.name, "is not supported; remove it")
		} else if !slices.Contains(only, canonical(f.value.Raw)) {
			b.refuse(CodeUnsupported, f.name, "is not supported, except as %s", strings.Join(only, " or "))
		}
	}
	b.left = nil
}

// canonical respells JSON so that equal values have equal text, or returns "".
func canonical(raw string) string {
	var v any
	const longest = 1024 // no neutral value comes near this
	if len(raw) > longest || json.Unmarshal([]byte(raw), &v) != nil {
		return ""
	}
	text, _ := json.Marshal(v) // what was just read can be written
	return string(text)
}
