package batches

import (
	"encoding/json"

	"lockstep/internal/store"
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
