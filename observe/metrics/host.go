package metrics

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/spin"
)

// Outlets is where a host's figures go. Any may be empty.
type Outlets struct {
	Addr                 string // to listen at, from Address
	File, Summary, Trace string
}

// Options configures a Host.
type Options struct {
	Outlets
	// Output is the path by which Find is to find the job. It may be empty.
	Output string
	// Neighbours is as in launcher.Config. Agents that give the same share one ledger and one port.
	Neighbours string
	// Sensors may be nil, or return nil. It is called in the background.
	Sensors func() Sensors
	Log     hclog.Logger
}

// Host is an agent's hold on its host's ledger. It implements launcher.Observer.
type Host struct {
	o       Options
	ledger  *ledger
	name    string
	gpus    gpuWatch
	stop    context.CancelFunc
	closers []io.Closer
	writing sync.Mutex
}

// Inherited says whether a process that started this one holds a ledger.
func Inherited() bool { return os.Getenv(variable) != "" }

// Address completes HOST:PORT. The host is loopback unless it is given, since the port asks for no key.
func Address(s string) (string, error) {
	host, port, err := net.SplitHostPort(s)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return "", errors.New("want :PORT for this host alone, 0.0.0.0:PORT for all, or HOST:PORT")
	}
	return net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port), nil
}

// Open makes a ledger, or joins its neighbours'. With no outlets it uses an inherited one, if there is one.
func Open(o Options) (_ *Host, err error) {
	ctx, stop := context.WithCancel(context.Background())
	h := &Host{o: o, stop: stop}
	defer func() {
		if err != nil {
			h.release()
		}
	}()
	if err := o.checkFiles(); err != nil {
		return nil, err
	}
	var first *net.UnixListener
	if o.Outlets == (Outlets{}) && Inherited() {
		h.name = os.Getenv(variable)
		h.ledger, err = fetchLedger(h.name)
	} else {
		h.name = cmp.Or(o.Neighbours, rand.Text()) + " " + o.Addr + " " + o.File + " " + o.Summary + " " + o.Trace
		if first, h.ledger, err = meet(h.name); first != nil {
			h.closers = append(h.closers, first)
			h.ledger, err = newLedger(o.Trace != "")
		}
	}
	if err != nil {
		return nil, fmt.Errorf("share memory for metrics: %w", err)
	}
	if first != nil {
		if err := h.listen(); err != nil {
			return nil, err
		}
		go h.ledger.offer(first)
		if o.File != "" {
			go h.keepFile(ctx)
		}
	}
	h.advertise()
	if o.Sensors != nil {
		go func() {
			if s := o.Sensors(); s != nil {
				h.gpus.run(ctx, h.ledger, s, o.Outlets != Outlets{} || Inherited())
			}
		}()
	}
	return h, nil
}

// advertise lets Find find the job, unless a neighbour does, or another job that has the output.
func (h *Host) advertise() {
	if h.o.Output == "" {
		return
	}
	if listener, err := net.ListenUnix("unix", socket(outputName(h.o.Output))); err == nil {
		h.closers = append(h.closers, listener)
		go h.ledger.offer(listener)
	}
}

func (h *Host) listen() error {
	if h.o.Addr == "" {
		return nil
	}
	listener, err := net.Listen("tcp", h.o.Addr)
	if err != nil {
		return fmt.Errorf("--metrics-addr: %w; choose another, or port 0 for any that is free", err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", Handler(Collector(func(s Sink) { h.Report().Collect(s, true) })))
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(h.Report()) // the caller has left
	})
	server := &http.Server{
		Handler: mux, ReadTimeout: patience, WriteTimeout: patience, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: 16 << 10,
		ErrorLog: h.o.Log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
	}
	h.closers = append(h.closers, server, listener)
	go server.Serve(listener) //nolint:errcheck // it ends when it is closed
	h.o.Log.Info("serving metrics", "url", "http://"+listener.Addr().String()+"/metrics")
	return nil
}

// Env is the variable by which a child finds the ledger.
func (h *Host) Env() string { return variable + "=" + h.name }

// Report reads the ledger.
func (h *Host) Report() Report { return h.ledger.report() }

// Started implements launcher.Observer. Two launchers, one within the other, may tell of the same start.
func (h *Host) Started(rank, nodes int, renewed bool) {
	if p, _ := h.ledger.claim(rank); !p.up.Swap(true) {
		if !renewed { // a worker's change of model is no sign of trouble
			p.starts.Add(1)
		}
		p.since.Store(int64(spin.Now()))
	}
	h.ledger.spansHosts.Store(nodes > 1)
	h.ledger.changes.Add(1)
}

// Ended implements launcher.Observer.
func (h *Host) Ended(rank int) string {
	p, _ := h.ledger.claim(rank)
	p.down()
	h.ledger.changes.Add(1)
	return h.gpus.explain(p.gpu.load(), time.Duration(p.since.Load()))
}

// AllEnded is for a holder whose child is an agent, when that has ended: it may have been killed.
func (h *Host) AllEnded() {
	for i := range h.ledger.claimed {
		h.ledger.pages[i].down()
	}
}

// Close writes the files for the last time, once the job has ended.
func (h *Host) Close(exitCode int) error {
	defer h.release()
	if h.stop(); h.o.File+h.o.Summary+h.o.Trace == "" {
		return nil
	}
	done := make(chan error, 1)
	go func() { done <- h.finish(exitCode) }()
	select {
	case err := <-done:
		return err
	case <-time.After(time.Minute):
		return errors.New("their storage has stalled")
	}
}

func (h *Host) release() {
	h.stop()
	for _, c := range h.closers {
		_ = c.Close() // nothing depends on it
	}
}
