package openai

import (
	"slices"

	"lockstep/text/grammar"
)

// Limits on structured_outputs.choice.
const (
	maxOptions     = 4096
	maxOptionBytes = 1024
)

// Format constrains an answer to a JSON schema, or to one of some texts.
type Format struct {
	FormatParam string // that asks for it; empty if the answer is free
	Schema      string // as written, since the order of properties matters
	Options     []string
}

func (f *Format) read(b *fields) {
	b.object("response_format", f.readResponseFormat)
	b.object("structured_outputs", func(o *fields) {
		f.readGuides(o, "")
		if o.flag("json_object") {
			f.set(o, "json_object", Format{Schema: grammar.AnyObject})
		}
	})
	f.readGuides(b, "guided_") // as vLLM spelled them before structured_outputs
}

func (f *Format) readGuides(o *fields, prefix string) {
	if schema := o.take(prefix + "json"); schema.Exists() {
		f.set(o, prefix+"json", Format{Schema: schema.String()}) // vLLM also takes a schema inside a string
	}
	if options := read[[]string](o, o.atMost(prefix+"choice", maxOptions), "a list of strings"); options != nil {
		if len(*options) == 0 || slices.ContainsFunc(*options, func(s string) bool { return s == "" || len(s) > maxOptionBytes }) {
			o.refuse(CodeInvalid, prefix+"choice", "must list 1 to %d strings of 1 to %d bytes", maxOptions, maxOptionBytes)
		}
		f.set(o, prefix+"choice", Format{Options: *options})
	}
}

func (f *Format) readResponseFormat(o *fields) {
	switch kind := value(read[string](o, "type", "a string")); kind {
	case "text":
	case "json_object":
		f.set(o, "type", Format{Schema: grammar.AnyObject})
	case "json_schema":
		o.object("json_schema", func(spec *fields) {
			// These label the schema, and the model does not see them. Every schema is enforced, strict or not.
			read[string](spec, "name", "a string")
			read[string](spec, "description", "a string")
			spec.flag("strict")
			if schema := spec.take("schema"); schema.Exists() {
				f.set(spec, "schema", Format{Schema: schema.Raw})
			}
		})
		if f.FormatParam == "" {
			o.refuse(CodeInvalid, "json_schema.schema", "is missing")
		}
	default:
		o.refuse(CodeUnsupported, "type", "must be text, json_object or json_schema, not %.40q", kind)
	}
}

func (f *Format) set(o *fields, name string, to Format) {
	if f.FormatParam != "" {
		o.refuse(CodeInvalid, name, "cannot go with %s; give one format", f.FormatParam)
	}
	*f, f.FormatParam = to, o.path+name
}
