package grammar

import "strings"

// address returns what a schema's id says before any fragment. A schema that has one is a
// resource: the references within it start from it.
func (r *reader) address(e *element) string {
	id := e.named[r.draft.idKeyword()]
	if id == nil || e != r.document && !r.draft.checks(id) {
		return ""
	}
	address, _, _ := strings.Cut(id.Str, "#")
	return address
}

// resolve returns the element that a $ref names, or nil.
func (r *reader) resolve(k *element) *element {
	address, fragment, _ := strings.Cut(k.Str, "#")
	resource := k.parent
	for resource != r.document && r.address(resource) == "" {
		r.work.spend(1)
		resource = resource.parent
	}
	switch {
	case k.Str == "":
		return nil
	case address != "" && address == r.address(r.document):
		resource = r.document
	case address != "":
		return nil
	}
	if fragment != "" && fragment[0] != '/' {
		return r.anchored(resource, fragment)
	}
	if target := resource.find(fragment); target != nil {
		return target
	}
	// Many authors take an inner id for a label, and point from the root regardless.
	return r.document.find(fragment)
}

// anchored returns the schema with a plain name, such as "#node", in a resource.
func (r *reader) anchored(e *element, name string) *element {
	if anchor := e.named["$anchor"]; anchor != nil && anchor.Str == name {
		return e
	}
	if id := e.named[r.draft.idKeyword()]; id != nil && id.Str == "#"+name {
		return e
	}
	for _, child := range e.children {
		if !r.work.spend(1+len(name)/64) || r.address(child) != "" {
			continue
		}
		if found := r.anchored(child, name); found != nil {
			return found
		}
	}
	return nil
}

func (r *reader) readRef(s *schema, k *element) error {
	target := r.resolve(k)
	if target == nil {
		return k.refuse(`is %s, which is not a place in this schema such as "#/$defs/Name"`, k.shown())
	}
	referred, err := r.read(target)
	s.all, r.refs = append(s.all, referred), append(r.refs, k)
	return err
}
