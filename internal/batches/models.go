package batches

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lockstep/internal/batchfile"
	"lockstep/internal/excerpt"
	"lockstep/runner"
)

// Catalog is the models that a request may name.
type Catalog struct {
	Names   []string `json:"names"`
	Default string   `json:"default"` // for one that names none; may be empty
}

// Choose gives the model that answers a request for name, which may be empty.
func (c Catalog) Choose(name string) (string, *runner.Failure) {
	f := &runner.Failure{Code: "model_not_found", Param: "model", Invalid: true}
	switch {
	case name == "" && c.Default != "":
		return c.Default, nil
	case slices.Contains(c.Names, name):
		return name, nil
	case len(c.Names) == 0:
		f.Message = "the server has no models; name them with `serve --model`, or start a worker that has one"
	case name == "":
		f.Message = "model is missing; the server has: " + strings.Join(c.Names, ", ")
	default:
		f.Message = fmt.Sprintf("the model %s is not served here; the server has: %s", excerpt.Quote(name), strings.Join(c.Names, ", "))
	}
	return "", f
}

func modelOf(l batchfile.Line) string { return gjson.GetBytes(l.Payload, "body.model").Str }

// modelNames follows the names that the lines of a file give.
type modelNames struct {
	first   string
	several bool
}

func (n *modelNames) add(name string) {
	if n.first == "" {
		n.first = name
	} else if name != "" && name != n.first {
		n.several = true
	}
}

// label is the name that only labels the requests, or empty. As in `run`, that is a file's one name, where
// there is one model to answer. Among several models, an unknown name may be a slip for any of them.
func (n *modelNames) label(c Catalog) string {
	if n.several || len(c.Names) != 1 || n.first == c.Names[0] {
		return ""
	}
	return n.first
}
