package handler

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"lockstep/collective"
	"lockstep/rank"
	"lockstep/runner"
	"lockstep/test/fixture"
	"lockstep/test/fixture/puppet"
)

// source hands out its subtasks, and cancels each that tells of progress.
type source struct {
	left    []runner.Subtask
	cancels chan string

	mu       sync.Mutex
	results  map[string]runner.Result
	progress map[string]puppet.Answer
	printed  bytes.Buffer
}

func (s *source) Fetch(_ context.Context, limit int) ([]runner.Subtask, error) {
	if len(s.left) == 0 {
		return nil, io.EOF
	}
	next := s.left[:min(limit, len(s.left))]
	s.left = s.left[len(next):]
	return next, nil
}

func (s *source) Report(results []runner.Result) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range results {
		s.results[r.ID] = r
	}
	return nil
}

func (s *source) Cancels() <-chan string { return s.cancels }

func (s *source) Partial(id string, _ int, data []byte) {
	var told struct{ Progress puppet.Answer }
	_ = json.Unmarshal(data, &told)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.progress[id] = told.Progress; told.Progress.Echo == "cancel me" {
		s.cancels <- id
	}
}

func (s *source) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.printed.Write(p)
}

// runOrders runs a subtask for each order, with its index as the id, and returns the lead's error.
func runOrders(t *testing.T, ranks int, o Options, orders ...puppet.Order) (*source, error) {
	t.Helper()
	return runLagging(t, ranks, 0, o, orders...)
}

// laggard holds up the lead whenever it has heard news, as a busy machine may.
type laggard struct {
	collective.Host
	lag time.Duration
}

func (g laggard) Announce(message []byte, root int) ([]byte, error) {
	if g.Rank() == g.Size()-1 {
		defer time.Sleep(g.lag)
	}
	return g.Host.Announce(message, root)
}

func runLagging(t *testing.T, ranks int, lag time.Duration, o Options, orders ...puppet.Order) (*source, error) {
	t.Helper()
	s := &source{results: map[string]runner.Result{}, progress: map[string]puppet.Answer{}, cancels: make(chan string, len(orders))}
	for i, order := range orders {
		payload, _ := json.MarshalIndent(order, "", " ")
		s.left = append(s.left, runner.Subtask{ID: strconv.Itoa(i), Payload: payload})
	}
	if o.Output = s; o.Command == "" {
		o.Command = puppet.Command()
	}
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	job, errs := rand.Text(), make([]error, ranks)
	var wg sync.WaitGroup
	for r := range ranks {
		wg.Go(func() {
			g, err := collective.Join(ctx, collective.Config{Job: job, Rank: r, Size: ranks})
			if errs[r] = err; err != nil {
				return
			}
			t.Cleanup(func() { g.Close() })
			defer context.AfterFunc(ctx, func() { g.Abort(ctx.Err()) })()
			own := o
			own.Env = func() ([]string, func(), error) { return append(os.Environ(), fmt.Sprint("RANK=", r)), func() {}, nil }
			h, err := Start(laggard{g, lag}, own)
			if errs[r] = err; err != nil {
				g.Abort(err)
				return
			}
			defer h.Close()
			errs[r] = rank.Run(ctx, g, h, s)
		})
	}
	wg.Wait()
	return s, errs[ranks-1]
}

func (s *source) answer(t *testing.T, i int) (a puppet.Answer) {
	t.Helper()
	r := s.results[strconv.Itoa(i)]
	if r.Failure != nil {
		t.Fatalf("subtask %d failed: %s: %v", i, r.Failure.Code, r.Failure)
	}
	fixture.Must(t, json.Unmarshal(r.Output, &a))
	return a
}

func (s *source) wantFailure(t *testing.T, i int, code, phrase string) {
	t.Helper()
	if f := s.results[strconv.Itoa(i)].Failure; f == nil || f.Code != code || !strings.Contains(f.Message, phrase) {
		t.Fatalf("subtask %d ended with %+v, want %s and %q", i, f, code, phrase)
	}
}

func TestAFaultCostsOnlyItsItem(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	for _, c := range []struct {
		do, code, phrase string
		restarts         bool
	}{
		{"reject", CodeError, "on rank %d: rejected", false},
		{"spoil", CodeError, "on rank %d: spoiled", false},
		{"raise everywhere", CodeError, "on rank 0: raised", false},
		{"raise", CodeError, "on rank %d: raised", true},
		{"crash", CodeCrashed, "on rank %d: it was killed by SIGKILL", true},
		{"exit", CodeCrashed, "on rank %d: it exited with code 0", true},
		{"give up", CodeCrashed, "crashed on rank %d: its GPU is lost", true},
		{"garbage", CodeCrashed, `on rank %d: it wrote "\x00not JSON"`, true},
		{"extra check", CodeError, "equally often", true},
	} {
		for on := range 2 {
			t.Run(fmt.Sprint(c.do, " on ", on), func(t *testing.T) {
				o, orders := Options{BatchSize: 3, Prefetch: 6}, make([]puppet.Order, 9)
				if orders[4] = (puppet.Order{Do: c.do, On: on}); c.do == "raise" {
					o.Grace = 20 * time.Millisecond
				}
				for i := range orders {
					orders[i].Echo = fmt.Sprint("item ", i)
				}
				s, err := runOrders(t, 2, o, orders...)
				fixture.Must(t, err)
				s.wantFailure(t, 4, c.code, strings.Replace(c.phrase, "%d", strconv.Itoa(on), 1))
				for i, order := range orders {
					if i != 4 && s.answer(t, i).Echo != order.Echo {
						t.Errorf("subtask %d has the answer %+v", i, s.answer(t, i))
					}
				}
				first, last := s.answer(t, 0), s.answer(t, 8)
				if (first.PID != last.PID) != c.restarts || first.Batch != 3 || last.Batch != 3 {
					t.Errorf("before the fault %+v, and after it %+v; want full batches, and restarts to be %v", first, last, c.restarts)
				}
			})
		}
	}
}

func TestRandomFaultsNeverReachOtherItems(t *testing.T) {
	random := mathrand.New(mathrand.NewPCG(1, 2))
	faults := []string{"reject", "spoil", "raise everywhere", "crash", "garbage"}
	for ranks := 1; ranks <= 3; ranks++ {
		orders := make([]puppet.Order, 40)
		for i := range orders {
			// Some are larger than a pipe.
			if orders[i].Echo = strings.Repeat(fmt.Sprint(i, "\n"), 1<<random.IntN(16)); random.IntN(8) == 0 {
				orders[i].Do, orders[i].On = faults[random.IntN(len(faults))], random.IntN(ranks)
			}
		}
		s, err := runOrders(t, ranks, Options{BatchSize: 1 + random.IntN(8), Prefetch: random.IntN(8)}, orders...)
		fixture.Must(t, err)
		for i, order := range orders {
			if order.Do == "" && s.answer(t, i).Echo != order.Echo || order.Do != "" && s.results[strconv.Itoa(i)].Failure == nil {
				t.Errorf("on %d ranks, subtask %d (%q) has the wrong result", ranks, i, order.Do)
			}
		}
	}
}

func TestASlowRankRemovesNoOutputOfTheNextTry(t *testing.T) {
	o := Options{BatchSize: 2, Files: Files{Outputs: []string{"out"}, Dir: t.TempDir()}}
	o.Command = fmt.Sprintf(`cd '%s'; echo '{"type":"ready"}' >&4
read -r batch <&3; echo '{"type":"error","error":"too many"}' >&4
for id in 0 1; do read -r batch <&3; [ $RANK = 1 ] || : >.partial-$id/out; echo '{"type":"done"}' >&4; done; cat <&3`, o.Files.Dir)
	s, err := runLagging(t, 2, 100*time.Millisecond, o, puppet.Order{}, puppet.Order{})
	fixture.Must(t, err)
	s.answer(t, 0)
	s.answer(t, 1)
}

func TestOneStrayKillCostsNothing(t *testing.T) {
	s, err := runOrders(t, 2, Options{}, puppet.Order{}, puppet.Order{Do: "crash", Once: filepath.Join(t.TempDir(), "once")})
	fixture.Must(t, err)
	if s.answer(t, 0).PID == s.answer(t, 1).PID {
		t.Error("the handler was not killed")
	}
}

func TestTimeoutEndsAHangAndEndlessChecks(t *testing.T) {
	s, err := runOrders(t, 2, Options{Timeout: 50 * time.Millisecond}, puppet.Order{Do: "hang"}, puppet.Order{Do: "steps"})
	fixture.Must(t, err)
	s.wantFailure(t, 0, CodeTimeout, "within 50ms")
	s.wantFailure(t, 1, CodeTimeout, "within 50ms")
}

func TestCancel(t *testing.T) {
	for do, grace := range map[string]time.Duration{"steps": time.Hour, "hang": time.Millisecond, "defy": time.Millisecond} {
		t.Run(do, func(t *testing.T) {
			s, err := runOrders(t, 2, Options{Grace: grace}, puppet.Order{Do: do, Echo: "cancel me"}, puppet.Order{})
			fixture.Must(t, err)
			s.wantFailure(t, 0, runner.CodeCancelled, "")
			if restarted := s.progress["0"].PID != s.answer(t, 1).PID; restarted != (do != "steps") {
				t.Errorf("restarted is %v", restarted)
			}
		})
	}
}

func TestPrintsDoNotReachThePipe(t *testing.T) {
	s, err := runOrders(t, 2, Options{}, puppet.Order{Do: "print", Echo: "mine"})
	fixture.Must(t, err)
	if printed := s.printed.String(); s.answer(t, 0).Echo != "mine" || strings.Count(printed, "on stdout") != 2 || strings.Count(printed, "on stderr") != 2 {
		t.Errorf("got %+v, and it printed %q", s.answer(t, 0), printed)
	}
}

func TestAHandlerThatRunsNothingIsGivenUp(t *testing.T) {
	crash := puppet.Order{Do: "crash"}
	s, err := runOrders(t, 2, Options{MaxCrashes: 2}, crash, puppet.Order{}, crash, crash, puppet.Order{})
	if _, broken := errors.AsType[BrokenError](err); !broken || !strings.Contains(err.Error(), "2 subtasks in a row") {
		t.Fatalf("got %v", err)
	}
	s.answer(t, 1)
	s.wantFailure(t, 3, CodeCrashed, "")
}

func TestAFailureToStartIsTold(t *testing.T) {
	for phrase, o := range map[string]Options{
		"rank 0: it exited with code 7, after it printed:\nno weights": {Command: `[ $RANK = 1 ] && exec sleep 3600; echo no weights; exit 7`},
		"rank 1: no GPU":   {Command: `[ $RANK = 0 ] || echo '{"type":"error","error":"no GPU"}' >&4; exec sleep 3600`},
		"a call of serve":  {Command: "true"},
		"code 127":         {Command: "./no-such-program"},
		"out of turn":      {Command: `echo '{"type":"done"}' >&4; exec sleep 3600`},
		"ready within 1ms": {Command: "exec sleep 3600", StartTimeout: time.Millisecond},
	} {
		_, err := runOrders(t, 2, o)
		if _, broken := errors.AsType[BrokenError](err); !broken || !strings.Contains(err.Error(), phrase) {
			t.Errorf("%s: got %v, want %q", o.Command, err, phrase)
		}
	}
}

func TestFolderNamesAreSafeAndDistinct(t *testing.T) {
	long, seen := strings.Repeat("é", 300), map[string]string{}
	for _, id := range []string{"", "%", ".", "..", "%2E", "../x", "a/b", "a%2Fb", "a", ".partial-a", "a\x00", long, long + "x"} {
		name := folderName(id)
		if other, taken := seen[name]; taken || name[0] == '.' || strings.ContainsAny(name, "/\x00") || len(".partial-"+name) > 255 {
			t.Errorf("%q has the folder %q (as has %q)", id, name, other)
		}
		seen[name] = id
	}
}

// What one rank accepts, the others must read alike from its line.
func FuzzParse(f *testing.F) {
	for _, line := range []string{
		`{"type":"ready"}`, `{"type":"done","items":[{"output":[1]},{"error":"x","invalid":true}]}`, `{"type":"check","items":[null,{}]}`,
		`{"type":"progress","progress":{"step":1}}`, `{"type":"error","error":"\ud800"}`, `{"type":"error","fatal":true}`, `{"type":""}`, `[]`,
	} {
		f.Add([]byte(line), uint8(2))
	}
	f.Fuzz(func(t *testing.T, line []byte, items uint8) {
		m, err := parse(line, int(items))
		if err != nil {
			m = lost(string(line))
		}
		var heard message
		if err := decode(m.line, &heard); err != nil || m.kind == silence || m.kind != finished && len(heard.Items) != 0 && len(heard.Items) != int(items) {
			t.Errorf("%q is heard as %+v, %v", line, heard, err)
		}
	})
}
