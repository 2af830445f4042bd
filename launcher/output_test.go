package launcher

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
	"unicode/utf8"

	"golang.org/x/sys/unix"
)

func awaitFile(t *testing.T, path string) {
	t.Helper()
	for deadline := time.Now().Add(patience); unix.Access(path, unix.F_OK) != nil; time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%s never came", path)
		}
	}
}

func lastWordsOf(t *testing.T, err error) LastWords {
	t.Helper()
	failure, ok := errors.AsType[*RankError](err)
	if !ok {
		t.Fatalf("got %v, want a RankError", err)
	}
	return failure.LastWords
}

func TestOneConsoleKeepsEachRanksLinesWholeAndInOrder(t *testing.T) {
	const lines = 6000
	cfg := shell(3, fmt.Sprintf(`i=0; while [ $i -lt %d ]; do echo $RANK $i; echo $RANK $((i+1)) >&2; i=$((i+2)); done`, lines))
	out := newCapture(t)
	cfg.Stdout, cfg.Stderr = out.File, out.File
	must(t, Run(t.Context(), cfg))
	var next [3]int
	for line := range strings.Lines(out.String()) {
		var rank, i int
		if _, err := fmt.Sscanf(line, "%d %d\n", &rank, &i); err != nil || i != next[rank] {
			t.Fatalf("got the line %q after %v", line, next)
		}
		next[rank]++
	}
	if next != [3]int{lines, lines, lines} {
		t.Errorf("got %v lines", next)
	}
}

// The keeper is held still while the ranks print, last first, and exit.
func TestRanksThatTakeTurnsAppearInTurn(t *testing.T) {
	const ranks = 8
	dir := t.TempDir()
	cfg := shell(ranks, `echo $PPID; until [ -e $DIR/$((RANK+1)) ]; do sleep 0.01; done; echo turn $RANK; touch $DIR/$RANK`)
	cfg.Env = []string{"DIR=" + dir}
	out, result := background(t.Context(), t, cfg)
	keeper := out.pids(ranks)[0]
	must(t, syscall.Kill(keeper, syscall.SIGSTOP))
	awaitState(t, "T", keeper)
	must(t, os.WriteFile(filepath.Join(dir, fmt.Sprint(ranks)), nil, 0o600))
	awaitFile(t, filepath.Join(dir, "0"))
	must(t, syscall.Kill(keeper, syscall.SIGCONT))
	for r := ranks - 1; r >= 0; r-- {
		out.expect(fmt.Sprint("turn ", r))
	}
	must(t, <-result)
}

func TestRestartKillsOnlyThatRanksLeftovers(t *testing.T) {
	out, w := newOutput(t)
	cfg := shell(2, `sleep 300 & echo $RANK $$ $!; wait`)
	cfg.Stdout = w
	k, err := startKeeper(cfg)
	must(t, err)
	must(t, k.start(attempt{}, 0))
	spared := out.pids(1)[1:]
	must(t, k.start(attempt{}, 1))
	old := out.pids(1)
	must(t, syscall.Kill(old[1], syscall.SIGKILL))
	if e := <-k.Events; e.Rank != 1 || e.PID != old[1] {
		t.Errorf("got %+v", e)
	}
	must(t, k.start(attempt{}, 1))
	fresh := out.pids(1)[1:]
	wantGone(t, old[1:])
	awaitState(t, "S", spared...)
	must(t, k.wait(false))
	wantGone(t, append(spared, fresh...))
}

func TestLastLinesWhereverStderrGoes(t *testing.T) {
	for name, logs := range map[string]*Logs{
		"console":    nil,
		"redirected": {Dir: t.TempDir(), Redirects: map[int]Streams{0: Stderr}},
		"hidden":     {Dir: t.TempDir(), Shown: []int{1}},
	} {
		// The child keeps stderr open, so its end cannot be waited for.
		cfg := shell(1, `sleep 300 & seq 100000 >&2; echo out; printf '50%%\r\033[31mit broke\033[0m' >&2; exit 4`)
		stderr := newCapture(t)
		cfg.Logs, cfg.Stderr = logs, stderr.File
		got := lastWordsOf(t, Run(t.Context(), cfg)).Stderr
		if !strings.HasPrefix(got, "99992\n") || !strings.HasSuffix(got, "\n100000\nit broke") {
			t.Errorf("%s: the last lines are %q", name, got)
		}
		if shown := strings.Count(stderr.String(), "\n"); logs == nil && shown != 100000 || logs != nil && shown != 0 {
			t.Errorf("%s: the console got %d lines", name, shown)
		}
	}
}

func TestRelayedTerminalHasTheSizeAndTheBytes(t *testing.T) {
	user, tty := openTerminal(t)
	resize := func(columns uint16) {
		must(t, unix.IoctlSetWinsize(int(tty.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: 30, Col: columns}))
	}
	resize(101)
	cfg := shell(1, `[ -t 1 ] && stty size <&2; read go; printf '\r\033[Kredrawn\n' >&2; read go; stty size <&2; exit 3`)
	keys, press, err := os.Pipe()
	must(t, err)
	defer keys.Close()
	cfg.Stdin, cfg.Stdout, cfg.Stderr = keys, tty, tty
	result := make(chan error, 1)
	go func() { result <- Run(t.Context(), cfg) }()

	screen := &output{t, user, bufio.NewReader(user)}
	screen.expect("30 101")
	resize(57)
	_, err = press.WriteString("\n")
	must(t, err)
	if line, err := screen.lines.ReadString('\n'); line != "\r\x1b[Kredrawn\r\n" {
		t.Errorf("got %q, %v", line, err)
	}
	must(t, press.Close())
	screen.expect("30 57")
	if got := lastWordsOf(t, <-result).Stderr; got != "30 101\nredrawn\n30 57" {
		t.Errorf("the last lines are %q", got)
	}
}

// stalled runs a job whose console nobody reads until the file $DONE exists, and returns all that it shows.
func stalled(t *testing.T, cfg Config) (string, error) {
	done := filepath.Join(t.TempDir(), "done")
	out, w := newOutput(t)
	cfg.Env, cfg.Stdout, cfg.Stderr = []string{"DONE=" + done}, w, w
	result := make(chan error, 1)
	go func() {
		result <- Run(t.Context(), cfg)
		_ = w.Close()
	}()
	awaitFile(t, done)
	shown, err := io.ReadAll(out.file)
	must(t, err)
	return string(shown), <-result
}

func TestStalledConsoleNeitherBlocksNorLosesATeedRank(t *testing.T) {
	cfg := shell(1, `seq 200000; printf unfinished; touch $DONE`)
	cfg.Logs = &Logs{Dir: t.TempDir(), Tee: map[int]Streams{0: Stdout}, Prefix: ">"}
	shown, err := stalled(t, cfg)
	must(t, err)
	var want strings.Builder
	for i := range 200000 {
		fmt.Fprintf(&want, ">%d\n", i+1)
	}
	if shown != want.String()+">unfinished\n" {
		t.Errorf("got %d bytes, want %d", len(shown), want.Len()+12)
	}
}

func TestStalledConsoleDoesNotKeepAFailureFromThePeers(t *testing.T) {
	// More than the console's pipe holds, and less than it and the relay's do.
	shown, err := stalled(t, shell(2, `if [ $RANK = 0 ]; then trap 'touch $DONE; exit' TERM; touch $DONE.ready; idle; fi
		until [ -e $DONE.ready ]; do sleep 0.01; done; dd if=/dev/zero bs=4096 count=24 2>/dev/null; exit 9`))
	if failure, ok := errors.AsType[*RankError](err); !ok || failure.Code != 9 || len(shown) != 24*4096 {
		t.Errorf("got %v, and %d bytes", err, len(shown))
	}
}

func TestClosedConsoleBreaksTheRanksPipe(t *testing.T) {
	out, result := background(t.Context(), t, shell(1, "exec yes"))
	out.expect("y")
	must(t, out.file.Close())
	if failure, ok := errors.AsType[*RankError](<-result); !ok || failure.Signal != syscall.SIGPIPE {
		t.Errorf("got %v", failure)
	}
}

func TestRecordForms(t *testing.T) {
	for record, want := range map[string]string{
		`{"message": {"message": "E: x", "extraInfo": {"py_callstack": "at a\nE: x\n"}}}`: "at a\nE: x\n",
		`{"message": {"message": "E: x"}}`:                                                "E: x",
		`{"message": "plain", "timestamp": 1}`:                                            "plain",
		`{"message": "cut sh`:                                                             `{"message": "cut sh`,
		`{"other": 1}`:                                                                    `{"other": 1}`,
	} {
		if got := (LastWords{Record: record}).message(); got != want {
			t.Errorf("%s: got %q, want %q", record, got, want)
		}
	}
}

func FuzzLastLines(f *testing.F) {
	f.Add(strings.Repeat("a\xff\x1b[1mb\r\n\n\x00c\rd", 20))
	f.Fuzz(func(t *testing.T, tail string) {
		got := lastLines(tail)
		if !utf8.ValidString(got) || strings.ContainsAny(got, "\x1b\r\x00") || strings.Count(got, "\n") >= tailLines {
			t.Errorf("got %q", got)
		}
	})
}

func FuzzSubstituteUndoesEscaping(f *testing.F) {
	f.Add("$$ ${a} $a$ ${")
	f.Fuzz(func(t *testing.T, text string) {
		if got := substitute(strings.ReplaceAll(text, "$", "$$")+"${a}", map[string]string{"a": "$a"}); got != text+"$a" {
			t.Errorf("got %q", got)
		}
	})
}
