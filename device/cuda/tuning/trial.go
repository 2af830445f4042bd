package tuning

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/device"
	"lockstep/internal/draft"
	"lockstep/internal/excerpt"
)

// Request is all that the results of a trial depend on.
type Request struct {
	Candidate Candidate
	// Identity names the GPU, the driver, the libraries and the kernels.
	Identity string
	// These are the device's options.
	MaxRows, MaxDraws, MaxContext int
	Deterministic, NoOverlap      bool
	// Ranks has the shapes of each rank of a replica.
	Ranks []device.Shapes
}

// Trials runs trials, and keeps their results.
type Trials struct {
	// Command starts a process that reads a Request from its input, and writes each Result to its output, both as JSON.
	Command  []string
	Deadline time.Duration // of one process
	Cache    string        // a folder, or empty for none
	Log      hclog.Logger
}

// Run returns the results for r's candidate. It has none if any answer was wrong, or the trial did not end well.
func (t Trials) Run(ctx context.Context, r Request) []Result {
	request, _ := json.Marshal(r) // only plain values are in it
	file := filepath.Join(t.Cache, fmt.Sprintf("%s-%.8x.json", r.Candidate, sha256.Sum256(request)))
	var results []Result
	if cached, err := os.ReadFile(file); t.Cache == "" || err != nil || json.Unmarshal(cached, &results) != nil {
		t.Log.Info("trying a GPU candidate at the model's shapes", "candidate", r.Candidate)
		if results, err = t.inChild(ctx, request); err != nil {
			// That may be another process's doing, so it is not remembered.
			if ctx.Err() == nil {
				t.reject(r.Candidate, err.Error())
			}
			return nil
		}
		if err := t.store(file, results); err != nil {
			t.Log.Warn("the trial of a GPU candidate will run again, since its results could not be stored", "error", err)
		}
	}
	for _, result := range results {
		if result.Mismatch != "" {
			t.reject(r.Candidate, fmt.Sprintf("%s: %s (remembered in %s)", result.Shape, result.Mismatch, file))
			return nil
		}
	}
	return results
}

func (t Trials) reject(c Candidate, why string) {
	t.Log.Warn("a GPU candidate failed its trial, so the proven kernels serve; report this, and add no-"+string(c)+" to --gpu-candidates",
		"candidate", c, "error", why)
}

func (t Trials) inChild(ctx context.Context, request []byte) (results []Result, err error) {
	ctx, cancel := context.WithTimeout(ctx, t.Deadline)
	defer cancel()
	var complaint bytes.Buffer
	child := exec.CommandContext(ctx, t.Command[0], t.Command[1:]...)
	child.Stdin, child.Stderr = bytes.NewReader(request), &complaint
	child.SysProcAttr, child.WaitDelay = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}, time.Second
	// That signal comes when the thread that started the child ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	output, err := child.Output()
	switch {
	case err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded):
		return nil, fmt.Errorf("it did not end within %v", t.Deadline)
	case err != nil:
		return nil, fmt.Errorf("%w: %s", err, excerpt.Line(complaint.String()))
	}
	for lines := json.NewDecoder(bytes.NewReader(output)); ; {
		var result Result
		if err := lines.Decode(&result); errors.Is(err, io.EOF) {
			return results, nil
		} else if err != nil {
			return nil, fmt.Errorf("read its results: %w", err)
		}
		results = append(results, result)
	}
}

// store replaces a file whole, since other replicas may be reading it.
func (t Trials) store(file string, results []Result) error {
	if t.Cache == "" {
		return errors.New("there is no folder for caches; set HOME or XDG_CACHE_HOME")
	}
	if err := os.MkdirAll(t.Cache, 0o700); err != nil {
		return err
	}
	whole, err := draft.Write(file, 0o600, func(w io.Writer) error { return json.NewEncoder(w).Encode(results) })
	if err != nil {
		return err
	}
	return whole.Replace()
}
