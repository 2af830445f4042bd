package pipeline

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Bounds on a file once its aliases are expanded.
const (
	maxNodes = 100_000
	maxDepth = 100
)

type node = yaml.Node

// reader reads one file, and keeps the first fault that it finds. After that its methods return zero values.
type reader struct {
	file  string
	nodes int
	err   error
}

func (r *reader) fail(at *node, format string, args ...any) {
	if r.err == nil {
		r.err = fmt.Errorf("%s:%d:%d: %s", r.file, at.Line, at.Column, fmt.Sprintf(format, args...))
	}
}

// documents parses the file. JSON has a parser of its own, since YAML's refuses some of it, such as surrogate pairs.
func (r *reader) documents(data []byte) (all []*node, err error) {
	if data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data); err != nil || !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
		return nil, fmt.Errorf("%s: the file is not text in UTF-8; save it in that encoding", r.file)
	}
	if len(bytes.TrimSpace(data)) > 0 && (json.Valid(data) || strings.EqualFold(filepath.Ext(r.file), ".json")) {
		all = []*node{r.json(data)}
	} else {
		for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
			var document node
			if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
				break
			} else if err != nil {
				if bytes.Contains(data, []byte("\n\t")) {
					err = fmt.Errorf("%w; YAML is indented with spaces, and this file has tabs", err)
				}
				return nil, fmt.Errorf("%s: %w", r.file, err)
			} else if len(document.Content) > 0 && document.Content[0].ShortTag() != "!!null" {
				all = append(all, document.Content[0])
			}
		}
	}
	for i := range all {
		all[i] = r.expand(all[i], 0)
	}
	if all == nil {
		return nil, fmt.Errorf("%s: the file holds no pipeline", r.file)
	}
	return all, r.err
}

func (r *reader) json(data []byte) *node {
	place, placed := node{Line: 1, Column: 1}, 0
	at := func(offset int64) *node {
		for ; placed < min(int(offset), len(data)); placed++ {
			if place.Column++; data[placed] == '\n' {
				place.Line, place.Column = place.Line+1, 1
			}
		}
		return &node{Kind: yaml.ScalarNode, Line: place.Line, Column: place.Column}
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(data, new(json.RawMessage))); ok {
		r.fail(at(syntax.Offset-1), "%v", syntax)
		return &place
	}
	decoder := jsontext.NewDecoder(bytes.NewReader(data), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	var read func() *node
	read = func() *node {
		rest := bytes.TrimLeft(data[decoder.InputOffset():], " \t\r\n,:")
		n := at(int64(len(data) - len(rest)))
		token, _ := decoder.ReadToken() // the syntax is good
		switch token.Kind() {
		case '}', ']':
			return nil
		case '{':
			n.Kind = yaml.MappingNode
		case '[':
			n.Kind = yaml.SequenceNode
		case '"':
			n.Tag, n.Value = "!!str", token.String()
		default:
			n.Value = token.String()
		}
		if n.Kind != yaml.ScalarNode {
			for child := read(); child != nil; child = read() {
				n.Content = append(n.Content, child)
			}
		}
		return n
	}
	return read()
}

// expand replaces aliases with what they name, and refuses repeated keys.
func (r *reader) expand(n *node, depth int) *node {
	if r.nodes++; r.nodes > maxNodes || depth > maxDepth {
		r.fail(n, "the file has over %d values or %d levels, or an alias inside its own anchor", maxNodes, maxDepth)
	}
	if r.err != nil {
		return n
	} else if n.Kind == yaml.AliasNode {
		return r.expand(n.Alias, depth+1)
	}
	seen := map[string]*node{}
	for i, child := range n.Content {
		child = r.expand(child, depth+1)
		if n.Content[i] = child; n.Kind != yaml.MappingNode || i%2 == 1 {
			continue
		}
		if child.Kind != yaml.ScalarNode || child.ShortTag() == "!!merge" {
			r.fail(child, "a key must be plain text; merge keys (<<) are not supported")
		} else if first := seen[child.Value]; first != nil {
			r.fail(child, "the key %q is already on line %d", child.Value, first.Line)
		}
		seen[child.Value] = child
	}
	return n
}

// entry is a member of a mapping.
type entry struct{ key, value *node }

func (r *reader) entries(n *node, what string) (all []entry) {
	if n.Kind != yaml.MappingNode {
		r.fail(n, "%s must be a mapping of keys to values", what)
		return nil
	}
	for pair := range slices.Chunk(n.Content, 2) {
		all = append(all, entry{pair[0], pair[1]})
	}
	return all
}

// fields returns a mapping's values by key. With known given, it refuses any other key.
func (r *reader) fields(n *node, what string, known ...string) map[string]*node {
	fields := map[string]*node{}
	if n == nil {
		return fields
	}
	for _, e := range r.entries(n, what) {
		if known != nil && !slices.Contains(known, e.key.Value) {
			r.fail(e.key, "%s has no key %q%s", what, e.key.Value, choices(known))
		}
		fields[e.key.Value] = e.value
	}
	return fields
}

// The methods below take nil for a key that is absent.

func (r *reader) list(n *node, what string) []*node {
	if n == nil {
		return nil
	} else if n.Kind != yaml.SequenceNode {
		r.fail(n, "%s must be a list", what)
		return nil
	}
	return n.Content
}

func (r *reader) text(n *node, what string) string {
	if n == nil {
		return ""
	} else if n.Kind != yaml.ScalarNode || n.Value == "" || n.ShortTag() == "!!null" {
		r.fail(n, "%s must be text", what)
	}
	return n.Value
}

// name reads text that is safe as part of a path. Dots would clash with references, unless dotted.
func (r *reader) name(n *node, what string, dotted bool) string {
	name, others := r.text(n, what), "_-"
	if dotted {
		others = "_.-"
	}
	if ok, _ := regexp.MatchString(`^\w[\w`+others+`]{0,199}$`, name); !ok && n != nil {
		r.fail(n, "%s is %q; use up to 200 ASCII letters, digits and %q, and start with a letter or digit", what, name, others)
	}
	return name
}

func (r *reader) count(n *node, what string, least int) (v int) {
	if n != nil && (n.ShortTag() != "!!int" || n.Decode(&v) != nil || v < least) {
		r.fail(n, "%s must be a whole number, at least %d", what, least)
	}
	return v
}

func (r *reader) duration(n *node, what string) time.Duration {
	if n == nil {
		return 0
	}
	text := n.Value
	if tag := n.ShortTag(); tag == "!!int" || tag == "!!float" {
		text += "s"
	}
	d, err := time.ParseDuration(text)
	if err != nil || d <= 0 {
		r.fail(n, "%s must be a time above zero, such as 50ms, 30s or 2h", what)
	}
	return d
}
