package feed

import (
	"crypto/rand"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

// Profile describes a replica, or to Assign a whole worker. A server stores and shows its JSON.
// A run's pool reads only Rank, Slots and Capacity.
type Profile struct {
	Rank     int `json:"-"`        // of its lead
	Slots    int `json:"slots"`    // subtasks that it runs at once
	Capacity int `json:"capacity"` // subtasks that keep it busy

	// ID owns the leases. It is NAME, or NAME/N for one of several replicas that take orders together.
	// The name lasts through all of the command's restarts and reloads.
	ID           string   `json:"id"`
	Host         string   `json:"host"`
	Ranks        int      `json:"ranks"`
	Devices      []Device `json:"devices"`
	Memory       int64    `json:"memory_bytes"` // that weights may take, over all its ranks
	Capabilities []string `json:"capabilities"` // "generate" or "embed", or all the names that its handler answers to

	// It runs a Model or a Handler. One that is Assignable may have neither yet, and no slots.
	Model       string            `json:"model,omitempty"`
	Fingerprint string            `json:"fingerprint,omitempty"` // of the model's files
	Settings    map[string]string `json:"settings,omitempty"`    // all that decides the model's answers, as in a run's job_hash
	Handler     string            `json:"handler,omitempty"`
	Assignable  bool              `json:"assignable,omitempty"`
	Unfit       []string          `json:"unfit,omitempty"` // models that it has failed to load

	// Started is set by worker.Client. Of two with one ID, the later keeps it.
	Started time.Time `json:"started"`
}

// Name is the ID without the replica's number.
func (w Profile) Name() string {
	name, _, _ := strings.Cut(w.ID, "/")
	return name
}

// NewID makes a name for a worker on this host.
func NewID() string {
	host, _ := os.Hostname() // the rest is enough without it
	host, _, _ = strings.Cut(strings.ToValidUTF8(host, "\uFFFD"), ".")
	return host + "-" + strings.ToLower(rand.Text()[:8])
}

// Generates is for a server that takes only handlers and language models, and says which this is. It refuses any other.
func (w Profile) Generates(server string) (bool, error) {
	generates := w.Handler == ""
	if generates && !slices.Contains(w.Capabilities, "generate") {
		return false, Refused(fmt.Errorf("%s generates no text, so it cannot work for %s", w.Model, server))
	}
	return generates, nil
}

// Device is what one rank runs on.
type Device struct {
	Name   string `json:"name"`         // its kind, and for a GPU a space and its UUID
	Memory int64  `json:"memory_bytes"` // that was free for the rank before it loaded anything
}

// NewDevice describes a "cpu", which has no UUID, or a "cuda" GPU.
func NewDevice(kind, uuid string, memory int64) Device {
	return Device{Name: strings.TrimSpace(kind + " " + uuid), Memory: memory}
}

// KindAndUUID returns what NewDevice was given.
func (d Device) KindAndUUID() (kind, uuid string) {
	kind, uuid, _ = strings.Cut(d.Name, " ")
	return kind, uuid
}
