package batchfile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Streams is a job's pipes, held by the one process that outlives every restart of its ranks.
type Streams struct {
	Spool Spool
	files []*os.File
	relay *relay // if the output is a stream
}

// HasStreams reports whether the input or the output needs OpenStreams.
func HasStreams(o Options) bool { return isInputStream(o.Input) || isOutputStream(o.Output) }

// IsStream reports whether a path is a pipe or a device, such as "-".
func IsStream(path string) bool { return isOutputStream(path) }

func isInputStream(path string) bool  { return isDescriptor(path) || hasMode(path, fs.ModeNamedPipe) }
func isOutputStream(path string) bool { return isInputStream(path) || hasMode(path, fs.ModeCharDevice) }

func hasMode(path string, mode fs.FileMode) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode()&mode != 0
}

// OpenStreams copies an input stream to its end, and starts to pass results to an output
// stream. If writing that fails it calls broken, which should stop the job; Close has the cause.
// An output that is standard output is taken for the results alone: from then on, what this
// process and its children print goes to standard error.
func OpenStreams(ctx context.Context, o Options, broken func()) (*Streams, error) {
	err := CheckInput(o.Input)
	if err != nil {
		return nil, err
	}
	s := &Streams{}
	if isOutputStream(o.Output) {
		err = s.startRelay(o, broken)
	} else if o.Store == "" {
		_, err = checkOutput(o.Output) // before the input is used up
	}
	if err == nil && isInputStream(o.Input) {
		err = s.copyInput(ctx, o)
	}
	if err == nil {
		return s, nil
	}
	if s.relay != nil {
		err = cmp.Or(s.relay.abandon(), err) // its failure may be what ended ctx
	}
	s.release()
	return nil, err
}

// Close passes on the remaining results, once the ranks have ended, and frees the Spool.
// After ctx ends it waits only briefly for the reader.
func (s *Streams) Close(ctx context.Context) error {
	defer s.release()
	if s.relay == nil {
		return nil
	}
	return s.relay.drain(ctx)
}

func (s *Streams) release() {
	for _, file := range s.files {
		_ = file.Close() // nobody will read it again
	}
}

// temporary makes an owner-only file without a name, and a path to it for other processes.
func (s *Streams) temporary() (*os.File, string, error) {
	file, err := os.CreateTemp("", "lockstep-spool-") // not every file system has O_TMPFILE
	if err == nil {
		s.files = append(s.files, file)
		err = os.Remove(file.Name())
	}
	if err != nil {
		return nil, "", ExplainSpace(fmt.Errorf("a pipe needs %s: %w", spoolPlace(), err))
	}
	// The pid as /proc knows it, which in a pid namespace need not be this process's own.
	pid, err := os.Readlink("/proc/self")
	return file, fmt.Sprintf("/proc/%s/fd/%d", pid, file.Fd()), err
}

func (s *Streams) copyInput(ctx context.Context, o Options) (err error) {
	var spool *os.File
	if spool, s.Spool.Input, err = s.temporary(); err != nil {
		return err
	}
	copied := make(chan error, 1)
	go func() { // neither opening a pipe nor reading it can be interrupted
		stream, err := openPath(o.Input, os.O_RDONLY)
		if err != nil {
			copied <- refuse("cannot read the input: %w", err)
			return
		}
		if _, err = io.Copy(spool, stream); err != nil {
			err = ExplainSpace(fmt.Errorf("copy %s to %s: %w", o.inputName(), spoolPlace(), err))
		}
		copied <- errors.Join(err, stream.Close())
	}()
	select {
	case err := <-copied:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Streams) startRelay(o Options, broken func()) (err error) {
	open := func() (*os.File, error) { return os.OpenFile(o.Output, os.O_WRONLY, 0) }
	if isDescriptor(o.Output) || !hasMode(o.Output, fs.ModeNamedPipe) { // a named pipe waits for its reader
		out, err := claimOutput(o)
		if err != nil {
			return err
		}
		open = func() (*os.File, error) { return out, nil }
	}
	var results *os.File
	if results, s.Spool.Results, err = s.temporary(); err != nil {
		return err
	}
	if _, s.Spool.Ledger, err = s.temporary(); err != nil {
		return err
	}
	s.relay = startRelay(results, open, broken)
	return nil
}

func claimOutput(o Options) (*os.File, error) {
	out, err := openPath(o.Output, os.O_WRONLY)
	if err != nil {
		return nil, refuse("cannot write the output %s: %w", o.Output, err)
	}
	info, _ := out.Stat() // without it, SameFile is false
	if in, err := os.Stat(o.Input); err == nil && in.Mode().IsRegular() && os.SameFile(in, info) {
		return nil, errors.Join(refuse("the output %s is the input file; choose another output", o.Output), out.Close())
	}
	if stdout, err := os.Stdout.Stat(); err == nil && isDescriptor(o.Output) && os.SameFile(stdout, info) {
		return out, unix.Dup3(unix.Stderr, unix.Stdout, 0)
	}
	return out, nil
}

// descriptorOf returns the open file that a path names, or -1. It goes by the name, because
// a redirection makes these look like files, but not the same files in every process.
func descriptorOf(path string, dash int) int {
	switch path {
	case "-":
		return dash
	case "/dev/stdin":
		return unix.Stdin
	case "/dev/stdout":
		return unix.Stdout
	case "/dev/stderr":
		return unix.Stderr
	}
	for _, folder := range []string{"/dev/fd/", "/proc/self/fd/"} {
		if number, ok := strings.CutPrefix(path, folder); ok {
			if fd, err := strconv.ParseUint(number, 10, 31); err == nil {
				return int(fd)
			}
		}
	}
	return -1
}

func isDescriptor(path string) bool { return descriptorOf(path, 0) >= 0 }

// openPath duplicates a descriptor rather than open its name again, which would lose
// its offset and its O_APPEND, and fail for a socket.
func openPath(path string, flag int) (*os.File, error) {
	dash := unix.Stdin
	if flag == os.O_WRONLY {
		dash = unix.Stdout
	}
	fd := descriptorOf(path, dash)
	if fd < 0 {
		return os.OpenFile(path, flag, 0)
	}
	// One that closes on exec was not inherited: it is this process's own, under a number that the user guessed.
	if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err != nil || flags&unix.FD_CLOEXEC != 0 {
		return nil, &fs.PathError{Op: "open", Path: path, Err: unix.EBADF}
	}
	fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}
