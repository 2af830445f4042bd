package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/internal/auth"
	"lockstep/job"
	"lockstep/observe/metrics"
	"lockstep/service/dispatch"
	"lockstep/service/pipeline"
	"lockstep/service/server"
)

func serveCommand(out *console) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve [--model MODEL]...",
		Short: "Serve a durable queue and an OpenAI-compatible API",
		Long: `Keep a durable queue for workers, behind OpenAI's files, batches, completions and embeddings.
A local worker runs the first --model, or --handler. "lockstep worker" adds more from anywhere.

Every call but /health, /healthz and /readyz needs an --api-key or the token, which is
` + auth.TokenVar + ` or else the file lockstep/token in your config folder.

Exit codes: 0 stopped by a signal; 2 bad usage; 1 anything else.`,
		Example: `  lockstep serve --model HuggingFaceTB/SmolLM2-135M-Instruct
  lockstep serve --no-worker --model Qwen/Qwen3-0.6B --listen :8000 --tls-cert cert.pem --tls-key key.pem --api-key-file keys`,
		Args: flagsOnly,
	}
	cmd.SetFlagErrorFunc(explainVLLMFlag)
	o := server.Defaults()
	f := cmd.Flags()
	f.SortFlags = false
	access := newAccessFlags(f)
	f.StringVar(&o.State, "state", "", "`folder` on a local disk for the queue and the data (default ~/.local/state/lockstep)")
	f.StringVar(&o.DB, "db", "", "postgres://... `URL` in place of SQLite, which several servers may share; PGPASSWORD or ~/.pgpass gives the password")
	f.StringVar(&o.Data, "data", "", "`folder` or s3://BUCKET/PREFIX for files (default: data, in the state folder)")
	pipelines := f.StringArray("pipeline", nil, "YAML or JSON `file` of pipelines, or a folder of them; may be repeated")
	duration(f, &o.Keep, o.Keep, time.Second, "keep", "delete tasks and batches this long after they end")
	duration(f, &o.LeaseTimeout, o.LeaseTimeout, 100*time.Millisecond, "lease-timeout", "give a worker's subtasks to others after this long without word from it")
	duration(f, &o.WorkerWait, o.WorkerWait, time.Millisecond, "worker-wait", "how long an interactive request waits for a worker to load its model")
	duration(f, &o.Patience, o.Patience, time.Millisecond, "client-timeout", "drop a client that takes this long over its headers, or over 32 KiB of a body")
	size(f, &o.MaxFileBytes, "max-file-size", "largest upload (default 1GiB)")
	count(f, &o.MaxQueued, math.MaxInt32, "max-queued", "most unfinished subtasks outside batches")
	count(f, &o.MaxRequests, 1<<20, "max-requests", "most HTTP requests in progress")
	noWorker := f.Bool("no-worker", false, "start no local worker")
	models := newServedModels(f)

	cmd.RunE = func(*cobra.Command, []string) (err error) {
		o.Log = out.log
		if err := models.configure(out, &o, *noWorker); err != nil {
			return err
		}
		if o.Pipelines, err = pipeline.Load(*pipelines, o.Models); err != nil {
			return err
		}
		if o.State == "" && (o.DB == "" || o.Data == "") {
			if o.State, err = defaultState(); err != nil {
				return err
			}
		}
		if o.DB != "" && o.Data == "" {
			out.log.Warn("files are kept in this server's state folder; give all the servers of a database the same --data")
		}
		port, err := access.listen(out)
		if err != nil {
			return err
		}
		signals := early.Take()
		go func() {
			<-signals
			<-signals // a second one does not wait, and loses nothing either
			os.Exit(job.ExitInterrupted)
		}()
		if err := server.Run(early.Stopping, port, o); err != nil && !errors.Is(err, early.Stopping.Err()) {
			return localWorkerExit(out.fail(err), err)
		}
		return nil
	}
	return cmd
}

// localWorkerExit keeps the exit code of a local worker that found its flags wrong.
func localWorkerExit(usual, cause error) error {
	var ended interface{ ExitCode() int }
	if errors.As(cause, &ended) && ended.ExitCode() == job.ExitUsage {
		return exit(job.ExitUsage)
	}
	return usual
}

func defaultState() (string, error) {
	home, err := os.UserHomeDir()
	if base := os.Getenv("XDG_STATE_HOME"); err == nil || base != "" {
		return filepath.Join(cmp.Or(base, filepath.Join(home, ".local", "state")), "lockstep"), nil
	}
	return "", fmt.Errorf("%w; give --state", err)
}

// servedModels is --model, which `serve` takes several times, and the flags of the local worker.
type servedModels struct {
	names []string
	local *localWorker
}

func newServedModels(f *pflag.FlagSet) *servedModels {
	m := &servedModels{local: localWorkerFlags(f)}
	flag := f.Lookup("model")
	flag.Usage = "Hugging Face `name` or folder; may be repeated, for more that workers may be told to load"
	flag.Value = checked{"name", "", func(s string) error {
		if s == "" || slices.Contains(m.names, s) {
			return errors.New("it is empty, or was given before")
		}
		m.names = append(m.names, s)
		return nil
	}}
	return m
}

func (m *servedModels) configure(out *console, o *server.Options, noWorker bool) error {
	handles := m.local.handler.given()
	if noWorker = noWorker || !handles && m.names == nil; noWorker && m.local.args != nil {
		flag, _, _ := strings.Cut(m.local.args[0], "=")
		return fmt.Errorf("%s is for the local worker, and there is none; give it to `lockstep worker`, or give --model without --no-worker", flag)
	}
	o.Models = slices.Clone(m.names)
	loadable := m.names
	if !noWorker {
		var flags []string
		var err error
		if m.local.figures, err = metrics.Open(metrics.Options{Log: out.log}); err != nil {
			return out.fail(err)
		}
		o.Local = &server.Local{Ranks: m.local.figures.Report, Start: func(url, name string) (func(), <-chan error, error) {
			more := append(flags, "--name="+name)
			if o.DB == "" { // the worker makes a folder of its own in there, and removes those of killed workers
				scratch := filepath.Join(o.State, "scratch")
				if err := os.MkdirAll(scratch, 0o700); err != nil {
					return nil, nil, fmt.Errorf("make the scratch folder: %w", err)
				}
				more = append(more, "--scratch-dir="+scratch)
			}
			return m.local.start(out, url, more...)
		}}
		if !handles {
			o.Models[0] = cmp.Or(m.local.name, m.names[0])
			o.Local.Model, flags = o.Models[0], []string{"--model=" + m.names[0]}
			if m.local.name != "" || m.local.revision != "" { // a worker is told only a name, so it would load something else
				loadable = loadable[1:]
			}
		}
	}
	for _, name := range loadable {
		o.Loadable = append(o.Loadable, dispatch.Model{Name: name, Bytes: weightBytes(name)})
	}
	return nil
}

// weightBytes is 0 unless model is a folder on this host.
func weightBytes(model string) (total int64) {
	entries, _ := os.ReadDir(model)
	for _, entry := range entries {
		if info, err := os.Stat(filepath.Join(model, entry.Name())); err == nil && filepath.Ext(entry.Name()) == ".safetensors" {
			total += info.Size()
		}
	}
	return total
}
