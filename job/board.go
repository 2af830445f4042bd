package job

import (
	"context"
	"encoding/json"
	"fmt"

	"lockstep/job/placement"
	"lockstep/launcher/rendezvous"
	"lockstep/source/batchfile"
)

// note is a key in the coordinator's store, with a value of type T. Notes outlive
// the restart of a replica, whose ranks therefore start as they did the first time.
type note[T any] string

// The notes of a job, in the order in which they are posted.
func seatNote(rank int) note[seat]        { return note[seat](fmt.Sprint("run/seat/", rank)) }
func modelNote(host int) note[localModel] { return note[localModel](fmt.Sprint("run/model/", host)) }

const (
	choiceNote  note[choice]    = "run/choice"  // of the model, as the owner found it
	planNote    note[plan]      = "run/plan"    // by the owner, if there is work
	poolNote    note[string]    = "run/pool"    // its address
	fatalNote   note[*hopeless] = "run/fatal"   // by a guest
	verdictNote note[int]       = "run/verdict" // the exit code, unless a restart is to follow
)

// seat is how a rank introduces itself.
type seat struct {
	placement.Seat
	Paths   []batchfile.Setting
	Common  []batchfile.Setting
	Kernels string
	PID     int
}

// choice is the model for a host to fetch.
type choice struct{ Model, Revision string }

// localModel is a host's copy of the model.
type localModel struct {
	Dir     string
	Digests []batchfile.Setting
}

// plan is what the owner has decided.
type plan struct {
	Layout       placement.Layout
	ReplicaSize  int
	Digests      []batchfile.Setting
	Capabilities []string
	Name         string              // of the model in responses, which a host's own path to it must not change
	Worker       string              // the name of a Worker
	Settings     []batchfile.Setting // of a Worker: what decides its answers, beside the Digests
}

func (n note[T]) post(ctx context.Context, agent *rendezvous.Client, value T) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return agent.Put(ctx, string(n), text)
}

func (n note[T]) await(ctx context.Context, agent *rendezvous.Client) (value T, err error) {
	text, err := agent.Get(ctx, string(n))
	if err != nil {
		return value, err
	}
	err = json.Unmarshal(text, &value)
	return value, err
}
