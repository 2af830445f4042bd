package tablefile

import (
	"strings"

	"github.com/tidwall/gjson"
)

// Properties returns a column for each top-level property of a JSON schema, which is valid JSON.
func Properties(schema []byte) (columns []Column) {
	var s Shape
	r := schemaReader{root: gjson.ParseBytes(schema), left: maxSchemaNodes}
	r.read(&s, r.root, 0)
	for _, f := range s.fields {
		columns = append(columns, f.Column(f.name))
	}
	return columns
}

// maxSchemaNodes bounds the work on a schema whose references multiply.
const maxSchemaNodes = 100_000

type schemaReader struct {
	root gjson.Result
	left int
	open []string // the references that are being followed
}

var schemaKinds = map[string]kind{"boolean": boolean, "integer": integer, "number": float, "string": text, "array": list, "object": object}

// read makes s hold the values that a schema allows.
func (r *schemaReader) read(s *Shape, schema gjson.Result, depth int) {
	keys := schema.Map()
	if r.left--; r.left < 0 || depth > maxDepth {
		s.widen(mixed)
		return
	}
	switch {
	case keys["const"].Exists():
		s.Observe(keys["const"])
		return
	case keys["enum"].IsArray():
		for _, value := range keys["enum"].Array() {
			s.Observe(value)
		}
		return
	}
	typed := r.readOwn(s, keys, depth)
	if ref := keys["$ref"]; ref.Exists() {
		typed = true
		r.follow(s, ref.Str, depth)
	}
	for _, key := range []string{"anyOf", "oneOf", "allOf"} {
		for _, branch := range keys[key].Array() {
			// Beside a type, a branch that has none only constrains it.
			if !typed || branch.Get("properties").Exists() {
				r.read(s, branch, depth)
			}
		}
		typed = typed || keys[key].Exists()
	}
	if !typed {
		s.widen(mixed)
	}
}

func (r *schemaReader) readOwn(s *Shape, keys map[string]gjson.Result, depth int) (typed bool) {
	for _, name := range keys["type"].Array() {
		s.widen(schemaKinds[name.Str])
	}
	if keys["properties"].Exists() {
		s.widen(object)
	}
	open := keys["additionalProperties"].IsObject() || keys["additionalProperties"].Bool() || keys["patternProperties"].Exists()
	switch {
	case s.kind == object && open && depth > 0, s.kind == list && keys["prefixItems"].Exists():
		s.widen(mixed)
	case s.kind == object:
		for name, property := range keys["properties"].ForEach {
			r.read(s.field(name.Str), property, depth+1)
		}
	case s.kind == list && strings.Contains(keys["type"].Raw, "array"):
		r.read(s.item, keys["items"], depth+1)
	}
	return keys["type"].Exists() || keys["properties"].Exists()
}

func (r *schemaReader) follow(s *Shape, ref string, depth int) {
	target := r.root
	for part := range strings.SplitSeq(strings.TrimPrefix(ref, "#"), "/") {
		if part != "" {
			target = target.Get(gjson.Escape(strings.NewReplacer("~1", "/", "~0", "~").Replace(part)))
		}
	}
	for _, open := range r.open {
		if open == ref {
			target = gjson.Result{} // no column type is recursive
		}
	}
	r.open = append(r.open, ref)
	r.read(s, target, depth)
	r.open = r.open[:len(r.open)-1]
}
