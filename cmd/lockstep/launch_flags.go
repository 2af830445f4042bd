package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"lockstep/launcher"
)

// launchFlags is torchrun's command line.
type launchFlags struct {
	set *pflag.FlagSet
	meetingFlags
	programFlags
	logFlags

	cfg     launcher.Config // the fields that a flag gives directly
	nproc   string
	signals string
}

// otherVariables are the defaults that torchrun reads after a flag's PET_ variable.
var otherVariables = map[string]string{
	"shutdown-timeout":         "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
	"exit-barrier-timeout":     "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT",
	"log-line-prefix-template": "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
}

// withoutVariable are the flags that have no PET_ variable.
var withoutVariable = []string{"logs-specs", "numa-binding", "print-completion", "help", "log-level", "log-format"}

func newLaunchFlags(f *pflag.FlagSet) *launchFlags {
	l := &launchFlags{set: f, nproc: "1", signals: "SIGTERM,SIGINT,SIGHUP,SIGQUIT"}
	f.SetInterspersed(false)
	f.SortFlags = false
	f.StringVar(&l.nproc, "nproc-per-node", l.nproc, "ranks on this host: a `number`, cpu, gpu, or auto (gpu if there is one)")
	l.meetingFlags.define(f)
	f.Var(checked{"N", "", func(s string) error { return wholeNumber(s, &l.cfg.MaxRestarts) }},
		"max-restarts", "how often to restart all ranks after a failure")
	f.Var(checked{"SECONDS", "30", func(s string) (err error) {
		l.cfg.Grace, err = parseSeconds(s)
		return err
	}}, "shutdown-timeout", "time between asking ranks to stop and killing them")
	f.Var(checked{"NAMES", "", func(s string) (err error) {
		l.signals = s
		l.cfg.MoreSignals, err = parseSignals(s)
		return err
	}}, "signals-to-handle", "signals that end the job, beside SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
	l.programFlags.define(f)
	f.StringVar(&l.cfg.Role, "role", "default", "the ranks' ROLE_NAME")
	f.BoolVar(&l.cfg.VirtualLocalRank, "virtual-local-rank", false, "give every rank LOCAL_RANK=0, and show it only its own GPU")
	l.logFlags.define(f)

	// A rank's end is noticed at once, which satisfies any interval.
	hidden(f, "monitor-interval", func(s string) error {
		_, err := parseSeconds(s)
		return err
	})
	refuse(f, "event-log-handler", "null", "Python's event handlers are not supported; --log-format json gives events as JSON")
	refuse(f, "logs-specs", "default", "Python's log plug-ins are not supported; see --log-dir, --redirects and --tee")
	refuse(f, "numa-binding", "", "binding is not supported; start the program through numactl")
	refuse(f, "exit-barrier-timeout", "", "it is not supported: a node always waits for the job's outcome, or for the loss of a host")
	refuse(f, "print-completion", "", "it is not supported; use 'lockstep completion SHELL'")
	return l
}

// hidden defines a flag that --help leaves out, since it changes nothing.
func hidden(f *pflag.FlagSet, name string, check func(string) error) {
	f.VarPF(checked{set: check}, name, "", "").Hidden = true
}

// refuse defines a flag of which only the value harmless, if any, is accepted.
func refuse(f *pflag.FlagSet, name, harmless, why string) {
	hidden(f, name, func(s string) error {
		if s == "" || s != harmless {
			return errors.New(why)
		}
		return nil
	})
}

// allowAbbreviations lets a flag be given by any start of its name that no other shares, as Python's argparse does.
func allowAbbreviations(f *pflag.FlagSet) {
	var names []string
	f.VisitAll(func(flag *pflag.Flag) { names = append(names, flag.Name) })
	normalize := f.GetNormalizeFunc()
	f.SetNormalizeFunc(func(f *pflag.FlagSet, name string) pflag.NormalizedName {
		given := normalize(f, name)
		matches := slices.DeleteFunc(slices.Clone(names), func(n string) bool { return !strings.HasPrefix(n, string(given)) })
		if len(matches) == 1 {
			return pflag.NormalizedName(matches[0])
		}
		return given
	})
}

// readEnvironment sets the flags that the command line left out.
func (l *launchFlags) readEnvironment() (err error) {
	l.set.VisitAll(func(flag *pflag.Flag) {
		if slices.Contains(withoutVariable, flag.Name) {
			return
		}
		for _, name := range []string{"PET_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_")), otherVariables[flag.Name]} {
			if value := os.Getenv(name); value != "" && !flag.Changed && err == nil {
				if err = l.set.Set(flag.Name, value); err != nil {
					err = fmt.Errorf("%s: %w", name, err)
				}
			}
		}
	})
	if os.Getenv("TORCHELASTIC_ENABLE_FILE_TIMER") == "1" {
		return errors.New("TORCHELASTIC_ENABLE_FILE_TIMER: torchrun's watchdog timers are not supported; unset it")
	}
	return err
}

// config is the job that the parsed flags, the environment and args describe. An error is bad usage.
func (l *launchFlags) config(args []string, log hclog.Logger) (launcher.Config, error) {
	if err := l.readEnvironment(); err != nil {
		return launcher.Config{}, err
	}
	cfg := l.cfg
	cfg.Macros, cfg.Env = true, []string{"TORCHELASTIC_SIGNALS_TO_HANDLE=" + l.signals}
	var errs [3]error
	cfg.NProc, errs[0] = ranksPerNode(l.nproc)
	cfg.Hosts, errs[1] = l.hosts(log)
	cfg.Program, cfg.Args, errs[2] = l.command(args)
	cfg.Logs = l.logs(cfg.NProc)
	return cfg, cmp.Or(errs[:]...)
}

// parseSeconds never returns zero, which would stand for a default.
func parseSeconds(s string) (time.Duration, error) {
	const most = 1e9
	seconds, err := strconv.ParseFloat(strings.TrimSpace(s), 64)
	if err != nil || !(seconds >= 0) {
		return 0, errors.New("want a number of seconds")
	}
	return max(time.Duration(min(seconds, most)*float64(time.Second)), 1), nil
}

// reservedSignals cannot be caught, or have another meaning for the launcher or the Go runtime.
var reservedSignals = []syscall.Signal{
	unix.SIGKILL, unix.SIGSTOP, unix.SIGTSTP, unix.SIGCONT, unix.SIGCHLD, unix.SIGURG, unix.SIGPROF,
}

// parseSignals reads names such as SIGTERM,SIGUSR2.
func parseSignals(s string) (signals []syscall.Signal, err error) {
	for name := range strings.SplitSeq(s, ",") {
		sig := unix.SignalNum(strings.TrimSpace(name))
		switch {
		case sig == 0:
			return nil, fmt.Errorf("%q is not a signal's name, such as SIGUSR2", name)
		case slices.Contains(reservedSignals, sig):
			return nil, fmt.Errorf("%s cannot be handled", name)
		}
		signals = append(signals, sig)
	}
	return signals, nil
}
