package hub

import (
	"bytes"
	"cmp"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
)

const (
	model   = "acme/tiny"
	weights = "model.safetensors"
	index   = "model.safetensors.index.json"
	secret  = "hf_s3cret"
)

var first, second = strings.Repeat("1", 40), strings.Repeat("2", 40)

type files map[string][]byte

func noise(seed byte) []byte {
	b := make([]byte, 100_000)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

func tinyModel() files {
	return files{
		configFile:               []byte(`{"model_type": "llama"}`),
		"generation_config.json": []byte(`{"eos_token_id": 2}`),
		"tokenizer.json":         []byte(`{"model": {}}`),
		"chat_template.jinja":    {},
		weights:                  noise(1),
	}
}

func etagOf(file string, data []byte) string {
	if path.Ext(file) == ".safetensors" {
		return fmt.Sprintf("%x", sha256.Sum256(data))
	}
	return fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(data), data)))
}

// hook answers a request in the fake's place if it returns true.
type hook func(w http.ResponseWriter, r *http.Request) bool

// fakeHub answers like the public hub, which redirects weights to a store on
// another origin and small files to another path, or else like a plain mirror.
type fakeHub struct {
	t          *testing.T
	hub, store *httptest.Server
	repo       repo
	patience   patience
	log        bytes.Buffer
	logger     hclog.Logger

	mu       sync.Mutex
	mirror   bool
	unlisted bool // it serves no list of a commit's files
	refs     map[string]string
	commits  map[string]files
	hook     hook
	requests []string // "METHOD FILE" or "METHOD FILE RANGE", not counting redirected ones
}

func clearEnv(t *testing.T) {
	t.Helper()
	for _, pair := range os.Environ() {
		name, _, _ := strings.Cut(pair, "=")
		for _, prefix := range []string{"HF_", "HUGGING", "TRANSFORMERS_", "XDG_", "HOME"} {
			if strings.HasPrefix(name, prefix) {
				t.Setenv(name, "")
			}
		}
	}
}

func newHub(t *testing.T, fs files) *fakeHub {
	t.Helper()
	h := &fakeHub{
		t:        t,
		patience: patience{stall: time.Minute, probe: time.Minute, renewal: time.Minute, backoff: time.Millisecond},
		refs:     map[string]string{"main": first},
		commits:  map[string]files{first: fs},
	}
	h.logger = hclog.New(&hclog.LoggerOptions{Output: &h.log, Level: hclog.Trace})
	mux := http.NewServeMux()
	mux.HandleFunc("/"+model+"/resolve/{revision}/{file...}", h.serve)
	mux.HandleFunc("/content/{revision}/{file...}", h.serve)
	mux.HandleFunc("/api/models/"+model+"/revision/{revision}", h.list)
	mux.HandleFunc("POST /oauth/token", h.serve)
	h.hub, h.store = httptest.NewServer(mux), httptest.NewServer(mux)
	t.Cleanup(h.hub.Close)
	t.Cleanup(h.store.Close)

	clearEnv(t)
	home := t.TempDir()
	t.Setenv("HF_HOME", home)
	t.Setenv("HF_ENDPOINT", h.hub.URL+"/")
	h.repo = repo{filepath.Join(home, "hub"), model}
	return h
}

func (h *fakeHub) serve(w http.ResponseWriter, r *http.Request) {
	revision, file, redirected := r.PathValue("revision"), r.PathValue("file"), isContent(r)
	h.mu.Lock()
	if commit, ok := h.refs[revision]; ok {
		revision = commit
	}
	data, found := h.commits[revision][file]
	known, hook, mirror := h.commits[revision] != nil, h.hook, h.mirror
	if !redirected {
		h.requests = append(h.requests, strings.TrimSpace(r.Method+" "+file+" "+r.Header.Get("Range")))
	}
	h.mu.Unlock()

	header := w.Header()
	switch {
	case hook != nil && hook(w, r):
	case !found && mirror:
		w.WriteHeader(http.StatusNotFound)
	case !known:
		refuse(w, http.StatusNotFound, "RevisionNotFound")
	case !found:
		header.Set("X-Repo-Commit", revision)
		refuse(w, http.StatusNotFound, "EntryNotFound")
	case redirected:
		header.Set("Etag", `"of-the-store"`)
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
	case mirror:
		header.Set("X-Repo-Commit", revision)
		header.Set("Etag", `W/"`+etagOf(file, data)+`"`)
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
	default:
		header.Set("X-Repo-Commit", revision)
		header.Set("X-Linked-Etag", `"`+etagOf(file, data)+`"`)
		target := "/content/" + revision + "/" + file + "?signature=" + secret
		if path.Ext(file) == ".safetensors" {
			header.Set("X-Linked-Size", fmt.Sprint(len(data)))
			target = h.store.URL + target
		}
		http.Redirect(w, r, target, http.StatusFound)
	}
}

func (h *fakeHub) list(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.unlisted {
		w.WriteHeader(http.StatusNotFound)
		return
	}
	var siblings []map[string]string
	commit := cmp.Or(h.refs[r.PathValue("revision")], r.PathValue("revision"))
	for name := range h.commits[commit] {
		siblings = append(siblings, map[string]string{"rfilename": name})
	}
	_ = json.NewEncoder(w).Encode(map[string]any{"sha": commit, "siblings": siblings})
}

func isContent(r *http.Request) bool { return strings.HasPrefix(r.URL.Path, "/content/") }

func refuse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("X-Error-Code", code)
	w.WriteHeader(status)
}

func (h *fakeHub) change(edit func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	edit()
}

func (h *fakeHub) intercept(hook hook) { h.change(func() { h.hook = hook }) }

// onContent intercepts the requests for a file's bytes.
func (h *fakeHub) onContent(file string, hook hook) {
	h.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		return isContent(r) && r.PathValue("file") == file && hook(w, r)
	})
}

// moveMain publishes a second commit with other weights.
func (h *fakeHub) moveMain() files {
	fs := tinyModel()
	fs[weights] = noise(2)
	h.change(func() { h.refs["main"], h.commits[second] = second, fs })
	return fs
}

// took returns the requests with a prefix, and forgets all requests.
func (h *fakeHub) took(prefix string) (requests []string) {
	h.change(func() { requests, h.requests = h.requests, nil })
	return slices.DeleteFunc(requests, func(r string) bool { return !strings.HasPrefix(r, prefix) })
}

func (h *fakeHub) wantRequests(prefix string, want ...string) {
	h.t.Helper()
	if got := h.took(prefix); !slices.Equal(got, want) {
		h.t.Errorf("requests = %q, want %q", got, want)
	}
}

func (h *fakeHub) resolve(o Options) (string, error) {
	o.Log = h.logger
	return resolve(h.t.Context(), model, o, h.patience)
}

// wantModel resolves the model and checks that its folder holds exactly want.
func (h *fakeHub) wantModel(o Options, want files) string {
	h.t.Helper()
	dir, err := h.resolve(o)
	must(h.t, err)
	got := files{}
	must(h.t, filepath.WalkDir(dir, func(path string, e os.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			got[strings.TrimPrefix(path, dir+"/")], err = os.ReadFile(path)
		}
		return err
	}))
	if !maps.EqualFunc(got, want, bytes.Equal) {
		h.t.Errorf("got files %v, want %v, or their content differs", slices.Sorted(maps.Keys(got)), slices.Sorted(maps.Keys(want)))
	}
	return dir
}

func (h *fakeHub) wantError(parts ...string) {
	h.t.Helper()
	_, err := h.resolve(Options{})
	wantError(h.t, err, parts...)
}

// plant writes a file into the model's part of the cache.
func (h *fakeHub) plant(name string, data []byte) {
	h.t.Helper()
	must(h.t, makeParent(h.repo.path(name)))
	must(h.t, os.WriteFile(h.repo.path(name), data, 0o600))
}

// plantSnapshot caches some files of the first commit, as another program would.
func (h *fakeHub) plantSnapshot(names ...string) files {
	h.plant("refs/main", []byte(first))
	fs := files{}
	for _, name := range names {
		fs[name] = tinyModel()[name]
		h.plant(path.Join("snapshots", first, name), fs[name])
	}
	return fs
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}
