package handler

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	mostLineBytes = 64 << 20
	// exitWait is how long the parts of a copy's end may lie apart: its pipes closing, its exit, and its children's.
	exitWait = 5 * time.Second
)

// child is one copy of the handler, in a process group of its own.
type child struct {
	process *os.Process
	exited  chan struct{}      // closed once it is reaped and its group is killed
	status  syscall.WaitStatus // read after exited
	output  *output
	tether  tether
	release func()

	// The pipes bypass Go's poller, whose wake-ups would cost more than a small batch does.
	to, from int
	unsent   []byte
	unread   []byte
	scanned  int // of unread, with no newline
}

// startChild calls release when the copy has stopped, or could not start.
func startChild(command string, env []string, printed io.Writer, release func()) (_ *child, err error) {
	c := &child{exited: make(chan struct{}), release: release}
	var requests, answers, prints, lifeline [2]int
	for _, p := range []*[2]int{&requests, &answers, &prints, &lifeline} {
		if err := unix.Pipe2(p[:], unix.O_CLOEXEC); err != nil {
			release()
			return nil, os.NewSyscallError("make a pipe for the handler", err)
		}
	}
	theirs := []*os.File{os.NewFile(uintptr(requests[0]), ""), os.NewFile(uintptr(answers[1]), ""), os.NewFile(uintptr(prints[1]), "")}
	c.tether = newTether(lifeline)
	theirs = append(theirs, c.tether.theirs)
	c.to, c.from, c.output = requests[1], answers[0], holdOutput(os.NewFile(uintptr(prints[0]), "the handler's output"), printed)

	// Slurm signals every process of a job, and the shell's death would be the handler's.
	cmd := exec.Command("/bin/sh", "-c", "trap : HUP INT TERM USR1; "+command)
	cmd.Env = slices.Concat([]string{"PYTHONUNBUFFERED=1"}, env, []string{"LOCKSTEP_HANDLER=1"})
	cmd.ExtraFiles, cmd.Stdout, cmd.Stderr = []*os.File{theirs[0], theirs[1], c.tether.theirs}, theirs[2], theirs[2]
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	if err = unix.SetNonblock(c.to, true); err == nil {
		go c.supervise(cmd, started)
		err = <-started
	}
	if err == nil {
		c.tether.tie(cmd.Process.Pid)
	}
	for _, f := range theirs {
		f.Close()
	}
	if err != nil {
		release()
		return nil, errors.Join(fmt.Errorf("start the handler: %w", err), unix.Close(c.to), unix.Close(c.from), unix.Close(c.tether.ours))
	}
	c.process = cmd.Process
	return c, nil
}

func (c *child) supervise(cmd *exec.Cmd, started chan<- error) {
	runtime.LockOSThread() // Pdeathsig comes when the thread that forked ends
	err := cmd.Start()
	started <- err
	if err != nil {
		return
	}
	// Until it is reaped, its pid cannot become that of another group.
	pid := cmd.Process.Pid
	for errors.Is(unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
	}
	_ = unix.Kill(-pid, unix.SIGKILL) // it may have had no children
	_ = cmd.Wait()                    // ProcessState has the outcome
	c.status = cmd.ProcessState.Sys().(syscall.WaitStatus)
	close(c.exited)
}

func fate(status syscall.WaitStatus) string {
	signal := status.Signal()
	if !status.Signaled() {
		signal = syscall.Signal(status.ExitStatus() - 128) // as the shell tells of its child's
	}
	if name := unix.SignalName(signal); name != "" {
		return "it was killed by " + name
	}
	return fmt.Sprint("it exited with code ", status.ExitStatus())
}

// send starts to write a line, and keeps it until receive has written the rest.
func (c *child) send(line []byte) {
	c.unsent = line
	c.write()
}

func (c *child) write() {
	if n, err := unix.Write(c.to, c.unsent); err == nil {
		c.unsent = c.unsent[n:]
	} else if errors.Is(err, unix.EPIPE) {
		c.unsent = nil // the other pipe will tell
	}
}

// receive returns the copy's next message about a batch of that many items, or silence if there is none by until.
func (c *child) receive(items int, until time.Time) message {
	for {
		if i := bytes.IndexByte(c.unread[c.scanned:], '\n'); i >= 0 {
			line := c.unread[:c.scanned+i]
			c.unread, c.scanned = c.unread[len(line)+1:], 0
			m, err := parse(line, items)
			if err == nil && !m.isAside() && len(c.unsent) > 0 {
				err = errors.New("it has not read the request")
			}
			if err != nil {
				return lost(fmt.Sprintf("it wrote %.200q to its pipe, and %v", line, err))
			}
			return m
		}
		c.scanned = len(c.unread)
		if c.scanned > mostLineBytes {
			return lost(fmt.Sprintf("it wrote a line of more than %d MiB; put large results in files", mostLineBytes>>20))
		}
		wait := time.Until(until)
		if wait <= 0 {
			return message{}
		}
		if !c.transfer(wait) {
			return c.lastWords(items == starting)
		}
	}
}

// transfer waits for the pipes and moves what it can. It returns false once nothing more will come.
func (c *child) transfer(wait time.Duration) bool {
	over := c.awaitExit(0) // a process that left the group may hold the pipe open
	fds := [2]unix.PollFd{{Fd: int32(c.from), Events: unix.POLLIN}, {Fd: -1, Events: unix.POLLOUT}}
	if len(c.unsent) > 0 {
		fds[1].Fd = int32(c.to)
	}
	if _, err := unix.Poll(fds[:], int(wait.Milliseconds())+1); err != nil {
		return true // a signal
	}
	if fds[1].Revents != 0 {
		c.write()
	}
	if fds[0].Revents == 0 {
		return !over
	}
	if cap(c.unread)-len(c.unread) < 4<<10 {
		c.unread = slices.Grow(c.unread, 64<<10)
	}
	n, _ := unix.Read(c.from, c.unread[len(c.unread):cap(c.unread)])
	c.unread = c.unread[:len(c.unread)+max(n, 0)]
	return n != 0
}

func (c *child) awaitExit(wait time.Duration) bool {
	select {
	case <-c.exited:
		return true
	default:
	}
	if wait == 0 {
		return false
	}
	select {
	case <-c.exited:
		return true
	case <-time.After(wait):
		return false
	}
}

func (c *child) lastWords(loading bool) message {
	c.output.freeze()
	if !c.awaitExit(exitWait) {
		return lost("it closed its pipe; whatever starts the handler must pass on descriptors 3 and 4" + c.output.held())
	}
	how := fate(c.status)
	if loading && c.status == 0 {
		how += " before it was ready (a Python handler ends with a call of serve)"
	}
	return lost(how + c.output.held())
}

// stop closes the copy's pipe, and kills it unless it exits within grace. When it
// returns, what the copy and its children held, such as a GPU's memory, is free.
func (c *child) stop(grace time.Duration) {
	c.output.freeze()
	if grace > 0 {
		_ = unix.Close(c.to)
	} else {
		defer unix.Close(c.to) // not before, or it might take that for the end of the job
	}
	if !c.awaitExit(grace) {
		_ = c.process.Kill() // it may have just exited
		<-c.exited
	}
	for limit := time.Now().Add(exitWait); unix.Kill(-c.process.Pid, 0) == nil && time.Now().Before(limit); {
		time.Sleep(5 * time.Millisecond)
	}
	c.output.drain()
	_ = unix.Close(c.from)
	_ = unix.Close(c.tether.ours)
	c.release()
}
