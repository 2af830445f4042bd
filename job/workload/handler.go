package workload

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"lockstep/job/placement"
	"lockstep/model/checkpoint"
	"lockstep/rank"
	"lockstep/runner/handler"
	"lockstep/source/batchfile"
)

// soleAhead is how many subtasks the only replica of a file's job holds beyond a batch.
const soleAhead = 256

// Handler is the Engine for a user's own program.
type Handler struct {
	Options handler.Options // but for Env and Log
	Version string          // in place of a digest of the command and its scripts
	Threads int             // for OpenMP, if not 0
	Secrets []string        // variables that a copy does not get
	// Capabilities are the names by which a server's tasks ask for it.
	Capabilities []string
	// Ahead sets Options.Prefetch for work that nobody else waits to take.
	Ahead bool
}

// NeedsModel implements Engine.
func (Handler) NeedsModel() bool { return false }

// Check implements Engine.
func (Handler) Check(Folder) error { return nil }

// CheckTensors implements Engine.
func (Handler) CheckTensors(Folder, *checkpoint.Checkpoint) error { return nil }

// Open implements Engine.
func (h Handler) Open(Folder) (Workload, error) { return &external{engine: h}, nil }

// external is a handler.
type external struct {
	engine          Handler
	*handler.Runner // once it is started
}

func (e *external) Describe(context.Context) (Description, error) {
	d := Description{Capabilities: append([]string{"handler"}, e.engine.Capabilities...)}
	d.Settings = []batchfile.Setting{{Name: "handler-version", Value: e.engine.version()}}
	for name, files := range map[string][]string{"handler-input": e.engine.Options.Files.Inputs, "handler-output": e.engine.Options.Files.Outputs} {
		if len(files) > 0 {
			d.Settings = append(d.Settings, batchfile.Setting{Name: name, Value: strings.Join(slices.Sorted(slices.Values(files)), " ")})
		}
	}
	return d, nil
}

func (h Handler) version() string { return cmp.Or(h.Version, commandDigest(h.Options.Command)) }

// Modules returns the record, at path, of the code that the version does not cover. It is nil if the user keeps versions of their own.
func (h Handler) Modules(path string) *handler.Modules {
	if h.version() != commandDigest(h.Options.Command) {
		return nil
	}
	return &handler.Modules{Path: path, Source: h.Options.Files.Source, Scripts: scripts(h.Options.Command), Version: h.version(), Vouched: h.Version != ""}
}

// commandDigest covers a command and the scripts that it names. Other files may be its logs, which change.
func commandDigest(command string) string {
	h := xxh3.New()
	fmt.Fprintf(h, "%q", command)
	for _, script := range scripts(command) {
		text, _ := os.ReadFile(script) // it may not be a file
		fmt.Fprintf(h, "%q", text)
	}
	return fmt.Sprintf("%016x", h.Sum64())
}

// scripts lists the words of a command that look like scripts. Stored versions depend on their order and their repeats.
func scripts(command string) (paths []string) {
	// A path with spaces is one of the parts between quotes.
	parts := strings.FieldsFunc(command, func(r rune) bool { return r == '"' || r == '\'' })
	for _, word := range slices.Concat(parts, strings.Fields(strings.Join(parts, " "))) {
		word = os.ExpandEnv(word)
		if slices.Contains([]string{".py", ".sh"}, filepath.Ext(word)) {
			paths = append(paths, word)
		}
	}
	return paths
}

// ReplicaSize is the world, as under torchrun.
func (*external) ReplicaSize(l placement.Layout) int { return len(l) }

func (e *external) Start(_ context.Context, s Site) (*Instance, error) {
	defer rank.Attend(s.Group)()
	o := e.engine.Options
	o.Log, o.Env = s.Log, func() ([]string, func(), error) {
		env, release, err := s.TorchEnv()
		env = slices.DeleteFunc(env, func(entry string) bool {
			name, _, _ := strings.Cut(entry, "=")
			return slices.Contains(e.engine.Secrets, name)
		})
		if e.engine.Threads > 0 {
			env = append(env, fmt.Sprint("OMP_NUM_THREADS=", e.engine.Threads))
		}
		return env, release, err
	}
	if e.engine.Ahead {
		o.Prefetch = o.BatchSize
		if s.Replicas == 1 {
			o.Prefetch += soleAhead
		}
	}
	r, err := handler.Start(s.Group, o)
	if err != nil {
		return nil, err
	}
	e.Runner = r
	slots := o.BatchSize
	if e.engine.Ahead && r.MayOverlap() {
		r.HoldMore((handler.OverlapBatches - 2) * o.BatchSize) // beyond the batch in hand and the one prefetched
		slots *= handler.OverlapBatches                        // once the input is all read, a replica gets no more than its slots
	}
	return &Instance{Runner: e, Group: s.Group, Slots: slots}, nil
}

func (e *external) Close() error {
	if e.Runner != nil {
		e.Runner.Close()
	}
	return nil
}
