package main

import (
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/pflag"

	"lockstep/observe/metrics"
)

// localWorker is the worker that `serve` starts beside itself, by running `lockstep worker`.
type localWorker struct {
	*jobFlags
	args    []string      // those flags as they were typed
	figures *metrics.Host // of its ranks
}

// localWorkerFlags adds to f the flags that say what the worker runs, and on what.
func localWorkerFlags(f *pflag.FlagSet) *localWorker {
	own := pflag.NewFlagSet("", pflag.ContinueOnError)
	own.SortFlags = false
	l := &localWorker{jobFlags: newJobFlags(own)}
	l.handler.forWorker()
	own.VisitAll(func(flag *pflag.Flag) {
		flag.Value = recorded{flag.Value, func(s string) { l.args = append(l.args, "--"+flag.Name+"="+s) }}
		f.AddFlag(flag)
	})
	return l
}

// recorded is a flag's value that also tells what it is set to.
type recorded struct {
	pflag.Value
	record func(string)
}

func (r recorded) Set(s string) error {
	r.record(s)
	return r.Value.Set(s)
}

// start runs the worker with more flags. ended delivers the result of waiting for it. stop
// signals it, and does not wait. It is killed if this process dies, since nobody could take its reports.
func (l *localWorker) start(out *console, server string, more ...string) (stop func(), ended <-chan error, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, nil, err
	}
	// It is a job of its own, though this process may be a launcher's task.
	cmd := exec.Command(self, slices.Concat([]string{"worker", "--server", server, "--nnodes=1", "--node-rank=0"}, out.flags(), l.args, more)...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "RANK=") || strings.HasPrefix(v, apiKeyVariable+"=") // which a handler might print
	})
	cmd.Env = append(cmd.Env, l.figures.Env())
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	// In a session of its own, Ctrl-C reaches it only through stop.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	done := make(chan error, 1)
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // Pdeathsig comes when the thread that forked ends, so this one waits for the worker
		err := cmd.Start()
		if started <- err; err == nil {
			err = cmd.Wait()
			l.figures.AllEnded()
			done <- err
		}
	}()
	if err := <-started; err != nil {
		return nil, nil, err
	}
	return func() { _ = cmd.Process.Signal(syscall.SIGTERM) }, done, nil // it may have ended
}
