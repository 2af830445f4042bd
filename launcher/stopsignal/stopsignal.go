// Package stopsignal lists the signals that end a job. It imports next to
// nothing, so that a program can catch them before its other packages are initialised.
package stopsignal

import (
	"os"
	"os/signal"
	"syscall"
)

// All leaves out HUP under nohup.
func All() []os.Signal {
	signals := []os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGUSR1, syscall.SIGQUIT}
	if !signal.Ignored(syscall.SIGHUP) {
		signals = append(signals, syscall.SIGHUP)
	}
	return signals
}

// HostLost tells a rank that uses package rendezvous that its job has lost a host. It is
// a real-time signal, which Go programs drop unless they ask for it, and which nobody else sends.
const HostLost = syscall.Signal(40)
