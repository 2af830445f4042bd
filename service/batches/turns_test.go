package batches

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/internal/blob"
	"lockstep/runner"
	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/test/fixture"
)

const prefixes = 64

// shuffled gives the batch an input in which each line has one of the prefixes, in no order.
func (r *rig) shuffled() (input string) {
	var text strings.Builder
	for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(total) {
		fmt.Fprintf(&text, `{"prompt":"%s? %d"}`+"\n", strings.Repeat(fmt.Sprintf("document %02d ", i%prefixes), 20), i)
	}
	fixture.Must(r.t, os.WriteFile(filepath.Join(r.data, "files", "in"), []byte(text.String()), 0o600))
	return text.String()
}

// runQueued answers all that is queued, and returns how often a cache with room for one prefix would have computed one.
func (r *rig) runQueued() (computed int) {
	session, _, err := r.Store.Join(r.ctx, "w", []byte("{}"), nil)
	fixture.Must(r.t, err)
	var seen []string
	for {
		leases, _, err := r.Store.Claim(r.ctx, session, []store.Offer{{Runner: pipeline.Model("m")}}, 100)
		fixture.Must(r.t, err)
		if len(leases) == 0 {
			return len(slices.Compact(seen))
		}
		var results []runner.Result
		for _, l := range leases {
			document, _, _ := strings.Cut(gjson.GetBytes(l.Payload, "body.prompt").Str, "?")
			seen = append(seen, document)
			results = append(results, runner.Result{ID: l.ID, Attempt: l.Attempt, Output: l.Payload})
		}
		_, err = r.Store.Report(r.ctx, "w", results)
		fixture.Must(r.t, err)
	}
}

// cutShort fails in the last line of a file from its second reading on, as does a server that is killed while it queues.
type cutShort struct {
	blob.Store
	readings *int
	size     int64
}

type failingReader struct{}

func (failingReader) Read([]byte) (int, error) { return 0, errDied }

func (c cutShort) Get(ctx context.Context, name string) (io.ReadSeekCloser, int64, error) {
	file, size, err := c.Store.Get(ctx, name)
	if *c.readings++; *c.readings == 1 || err != nil {
		return file, size, err
	}
	return struct {
		io.Reader
		io.Seeker
		io.Closer
	}{io.MultiReader(io.LimitReader(file, c.size-10), failingReader{}), file, file}, size, nil
}

func TestSharedPrefixesRunTogetherAndEndInInputOrder(t *testing.T) {
	for name, c := range map[string]struct {
		before func(r *rig, input string)
		want   int
	}{
		"unbroken": {func(*rig, string) {}, prefixes},
		"after a kill": {func(r *rig, input string) {
			killed := r.Driver
			killed.Data = cutShort{r.Data, new(int), int64(len(input))}
			if err := killed.ingest(r.ctx, r.batch()); !errors.Is(err, errDied) || r.batch().Ingested != chunkLines {
				r.t.Fatalf("%d lines were queued: %v", r.batch().Ingested, err)
			}
		}, prefixes},
		// Its lines have no turns, and here no prompts, so they count as one more prefix.
		"after a server that gave no turns": {func(r *rig, _ string) { r.begin(7) }, prefixes + 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			c.before(r, r.shuffled())
			fixture.Must(t, r.ingest(r.ctx, r.batch()))
			if computed := r.runQueued(); computed != c.want {
				t.Errorf("prefixes were computed %d times, want %d", computed, c.want)
			}
			r.expectAll(r.drive().OutputFile, "response.body.custom_id")
		})
	}
}
