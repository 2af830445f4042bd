package hub

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gofrs/flock"
	"golang.org/x/sync/errgroup"
)

var (
	weightsEtag = etagOf(weights, noise(1))
	weightsPart = partialPath("blobs/"+weightsEtag, hostKey())
)

// sendSome begins a response with the rest of the weights, but sends only n bytes.
func sendSome(w http.ResponseWriter, r *http.Request, n int) {
	data, offset := noise(1), 0
	_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-", &offset)
	w.Header().Set("Content-Length", fmt.Sprint(len(data)-offset))
	if offset > 0 {
		w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", offset, len(data)-1, len(data)))
		w.WriteHeader(http.StatusPartialContent)
	}
	_, _ = w.Write(data[offset:min(offset+n, len(data))])
	_ = http.NewResponseController(w).Flush()
}

func TestCutConnectionsResume(t *testing.T) {
	h := newHub(t, tinyModel())
	h.onContent(weights, func(w http.ResponseWriter, r *http.Request) bool { sendSome(w, r, 10_000); return true })
	h.wantModel(Options{}, tinyModel())
	want := []string{"GET " + weights}
	for offset := 10_000; offset < 100_000; offset += 10_000 { // more than maxAttempts
		want = append(want, fmt.Sprintf("GET %s bytes=%d-", weights, offset))
	}
	h.wantRequests("GET "+weights, want...)
}

func TestCutConnectionsThatGainNothingEnd(t *testing.T) {
	h := newHub(t, tinyModel())
	h.onContent(weights, func(w http.ResponseWriter, r *http.Request) bool {
		r.Header.Del("Range")
		sendSome(w, r, 10_000)
		return true
	})
	h.wantError(weights, "broke off")
}

func TestStallsAreRetried(t *testing.T) {
	h := newHub(t, tinyModel())
	h.patience.stall = 300 * time.Millisecond
	var calls atomic.Int32
	h.onContent(weights, func(w http.ResponseWriter, r *http.Request) bool {
		call := calls.Add(1)
		if call > 2 {
			return false
		}
		if call == 2 { // the first stalls before its headers, this one in its body
			sendSome(w, r, 10_000)
		}
		<-r.Context().Done()
		return true
	})
	h.wantModel(Options{}, tinyModel())
}

func TestInterruptedRunResumes(t *testing.T) {
	h := newHub(t, tinyModel())
	h.onContent(weights, func(w http.ResponseWriter, r *http.Request) bool {
		sendSome(w, r, 30_000)
		<-r.Context().Done()
		return true
	})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := Resolve(ctx, model, Options{Progress: func(_ string, done, _ int64) {
		if done == 30_000 {
			cancel()
		}
	}})
	if !errors.Is(err, context.Canceled) || exists(h.repo.path("refs/main")) {
		t.Fatalf("got error %v, or the ref was set", err)
	}
	h.intercept(nil)
	h.took("")
	h.wantModel(Options{}, tinyModel())
	h.wantRequests("GET", "GET "+weights+" bytes=30000-")
}

func TestLeftovers(t *testing.T) {
	get := "GET " + weights
	for name, tc := range map[string]struct {
		path     string
		data     []byte
		requests []string
	}{
		"whole":                   {weightsPart, noise(1), nil},
		"damaged":                 {weightsPart, noise(2)[:500], []string{get + " bytes=500-", get}},
		"another host's":          {partialPath("blobs/"+weightsEtag, "other"), noise(1)[:500], []string{get + " bytes=500-"}},
		"another host's, damaged": {partialPath("blobs/"+weightsEtag, "other"), noise(2)[:500], []string{get + " bytes=500-", get}},
		"too long":                {weightsPart, append(noise(1), 0), []string{get}},
		"short blob":              {"blobs/" + weightsEtag, noise(1)[:500], []string{get}},
		"whole, of a size that the hub does not give": {
			"blobs/" + etagOf(configFile, tinyModel()[configFile]) + ".incomplete", tinyModel()[configFile], []string{get},
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHub(t, tinyModel())
			h.plant(tc.path, tc.data)
			h.wantModel(Options{}, tinyModel())
			h.wantRequests(get, tc.requests...)
			if left := partialsOf(h.repo.path("blobs", weightsEtag), "."); left != nil {
				t.Errorf("%q are left", left)
			}
		})
	}
}

func TestPythonsPartialFileIsUsedAndKept(t *testing.T) {
	h, name := newHub(t, tinyModel()), "blobs/"+weightsEtag+".incomplete"
	h.plant(name, noise(1)[:500])
	h.wantModel(Options{}, tinyModel())
	h.wantRequests("GET "+weights, "GET "+weights+" bytes=500-")
	if got, err := os.ReadFile(h.repo.path(name)); len(got) != 500 {
		t.Errorf("it has %d bytes, %v", len(got), err)
	}
}

func TestAWrongSizeFromTheHubCostsNoBlob(t *testing.T) {
	h := newHub(t, tinyModel())
	h.plant("blobs/"+weightsEtag, noise(1))
	h.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodHead || r.PathValue("file") != weights {
			return false
		}
		w.Header().Set("X-Repo-Commit", first)
		w.Header().Set("Etag", weightsEtag)
		w.Header().Set("X-Linked-Size", "7")
		return true
	})
	h.wantError("checksum")
	if got, _ := os.ReadFile(h.repo.path("blobs", weightsEtag)); !bytes.Equal(got, noise(1)) {
		t.Error("the blob was lost")
	}
}

func TestAHugeSmallFileIsRefused(t *testing.T) {
	fs := tinyModel()
	fs["generation_config.json"] = make([]byte, 17<<20)
	for _, mirror := range []bool{false, true} { // only the mirror gives the size beforehand
		h := newHub(t, fs)
		h.change(func() { h.mirror = mirror })
		h.wantError("generation_config.json", "reads at most")
	}
}

func TestServerThatIgnoresRanges(t *testing.T) {
	h := newHub(t, tinyModel())
	h.plant(weightsPart, noise(1)[:500])
	h.onContent(weights, func(_ http.ResponseWriter, r *http.Request) bool { r.Header.Del("Range"); return false })
	h.wantModel(Options{}, tinyModel())
	h.wantRequests("GET "+weights, "GET "+weights+" bytes=500-")
}

func TestWrongContentIsNeverCached(t *testing.T) {
	for _, file := range []string{weights, "tokenizer.json"} {
		h := newHub(t, tinyModel())
		h.onContent(file, func(w http.ResponseWriter, _ *http.Request) bool {
			data := tinyModel()[file]
			data[5] ^= 1
			_, _ = w.Write(data)
			return true
		})
		h.wantError(file, "checksum")
		h.wantRequests("GET "+file, "GET "+file, "GET "+file)
		h.intercept(nil)
		h.wantModel(Options{}, tinyModel())
	}
}

func TestFullDisk(t *testing.T) {
	h := newHub(t, tinyModel())
	must(t, makeParent(h.repo.path(weightsPart)))
	must(t, os.Symlink("/dev/full", h.repo.path(weightsPart)))
	h.wantError(weights, "no space left", "HF_HUB_CACHE")
	h.wantRequests("GET "+weights, "GET "+weights)
}

const rivals = 4

func (h *fakeHub) race() {
	h.t.Helper()
	var g errgroup.Group
	for range rivals {
		g.Go(func() error { _, err := h.resolve(Options{}); return err })
	}
	must(h.t, g.Wait())
	h.wantModel(Options{}, tinyModel())
}

func TestRivalsDownloadOnce(t *testing.T) {
	h := newHub(t, tinyModel())
	h.race()
	h.wantRequests("GET "+weights, "GET "+weights)
}

func TestRivalsWithoutLocks(t *testing.T) {
	h := newHub(t, tinyModel())
	must(t, os.MkdirAll(h.repo.lockPath(weightsEtag), 0o700)) // cannot be opened, so cannot be locked
	var arrived sync.WaitGroup
	arrived.Add(rivals)
	h.onContent(weights, func(http.ResponseWriter, *http.Request) bool { arrived.Done(); arrived.Wait(); return false })
	h.race()
}

func TestASlowerRivalLeavesThePublishedFileAlone(t *testing.T) {
	h := newHub(t, tinyModel())
	must(t, os.MkdirAll(h.repo.lockPath(weightsEtag), 0o700))
	var calls atomic.Int32
	begun, published := make(chan struct{}), make(chan struct{})
	h.onContent(weights, func(w http.ResponseWriter, r *http.Request) bool {
		if calls.Add(1) > 1 {
			return false
		}
		sendSome(w, r, 10_000)
		close(begun)
		<-published
		_, _ = w.Write(make([]byte, 90_000)) // wrong bytes, which would show in the blob
		return true
	})
	var slower errgroup.Group
	slower.Go(func() error { _, err := h.resolve(Options{}); return err })
	<-begun
	_, err := h.resolve(Options{})
	before, statErr := os.Stat(h.repo.path("blobs", weightsEtag))
	close(published)
	must(t, errors.Join(err, statErr, slower.Wait()))

	h.wantModel(Options{}, tinyModel())
	if after, err := os.Stat(h.repo.path("blobs", weightsEtag)); err != nil || !os.SameFile(before, after) || !before.ModTime().Equal(after.ModTime()) {
		t.Errorf("the blob was written again, or %v", err)
	}
}

func TestWaitForALockCanBeCancelled(t *testing.T) {
	h := newHub(t, tinyModel())
	must(t, makeParent(h.repo.lockPath(weightsEtag)))
	lock := flock.New(h.repo.lockPath(weightsEtag))
	must(t, lock.Lock())
	defer func() { must(t, lock.Close()) }()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := Resolve(ctx, model, Options{Check: func(string) error { time.AfterFunc(100*time.Millisecond, cancel); return nil }})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got error %v", err)
	}
	h.wantRequests("GET " + weights)
}
