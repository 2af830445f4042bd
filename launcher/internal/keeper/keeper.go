package keeper

import (
	"encoding/gob"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"lockstep/launcher/stopsignal"
)

// flushWait is how long a stalled console may hold up the report of a rank's
// end, or the exit of a keeper whose launcher is gone.
const flushWait = time.Second

// settleWait is the longest that INT is held back from ranks that are starting.
const settleWait = 2 * time.Second

func init() {
	if inKeeper() {
		// Inits run on the main thread. That matters, because a rank's Pdeathsig
		// fires when the thread that forked it ends.
		syscall.Exit(keep())
	}
}

// keeper is the state of the keeper's process.
type keeper struct {
	events   *gob.Encoder
	reported <-chan struct{} // closed once every event so far has been sent
	console  *console
	scratch  string

	live map[int]*child // by pid, until reaped: so long, the pid cannot be reused
	last map[int]*child // by rank
}

// child is one start of a rank.
type child struct {
	Spec
	pid    int
	sent   []syscall.Signal
	output *rankOutput
}

// keep is the keeper's main function.
func keep() int {
	// Slurm signals every process of a job.
	catch(append(stopsignal.All(), syscall.SIGPIPE)...)
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	_ = os.WriteFile("/proc/self/comm", []byte(processName), 0) // only for ps
	syscall.CloseOnExec(socketFD)
	if setSubreaper(true) != nil {
		return 1
	}
	console, err := newConsole()
	if err != nil {
		return 1
	}

	socket := pollable(socketFD, "launcher")
	orders := decodeAll[order](gob.NewDecoder(socket))
	k := keeper{
		events: gob.NewEncoder(socket), reported: inBackground(func() {}), console: console,
		live: map[int]*child{}, last: map[int]*child{},
	}
	k.serve(orders, exits)
	k.signal(syscall.SIGKILL, nil)
	err = killChildren(func(process) bool { return true })
	pruneScratch(k.scratch)
	k.flush(orders)
	if err != nil {
		return 1
	}
	return 0
}

// catch makes signals harmless. Ignoring would pass to the ranks, but catching does not.
func catch(signals ...os.Signal) { signal.Notify(make(chan os.Signal, 1), signals...) }

// serve returns when the launcher has finished, or is gone.
func (k *keeper) serve(orders <-chan order, exits <-chan os.Signal) {
	for {
		select {
		case o, ok := <-orders:
			if !ok || o.Finish {
				return
			}
			k.obey(o)
		case <-exits:
			k.reap()
		}
	}
}

func (k *keeper) obey(o order) {
	for _, sig := range o.Catch {
		catch(sig)
	}
	if o.Scratch != "" {
		k.scratch = o.Scratch
	}
	if len(o.Start) > 0 {
		k.clear(o.Start)
	}
	for _, s := range o.Start {
		if err := k.start(s); err != nil {
			k.report(func() Event { return Event{Rank: s.Rank, StartErr: err.Error()} })
		}
	}
	if o.Poll {
		e := Event{Polled: true, Dying: k.dying()}
		k.report(func() Event { return e })
	}
	if o.Signal != 0 {
		k.signal(o.Signal, o.Ranks)
	}
}

// clear kills what earlier starts of these ranks left running, which may hold a
// port or a GPU. An orphan in a session of its own could be any rank's, so it
// stays while any rank lives.
func (k *keeper) clear(specs []Spec) {
	var sessions []int
	for _, s := range specs {
		if c := k.last[s.Rank]; c != nil {
			sessions = append(sessions, c.pid)
			defer c.output.retire()
		}
	}
	if len(sessions) > 0 {
		_ = killChildren(func(p process) bool { // the last sweep reports what this one could not do
			return len(k.live) == 0 || k.live[p.session] == nil && slices.Contains(sessions, p.session)
		})
	}
}

// start puts a rank in a session of its own. A terminal's signals then reach
// it only through the launcher, and it is never stopped for using the terminal.
func (k *keeper) start(s Spec) error {
	output, err := k.console.connect(s)
	if err != nil {
		return err
	}
	defer output.handedOver()
	pid, err := syscall.ForkExec(s.Path, s.Argv, &syscall.ProcAttr{
		Env:   s.Env,
		Files: []uintptr{0, output.fds[0], output.fds[1]},
		Sys:   &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL},
	})
	if err != nil {
		output.retire()
		return err
	}
	c := &child{Spec: s, pid: pid, output: output}
	k.live[pid], k.last[s.Rank] = c, c
	return nil
}

// settle waits until the ranks' process groups have no process that is just starting. A shell
// catches INT, and loses one that comes as it starts a command: the command runs, and the shell waits for it.
func (k *keeper) settle() {
	for deadline := time.Now().Add(settleWait); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		starting, _ := processes(func(p process) bool { return k.live[p.group] != nil && p.starting() }) // without /proc, none
		if len(starting) == 0 {
			return
		}
	}
}

func (k *keeper) signal(sig syscall.Signal, ranks []int) {
	if sig == syscall.SIGINT {
		k.settle()
	}
	for _, c := range k.live {
		if len(ranks) == 0 || slices.Contains(ranks, c.Rank) {
			c.signal(sig)
		}
	}
}

func (c *child) signal(sig syscall.Signal) {
	if sig != syscall.SIGSTOP && sig != syscall.SIGCONT && !exiting(c.pid) {
		c.sent = append(c.sent, sig)
	}
	target := -c.pid
	if sig == stopsignal.HostLost {
		target = c.pid // it would kill the rank's children
	}
	_ = unix.Kill(target, sig) // it may have just exited
}

// reap collects every child that has ended, adopted orphans too.
func (k *keeper) reap() {
	for {
		var status syscall.WaitStatus
		pid, _ := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if pid <= 0 {
			return
		}
		c, ok := k.live[pid]
		if !ok {
			continue
		}
		delete(k.live, pid)
		e := Event{Rank: c.Rank, PID: pid, Status: status, Sent: c.sent}
		k.report(func() Event {
			// What the launcher says about a rank comes after what the rank said.
			awaitBriefly(inBackground(func() {
				c.output.catchUp()
				if status != 0 {
					k.console.endLine()
				}
			}))
			if status != 0 {
				e.Tail, e.Record = c.output.lastWords(), readRecord(c.ErrorFile)
			}
			return e
		})
	}
}

func (k *keeper) dying() (ranks []int) {
	for pid, c := range k.live {
		if exiting(pid) {
			ranks = append(ranks, c.Rank)
		}
	}
	return ranks
}

func exiting(pid int) bool {
	p, err := readProcess(pid)
	return err == nil && p.exiting
}

// report prepares an event in the background, and sends it after all earlier ones.
func (k *keeper) report(prepare func() Event) {
	earlier := k.reported
	k.reported = inBackground(func() {
		e := prepare()
		<-earlier
		_ = k.events.Encode(e) // if the launcher is gone, its orders end too
	})
}

// flush passes on the rest of the output. It waits for a slow console as long as the launcher does.
func (k *keeper) flush(orders <-chan order) {
	for _, c := range k.last {
		c.output.retire()
	}
	flushed := inBackground(k.console.streams.Wait)
	for open := true; open; {
		select {
		case <-flushed:
			return
		case _, open = <-orders:
		}
	}
	awaitBriefly(flushed)
}

func inBackground(f func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	return done
}

func awaitBriefly(done <-chan struct{}) {
	select {
	case <-done:
	case <-time.After(flushWait):
	}
}

// pruneScratch removes the folders of a tree that hold no file.
func pruneScratch(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			pruneScratch(dir + "/" + entry.Name())
		}
	}
	_ = os.Remove(dir) // fails unless it is empty
}
