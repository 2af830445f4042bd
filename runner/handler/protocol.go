package handler

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// mostProgressBytes bounds what the ranks pass on for every item of a batch, at each round.
const mostProgressBytes = 64 << 10

// starting stands for the size of the batch of a copy that is not yet ready.
const starting = -1

// kind is what a copy has said.
type kind uint8

const (
	silence kind = iota
	ready
	check
	done
	failed // its start, or a whole batch
	progress
	modules
	finished // the batch before, whose results it had put off
	gone     // said for a copy that has exited, has broken the protocol, or has had a fatal error
)

var kindNames = [...]string{ready: "ready", check: "check", done: "done", failed: "error", progress: "progress", modules: "modules", finished: "finished"}

// subtask is an item of a batch, as a copy gets it.
type subtask struct {
	ID      string            `json:"id"`
	Params  jsontext.Value    `json:"params"`
	Inputs  map[string]string `json:"inputs"`
	Outputs map[string]string `json:"outputs"`
}

// message is a line from a copy.
type message struct {
	Type     string            `json:"type"`
	Items    []outcome         `json:"items,omitempty"`    // of check, done and finished: one for each in the batch, or none
	Error    string            `json:"error,omitempty"`    // of error
	Invalid  bool              `json:"invalid,omitzero"`   // of error
	Fatal    bool              `json:"fatal,omitzero"`     // of error: the copy can run nothing more
	Progress jsontext.Value    `json:"progress,omitempty"` // of progress
	Files    map[string]string `json:"files,omitempty"`    // of modules: the SHA-256 of each path
	Overlap  bool              `json:"overlap,omitzero"`   // of ready: it wants to know each next batch early
	Later    bool              `json:"later,omitzero"`     // of done: the results will come in a finished
	Repeats  bool              `json:"repeats,omitzero"`   // of done: all ranks do the same work

	kind kind
	line []byte
}

// outcome is how one item stands on one rank.
type outcome struct {
	Output  jsontext.Value `json:"output"`
	Error   *string        `json:"error"`
	Invalid bool           `json:"invalid"`
}

// decode leaves it to the source to refuse an output with bad text, which then costs no restart.
func decode(line []byte, v any) error {
	return json.Unmarshal(line, v, jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true), json.RejectUnknownMembers(true))
}

// parse reads a line from a copy that has a batch of that many items.
func parse(line []byte, items int) (m message, err error) {
	if err := decode(line, &m); err != nil {
		return m, errors.New("it is not a message")
	}
	m.kind, m.line = kind(max(slices.Index(kindNames[:], m.Type), 0)), line
	switch {
	case m.kind == silence:
		return m, errors.New("its type is unknown")
	case m.kind != failed && (m.kind == ready) != (items == starting):
		return m, errors.New("it is out of turn")
	case m.kind != finished && len(m.Items) != 0 && len(m.Items) != items:
		return m, fmt.Errorf("the batch has %d items", items)
	case m.kind == progress && m.Progress.Kind() != '{':
		return m, errors.New("progress must be an object")
	case len(m.Progress) > mostProgressBytes:
		m.Progress = fmt.Appendf(nil, `{"error":"the progress is over %d KiB"}`, mostProgressBytes>>10)
	case m.Later && (m.kind != done || len(m.Items) != 0 || items == 0):
		return m, errors.New("only a done without items can put off a batch's results")
	case m.Fatal && m.kind != failed:
		return m, errors.New("only an error can be fatal")
	case m.Fatal:
		m.kind = gone
	}
	return m, nil
}

// lost is the message of a copy that will say no more.
func lost(why string) message {
	m := message{Error: why, kind: gone}
	m.line, _ = json.Marshal(m, jsontext.AllowInvalidUTF8(true)) // it is plain values
	return m
}

// isAside reports whether a message answers no request, and so may come at any time.
func (m message) isAside() bool { return m.kind == progress || m.kind == modules || m.kind == finished }

// isNews reports whether the other ranks need more than the kind of a message from that rank.
func (m message) isNews(rank int) bool {
	return m.kind == failed || m.kind == gone ||
		slices.ContainsFunc(m.Items, func(o outcome) bool { return o.Error != nil || rank == 0 && o.Output != nil })
}

func appendBatch(line []byte, batch []*item) []byte {
	return append(appendItems(append(line, `{"type":"batch","items":`...), batch, false), "}\n"...)
}

// appendOverlapping is appendBatch for copies that overlap, which know an item again by its key.
func appendOverlapping(line []byte, batch, next []*item) []byte {
	line = appendItems(append(line, `{"type":"batch","items":`...), batch, true)
	return append(appendItems(append(line, `,"next":`...), next, true), "}\n"...)
}

func appendItems(line []byte, items []*item, keyed bool) []byte {
	line = append(line, '[')
	for i, it := range items {
		if i > 0 {
			line = append(line, ',')
		}
		if line = append(line, it.work...); keyed {
			line = fmt.Appendf(line[:len(line)-1], `,"key":%d}`, it.key)
		}
	}
	return append(line, ']')
}

func appendChecked(line []byte, batch []*item) []byte {
	line = append(line, `{"type":"checked","dropped":[`...)
	for i, it := range batch {
		if i > 0 {
			line = append(line, ',')
		}
		line = strconv.AppendBool(line, it.dropped)
	}
	return append(line, "]}\n"...)
}
