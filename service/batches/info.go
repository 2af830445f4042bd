package batches

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"lockstep/internal/excerpt"
	"lockstep/runner"
	"lockstep/service/store"
)

// Info is what is fixed about a batch when it is created.
type Info struct {
	Endpoint string            `json:"endpoint"`
	Metadata map[string]string `json:"metadata"`
	Models   Catalog           `json:"models"`
}

// JSON is the form for store.Batch.Info.
func (i Info) JSON() json.RawMessage {
	text, _ := json.Marshal(i) // of strings
	return text
}

// InfoOf reads what JSON wrote.
func InfoOf(b store.Batch) (i Info) {
	_ = json.Unmarshal(b.Info, &i) // an empty Info fails every line
	return i
}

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
