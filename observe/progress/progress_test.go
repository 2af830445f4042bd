package progress

import (
	"bytes"
	"io"
	"os"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"
)

func logTo(d *Display) hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{Output: d, DisableTime: true})
}

func terminal(out io.Writer, columns int) *Display {
	return &Display{out: out, interval: time.Second, columns: func() int { return columns }}
}

// wantScreen plays what was written as a terminal would.
func wantScreen(t *testing.T, d *Display, want string) {
	t.Helper()
	synctest.Wait()
	d.mu.Lock()
	defer d.mu.Unlock()
	rows := strings.Split(d.out.(*bytes.Buffer).String(), "\n")
	for i, row := range rows {
		drawn := strings.Split(row, eraseLine)
		rows[i] = drawn[len(drawn)-1]
	}
	if got := strings.Join(rows, "\n"); got != want {
		t.Errorf("screen:\n%q\nwant:\n%q", got, want)
	}
}

// steadyRun resumes a job, and answers 2 requests with 1,500 tokens each second.
func steadyRun() func() Snapshot {
	began := time.Now()
	return func() Snapshot {
		s := int64(time.Since(began).Seconds())
		return Snapshot{Total: 1203, Kept: 1000, Done: int(2 * s), Failed: 3, PromptTokens: 1000 * s, OutputTokens: 500 * s}
	}
}

func TestTerminalKeepsOneLineBelowTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := terminal(new(bytes.Buffer), 80)
		log := logTo(d)
		stop := d.Track(log, steadyRun())
		time.Sleep(3 * time.Second)
		wantScreen(t, d, "1,006/1,203 done, 3 failed, 1,500 tok/s, ETA 1m37s")
		log.Warn("look")
		wantScreen(t, d, "[WARN]  look\n1,006/1,203 done, 3 failed, 1,500 tok/s, ETA 1m37s")
		stop()
		stop()
		log.Info("end")
		wantScreen(t, d, "[WARN]  look\n[INFO]  end\n")
	})
}

func TestLogGetsALineNowAndThen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		d := New(&out)
		stop := d.Track(logTo(d), steadyRun())
		time.Sleep(25 * time.Second)
		stop()
		want := "[INFO]  1,020/1,203 done, 3 failed, 1,500 tok/s, ETA 1m30s\n[INFO]  1,040/1,203 done, 3 failed, 1,500 tok/s, ETA 1m20s\n"
		if out.String() != want {
			t.Errorf("got %q", &out)
		}
	})
}

func TestResumedDownload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := terminal(new(bytes.Buffer), 80)
		update, stop := d.Downloads(logTo(d))
		update("model", 100e6, 400e6)
		time.Sleep(2 * time.Second)
		update("model", 120e6, 400e6)
		update("model", 130e6, 400e6)
		wantScreen(t, d, "downloading model: 120 MB of 400 MB (30%), 10 MB/s")
		update("model", 400e6, 400e6)
		wantScreen(t, d, "")
		time.Sleep(time.Second)
		update("a\nb", 5, -1)
		wantScreen(t, d, "downloading a?b: 5 B, 0 B/s")
		stop()
		wantScreen(t, d, "")
	})
}

func TestLineFitsARealTerminal(t *testing.T) {
	t.Setenv("TERM", "xterm")
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skipf("no pseudo-terminal: %v", err)
	}
	defer func() { _ = master.Close() }()
	fd := int(master.Fd())
	number, err := unix.IoctlGetUint32(fd, unix.TIOCGPTN)
	if err != nil || unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0) != nil || unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Col: 6}) != nil {
		t.Skip("cannot set up a pseudo-terminal")
	}
	tty, err := os.OpenFile("/dev/pts/"+strconv.Itoa(int(number)), os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skipf("no pseudo-terminal: %v", err)
	}
	New(tty).show(hclog.NewNullLogger(), "é23456789")
	_ = tty.Close()
	if got, _ := io.ReadAll(master); string(got) != eraseLine+"é2345" {
		t.Errorf("got %q", got)
	}
}

func TestNoEstimateBeforeTheFirstAnswer(t *testing.T) {
	first := Snapshot{Total: 10, Kept: 5}
	if got := runStatus(first, Snapshot{Total: 10, Kept: 5, Failed: 2}, 0); got != "5/10 done, 2 failed" {
		t.Errorf("got %q", got)
	}
}

func TestSummary(t *testing.T) {
	for want, s := range map[string]Snapshot{
		"3 of 3 requests succeeded (3 kept from earlier), 0 failed":                                                    {Total: 3, Kept: 3},
		"2 of 9 requests succeeded, 1 failed, 6 unfinished; 4,000 prompt and 1,000 output tokens in 2.5s, 2,000 tok/s": {Total: 9, Done: 2, Failed: 1, PromptTokens: 4000, OutputTokens: 1000},
	} {
		if got := Summary(s, 2500*time.Millisecond); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestProgressCountsCutAnswers(t *testing.T) {
	now := Snapshot{Total: 5, Kept: 1, Done: 4, Stopped: 3, Cut: 2}
	if got, want := runStatus(Snapshot{}, now, time.Second), "5/5 done, 0 failed, 2 cut short"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
