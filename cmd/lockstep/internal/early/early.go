// Package early catches the stop signals from the first moments of the process,
// and keeps them for whoever is to act on them. Until a Go program asks for
// them, USR1 is dropped and the others kill it.
//
// A package is initialised once its imports are, so this one must import little.
package early

import (
	"context"
	"os"
	"os/signal"
	"sync/atomic"

	"lockstep/launcher/stopsignal"
)

var (
	signals = make(chan os.Signal, 16)
	taken   atomic.Bool

	// Stopping ends with the first stop signal, and takes nothing from Take's channel.
	Stopping context.Context
)

func init() {
	signal.Notify(signals, stopsignal.All()...)
	Stopping, _ = signal.NotifyContext(context.Background(), stopsignal.All()...)
}

// Take returns the stop signals, past and future. The caller must end the process on one.
func Take() chan os.Signal {
	taken.Store(true)
	return signals
}

// Taken says whether Take has been called.
func Taken() bool { return taken.Load() }
