package batches

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/tidwall/gjson"

	"lockstep/internal/blob"
	"lockstep/runner"
	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/test/fixture"
)

const total = chunkLines + 50

type rig struct {
	Driver
	t    *testing.T
	ctx  context.Context
	data string
}

// newRig has a batch, "b", that has just been created.
func newRig(t *testing.T) *rig {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	r := &rig{Driver: Driver{MaxLines: total, MaxBytes: 1 << 20, Log: hclog.NewNullLogger()}, t: t, ctx: ctx, data: t.TempDir()}
	var err error
	r.Store, err = store.Open(ctx, store.Options{Dir: t.TempDir()})
	fixture.Must(t, err)
	t.Cleanup(func() { r.Store.Close() })
	r.Data, err = blob.OpenFolder(r.data, 0o700)
	fixture.Must(t, err)
	_, err = r.Data.Put(ctx, store.File{ID: "in"}.Blob(), strings.NewReader(strings.Repeat(`{"prompt":"a"}`+"\n", total)), -1)
	fixture.Must(t, err)
	_, err = r.Store.AddFile(ctx, store.File{ID: "in"})
	fixture.Must(t, err)
	info := Info{Endpoint: "/v1/completions", Models: Catalog{Names: []string{"m"}, Default: "m"}}
	_, err = r.Store.CreateBatch(ctx, store.Batch{ID: "b", InputFile: "in", Info: info.JSON()})
	fixture.Must(t, err)
	return r
}

func (r *rig) batch() store.Batch {
	b, err := r.Store.Batch(r.ctx, "b")
	fixture.Must(r.t, err)
	return b
}

// begin leaves the batch as a server does that dies with n lines queued.
func (r *rig) begin(n int) {
	fixture.Must(r.t, r.Store.StartBatch(r.ctx, "b", total))
	lines := make([]store.Line, n)
	for i := range lines {
		lines[i] = store.Line{CustomID: fmt.Sprint(i + 1), Runner: pipeline.Model("m"), Payload: fmt.Appendf(nil, `{"custom_id":"%d"}`, i+1)}
	}
	_, err := r.Store.Ingest(r.ctx, "b", 0, lines)
	fixture.Must(r.t, err)
}

// drive runs two drivers, as of two servers, and a worker that echoes, until the batch ends.
func (r *rig) drive() store.Batch {
	ctx, stop := context.WithCancel(r.ctx)
	var drivers sync.WaitGroup
	defer drivers.Wait()
	defer stop()
	for range 2 {
		drivers.Go(func() { r.Run(ctx) })
	}
	session, _, err := r.Store.Join(ctx, "w", []byte("{}"), nil)
	fixture.Must(r.t, err)
	for ; r.batch().Ended.IsZero(); time.Sleep(2 * time.Millisecond) {
		leases, _, err := r.Store.Claim(ctx, session, []store.Offer{{Runner: pipeline.Model("m")}}, total)
		fixture.Must(r.t, err)
		var results []runner.Result
		for _, l := range leases {
			results = append(results, runner.Result{ID: l.ID, Attempt: l.Attempt, Output: l.Payload})
		}
		_, err = r.Store.Report(ctx, "w", results)
		fixture.Must(r.t, err)
	}
	return r.batch()
}

// expectAll checks that a file has each line once, in order, and that no other was left.
func (r *rig) expectAll(id, path string) {
	r.t.Helper()
	text, err := os.ReadFile(filepath.Join(r.data, store.File{ID: id}.Blob()))
	fixture.Must(r.t, err)
	values := gjson.GetBytes(text, "..#."+path).Array()
	for i, value := range values {
		if value.Str != fmt.Sprint(i+1) {
			r.t.Fatalf("line %d has %s %s", i+1, path, value.Raw)
		}
	}
	if files, _ := os.ReadDir(filepath.Join(r.data, "files")); len(values) != total || len(files) != 2 {
		r.t.Fatalf("%d lines, want %d; the files are %v", len(values), total, files)
	}
}

func TestBatchGoesOnFromAnyPoint(t *testing.T) {
	for _, queued := range []int{-1, 0, 7, total} {
		r := newRig(t)
		if queued >= 0 {
			r.begin(queued)
		}
		r.expectAll(r.drive().OutputFile, "response.body.custom_id")
	}
}

// endless gives blank lines for ever, as the file of that name, and counts its readers.
type endless struct {
	blob.Store
	open *atomic.Int32
}

func (e endless) Get(ctx context.Context, name string) (io.ReadSeekCloser, int64, error) {
	if name != (store.File{ID: "endless"}).Blob() {
		return e.Store.Get(ctx, name)
	}
	e.open.Add(1)
	return e, 0, nil
}

func (endless) Read(p []byte) (int, error) {
	time.Sleep(time.Millisecond)
	return copy(p, "\n"), nil
}

func (endless) Seek(int64, int) (int64, error) { return 0, errors.ErrUnsupported }

func (e endless) Close() error {
	e.open.Add(-1)
	return nil
}

func (r *rig) eventually(what string, done func() bool) {
	r.t.Helper()
	for ; !done(); time.Sleep(2 * time.Millisecond) {
		if r.ctx.Err() != nil {
			r.t.Fatal("gave up waiting until", what)
		}
	}
}

func TestLongInputsHoldUpNoSmallOneAndStopAtACancel(t *testing.T) {
	r := newRig(t)
	data := endless{r.Data, new(atomic.Int32)}
	r.Data = data
	_, err := r.Store.AddFile(r.ctx, store.File{ID: "endless", Size: smallFile + 1})
	fixture.Must(t, err)
	create := func(id, input string) {
		_, err := r.Store.CreateBatch(r.ctx, store.Batch{ID: id, InputFile: input, Info: r.batch().Info})
		fixture.Must(t, err)
	}
	reaches := func(id string, status store.BatchStatus) func() bool {
		return func() bool {
			b, err := r.Store.Batch(r.ctx, id)
			return err == nil && b.Status == status
		}
	}
	ctx, stop := context.WithCancel(r.ctx)
	var driver sync.WaitGroup
	defer driver.Wait()
	defer stop()
	driver.Go(func() { r.Run(ctx) })

	for i := range parallel {
		create(fmt.Sprint(i), "endless")
	}
	r.eventually("the long inputs are being read", func() bool { return data.open.Load() == parallel })
	create("small", "in")
	r.eventually("the small batch starts", reaches("small", store.BatchInProgress))
	fixture.Must(t, r.Store.CancelBatch(r.ctx, "0"))
	r.eventually("the cancelled batch ends", reaches("0", store.BatchCancelled))
	if open := data.open.Load(); open != parallel-1 {
		t.Errorf("%d inputs are still being read", open)
	}
}

// dying fails once its data is stored, as does a server that is killed then.
type dying struct{ blob.Store }

var errDied = errors.New("died")

func (d dying) Put(ctx context.Context, name string, r io.Reader, size int64) (int64, error) {
	n, err := d.Store.Put(ctx, name, r, size)
	return n, errors.Join(err, errDied)
}

func TestCancelledBatchAccountsForLinesNeverQueued(t *testing.T) {
	r := newRig(t)
	r.begin(7)
	fixture.Must(t, r.Store.CancelBatch(r.ctx, "b"))
	killed := r.Driver
	killed.Data = dying{r.Data}
	if err := killed.finish(r.ctx, r.batch()); !errors.Is(err, errDied) {
		t.Fatal(err)
	}
	r.expectAll(r.drive().ErrorFile, "custom_id")
}

func TestBatchFailsWhenItsInputIsLostOrTooLong(t *testing.T) {
	for code, spoil := range map[string]func(r *rig, input string){
		"too_many_requests": func(r *rig, _ string) { r.MaxLines-- },
		"file_not_found":    func(_ *rig, input string) { fixture.Must(t, os.Remove(input)) },
		"file_changed": func(r *rig, input string) {
			r.begin(7)
			fixture.Must(t, os.Truncate(input, 150))
		},
	} {
		r := newRig(t)
		spoil(r, filepath.Join(r.data, "files", "in"))
		if b := r.drive(); b.Status != store.BatchFailed || gjson.GetBytes(b.Errors, "data.0.code").Str != code {
			t.Errorf("%s %s, want %s", b.Status, b.Errors, code)
		}
	}
}
