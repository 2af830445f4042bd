package job

import (
	"context"
	"encoding/json"
	"fmt"

	"lockstep/job/placement"
	"lockstep/job/workload"
	"lockstep/launcher/rendezvous"
	"lockstep/source/batchfile"
)

// key names a value of type T in the coordinator's key-value store. Values outlive
// the restart of a replica, whose ranks therefore start as they did the first time.
type key[T any] string

// The keys of a job, in the order in which they are put.
func helloKey(rank int) key[hello]      { return key[hello](fmt.Sprint("run/hello/", rank)) }
func modelKey(host int) key[localModel] { return key[localModel](fmt.Sprint("run/model/", host)) }

const (
	choiceKey  key[choice]      = "run/choice"  // of the model, as the owner found it
	planKey    key[plan]        = "run/plan"    // by the owner, if there is work
	poolKey    key[string]      = "run/pool"    // its address
	fatalKey   key[fatalReport] = "run/fatal"   // by a guest
	verdictKey key[int]         = "run/verdict" // the exit code, unless a restart is to follow
)

// hello is how a rank introduces itself.
type hello struct {
	placement.Resources
	Paths   []batchfile.Setting
	Common  []batchfile.Setting
	Kernels string
	PID     int
}

// choice is the model for a host to fetch.
type choice struct{ Model, Revision string }

// localModel is a host's copy of the model.
type localModel struct {
	Folder  workload.Folder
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

func (k key[T]) put(ctx context.Context, agent *rendezvous.Client, value T) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return agent.Put(ctx, string(k), text)
}

func (k key[T]) await(ctx context.Context, agent *rendezvous.Client) (value T, err error) {
	text, err := agent.Get(ctx, string(k))
	if err != nil {
		return value, err
	}
	err = json.Unmarshal(text, &value)
	return value, err
}
