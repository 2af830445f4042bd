package grammar

import (
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"

	"lockstep/internal/excerpt"
)

// Limits on a schema, which docs/reference/schemas.md states.
const (
	maxSchemaBytes = 256 << 10
	maxSchemaDepth = 100
)

// An element is a JSON value in the schema's document that knows where it is.
type element struct {
	gjson.Result
	parent   *element
	name     string     // its key or index in parent
	children []*element // in the order written
	named    map[string]*element
	schema   *schema // what it means as a schema, once read
}

func checkSize(text string) error {
	if len(text) > maxSchemaBytes {
		return fmt.Errorf("the schema has %d bytes; the limit is %d", len(text), maxSchemaBytes)
	}
	return nil
}

func parseDocument(text string) (*element, error) {
	if value := jsontext.Value(text); !value.IsValid() {
		return nil, errors.New("the schema is not one JSON value in UTF-8 without repeated keys")
	}
	root := &element{Result: gjson.Parse(text)}
	return root, root.readChildren(1)
}

func (e *element) readChildren(depth int) error {
	if e.Type != gjson.JSON {
		return nil
	}
	if depth > maxSchemaDepth {
		return fmt.Errorf("the schema nests more than %d levels deep; move parts of it to $defs", maxSchemaDepth)
	}
	e.named = map[string]*element{}
	for key, value := range e.ForEach {
		child := &element{Result: value, parent: e, name: key.Str}
		if e.IsArray() {
			child.name = strconv.Itoa(len(e.children))
		}
		e.children, e.named[child.name] = append(e.children, child), child
		if err := child.readChildren(depth + 1); err != nil {
			return err
		}
	}
	return nil
}

// path returns the element's JSON pointer, as a $ref would spell it, made fit for a message.
func (e *element) path() string {
	if e.parent == nil {
		return "#"
	}
	name := excerpt.Quote(strings.NewReplacer("~", "~0", "/", "~1").Replace(e.name))
	return e.parent.path() + "/" + name[1:strings.LastIndexByte(name, '"')]
}

// shown returns the element as a message quotes it.
func (e *element) shown() string {
	if e.Type == gjson.String {
		return excerpt.Quote(e.Str)
	}
	return excerpt.Quote(e.Raw)
}

// find follows the JSON pointer in a reference's fragment. It returns nil if nothing is there.
func (e *element) find(fragment string) *element {
	pointer, err := url.PathUnescape(fragment)
	if err != nil {
		return nil
	}
	names := strings.Split(pointer, "/")
	for _, name := range names[1:] {
		if e = e.named[strings.ReplaceAll(strings.ReplaceAll(name, "~1", "/"), "~0", "~")]; e == nil {
			break
		}
	}
	return e
}

// refuse returns an error about the keyword whose value is e.
func (e *element) refuse(format string, args ...any) error {
	return fmt.Errorf("schema keyword %s at %s %s", excerpt.Quote(e.name), e.parent.path(), fmt.Sprintf(format, args...))
}
