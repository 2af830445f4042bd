package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"
)

// chaosVar makes a copy of the test program the handler of the chaos run. It holds the worker's name.
const chaosVar = "E2E_CHAOS_WORKER"

func init() {
	if name := os.Getenv(chaosVar); name != "" {
		if err := handleChaos(name); !errors.Is(err, io.EOF) {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		os.Exit(0)
	}
}

// chaosParams are a task's.
type chaosParams struct {
	N int
	// Trap is a folder. The first run of the task leaves its stamp there as "caught", and waits for "released".
	Trap string `json:",omitempty"`
}

// chaosStamp is the output of one run of a stage, and the content of its file.
type chaosStamp struct {
	N           int
	Worker, Run string
	Input       string // the content of its input
}

type chaosItem struct {
	Params          chaosParams
	Inputs, Outputs map[string]string
}

func handleChaos(name string) error {
	in, out := json.NewDecoder(os.NewFile(3, "batches")), json.NewEncoder(os.NewFile(4, "answers"))
	err := out.Encode(map[string]any{"type": "ready"})
	for runs := 0; err == nil; {
		var batch struct{ Items []chaosItem }
		if err := in.Decode(&batch); err != nil {
			return err
		}
		outcomes := make([]map[string]any, len(batch.Items))
		for i, item := range batch.Items {
			if outcomes[i] = map[string]any{}; os.Getenv("RANK") != "0" {
				continue
			}
			runs++
			stamp, err := item.run(chaosStamp{N: item.Params.N, Worker: name, Run: fmt.Sprint(os.Getpid(), ".", runs)})
			if outcomes[i]["output"] = stamp; err != nil { // as when a lost lease has taken its folder away
				outcomes[i] = map[string]any{"error": err.Error()}
			}
		}
		err = out.Encode(map[string]any{"type": "done", "items": outcomes})
	}
	return err
}

func (item chaosItem) run(stamp chaosStamp) (output json.RawMessage, err error) {
	for _, path := range item.Inputs {
		input, failed := os.ReadFile(path)
		stamp.Input, err = string(input), errors.Join(err, failed)
	}
	output, _ = json.Marshal(stamp)
	for _, path := range item.Outputs {
		err = errors.Join(err, os.WriteFile(path, output, 0o600))
	}
	if trap := item.Params.Trap; trap != "" && os.Symlink(string(output), filepath.Join(trap, "caught")) == nil {
		for waiting := os.ErrNotExist; waiting != nil; time.Sleep(time.Millisecond) {
			_, waiting = os.Stat(filepath.Join(trap, "released"))
		}
	}
	return output, err
}
