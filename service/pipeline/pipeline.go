// Package pipeline describes a task as a graph of stages, and builds each stage's payload.
//
// A pipeline comes from a file that the server's owner wrote. It names models and capabilities, never
// commands, paths or addresses. A task brings only values, which are placed in a payload whole.
package pipeline

import (
	"encoding/json"
	"strings"
	"time"
)

const (
	// MaxStages is the most stages that a pipeline has.
	MaxStages = 64
	// DefaultRetries is how often a stage is tried again, unless its file says otherwise.
	DefaultRetries = 2
)

// Runner names what can run a stage: "model:NAME" or "handler:CAPABILITY".
type Runner string

// Model is the runner of requests to a model on the server's list.
func Model(name string) Runner { return Runner("model:" + name) }

// Handler is the runner of the handler workers that announce a capability.
func Handler(capability string) Runner { return Runner("handler:" + capability) }

// Model returns the model's name, if r is a model.
func (r Runner) Model() (string, bool) { return strings.CutPrefix(string(r), "model:") }

// Pipeline is a checked graph of stages. It must not be modified once it is in use.
// The store keeps it as JSON, so that a task outlives an edit of the file.
type Pipeline struct {
	Name   string   `json:"name,omitempty"`   // empty for Single
	Inputs []string `json:"inputs,omitempty"` // the files that a task must bring
	Stages []Stage  `json:"stages"`           // each comes after those that it needs
}

// Stage is one step of a task.
type Stage struct {
	Name   string `json:"name"`
	Runner Runner `json:"runner"`
	// URL and Body make the request to a model. A handler may have a Body too. With neither,
	// the payload is the task's params.
	URL  string          `json:"url,omitempty"`
	Body json.RawMessage `json:"body,omitempty"`

	Needs   []int    `json:"needs,omitempty"`   // the stages whose results or files it reads
	Inputs  []string `json:"inputs,omitempty"`  // files
	Outputs []string `json:"outputs,omitempty"` // files

	Concurrency   int           `json:"concurrency,omitempty"`    // leases at once, on all workers; 0 is no limit
	BatchSize     int           `json:"batch_size,omitempty"`     // leased together; 0 is as many as a worker takes
	BatchDeadline time.Duration `json:"batch_deadline,omitempty"` // how long a batch may wait to fill
	Timeout       time.Duration `json:"timeout,omitempty"`        // of one lease; 0 is none
	Retries       int           `json:"retries"`
}

// Single is the pipeline of a plain request: one stage, whose payload is the task's params.
func Single(r Runner) *Pipeline {
	return &Pipeline{Stages: []Stage{{Name: "run", Runner: r, Retries: DefaultRetries}}}
}
