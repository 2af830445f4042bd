package hub

import (
	"errors"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestFolders(t *testing.T) {
	h := newHub(t, tinyModel())
	t.Chdir(t.TempDir())
	must(t, os.MkdirAll(model, 0o700))
	must(t, os.WriteFile("file", nil, 0o600))
	if dir, err := Resolve(t.Context(), model, Options{}); dir != model || err != nil {
		t.Errorf("got %q, %v", dir, err)
	}
	for _, path := range []string{"./gone", "../gone", "~/gone", "gone/", "a/b/c", "a--b", "", filepath.Join(t.TempDir(), "gone")} {
		_, err := Resolve(t.Context(), path, Options{})
		wantError(t, err, path, "does not exist")
	}
	_, err := Resolve(t.Context(), "file", Options{})
	wantError(t, err, "is a file")
	h.wantRequests("")
}

func TestFetchThenReuse(t *testing.T) {
	for _, mirror := range []bool{false, true} {
		all := tinyModel()
		all["pytorch_model.bin"], all["README.md"] = noise(3), []byte("unwanted")
		h := newHub(t, all)
		h.change(func() { h.mirror = mirror })
		last := map[string][2]int64{}
		dir := h.wantModel(Options{Progress: func(file string, done, total int64) { last[file] = [2]int64{done, total} }}, tinyModel())

		root := filepath.Join(os.Getenv("HF_HOME"), "hub/models--acme--tiny")
		if want := filepath.Join(root, "snapshots", first); dir != want {
			t.Errorf("folder = %s, want %s", dir, want)
		}
		if ref, _ := os.ReadFile(filepath.Join(root, "refs/main")); string(ref) != first {
			t.Errorf("refs/main = %q", ref)
		}
		for file, data := range tinyModel() {
			if target, _ := os.Readlink(filepath.Join(dir, file)); target != "../../blobs/"+etagOf(file, data) {
				t.Errorf("%s links to %q", file, target)
			}
			if size := int64(len(data)); last[file] != [2]int64{size, size} {
				t.Errorf("last progress of %s = %v", file, last[file])
			}
		}

		h.moveMain()
		h.took("")
		h.wantModel(Options{}, tinyModel())
		h.wantModel(Options{Revision: first}, tinyModel())
		h.wantRequests("")
	}
}

func TestSentenceTransformersFiles(t *testing.T) {
	want := tinyModel()
	want["modules.json"] = []byte(`[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
		{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}, {"path": "3_Normalize", "type": "sentence_transformers.models.Normalize"}]`)
	want["1_Pooling/config.json"], want["sentence_bert_config.json"] = []byte(`{"pooling_mode": "cls"}`), []byte(`{"max_seq_length": 8}`)
	want["2_Dense/config.json"], want["2_Dense/model.safetensors"] = []byte(`{}`), noise(4)
	all := maps.Clone(want)
	all["onnx/model.onnx"], all["pytorch_model.bin"] = noise(2), noise(3)
	h := newHub(t, all)
	dir := h.wantModel(Options{Check: func(dir string) error {
		_, err := os.Stat(filepath.Join(dir, "1_Pooling/config.json"))
		return err
	}}, want)
	h.took("")
	h.wantModel(Options{}, want)
	h.wantRequests("")

	must(t, os.RemoveAll(filepath.Join(dir, "1_Pooling")))
	h.wantModel(Options{}, want)
}

func TestShards(t *testing.T) {
	fs := tinyModel()
	delete(fs, weights)
	fs[index] = []byte(`{"weight_map": {"x": "a.safetensors", "y": "sub dir/b.safetensors", "z": "a.safetensors"}}`)
	fs["a.safetensors"], fs["sub dir/b.safetensors"] = noise(4), noise(5)
	h := newHub(t, fs)
	h.wantModel(Options{}, fs)

	must(t, os.Remove(h.repo.path("blobs", etagOf("a.safetensors", noise(4)))))
	h.took("")
	h.wantModel(Options{}, fs)
	h.wantRequests("GET", "GET a.safetensors")
	h.wantModel(Options{}, fs)
	h.wantRequests("")
}

func TestRevisions(t *testing.T) {
	h := newHub(t, tinyModel())
	h.wantModel(Options{}, tinyModel())
	newer := h.moveMain()
	h.change(func() { h.refs["refs/pr/7"] = second })
	h.took("")
	h.wantModel(Options{Revision: "refs/pr/7"}, newer)
	h.wantRequests("GET", "GET "+weights) // the other blobs are shared
	h.wantModel(Options{Revision: "refs/pr/7"}, newer)
	h.wantRequests("")

	_, err := h.resolve(Options{Revision: "v9"})
	wantError(t, err, "no revision v9")
	_, err = h.resolve(Options{Revision: "../main"})
	wantError(t, err, "not a branch")
}

func TestCheckComesBeforeTheWeights(t *testing.T) {
	h := newHub(t, tinyModel())
	unsupported := errors.New("unsupported")
	refuse := Options{Check: func(dir string) error {
		if !exists(filepath.Join(dir, "tokenizer.json")) {
			t.Error("Check came before the tokenizer")
		}
		return unsupported
	}}
	if _, err := h.resolve(refuse); !errors.Is(err, unsupported) {
		t.Errorf("got error %v", err)
	}
	h.wantRequests("GET " + weights)

	// All files come from one commit, although the branch moves midway.
	h.wantModel(Options{Check: func(string) error { h.moveMain(); return nil }}, tinyModel())
	if _, err := h.resolve(refuse); !errors.Is(err, unsupported) {
		t.Errorf("cached: got error %v", err)
	}
}

func TestPartialSnapshot(t *testing.T) {
	t.Run("is completed at its own commit", func(t *testing.T) {
		h := newHub(t, tinyModel())
		h.plantSnapshot(configFile, weights)
		h.moveMain()
		h.wantModel(Options{}, tinyModel())
		h.wantRequests("GET " + weights)
	})
	t.Run("without weights does not fix the commit", func(t *testing.T) {
		h := newHub(t, tinyModel())
		h.plantSnapshot(configFile)
		h.wantModel(Options{}, h.moveMain())
	})
	t.Run("is not used when a file that exists cannot be had", func(t *testing.T) {
		h := newHub(t, tinyModel())
		h.plantSnapshot(configFile, weights)
		h.onContent("generation_config.json", func(w http.ResponseWriter, _ *http.Request) bool {
			w.WriteHeader(http.StatusNotFound)
			return true
		})
		h.wantError("generation_config.json")
		h.intercept(nil)
		h.wantModel(Options{}, tinyModel())
	})
	t.Run("is judged by Python's listing", func(t *testing.T) {
		h := newHub(t, tinyModel())
		fs := h.plantSnapshot(configFile, weights)
		h.plant("trees/"+first+".json", []byte(`{"format_version": 1, "files": {"config.json": {"size": 1}}}`))
		h.wantModel(Options{}, fs)
		h.plant("trees/"+first+".json", []byte(`{"format_version": 1, "files": {"tokenizer.json": {"size": 1}}}`))
		t.Setenv("HF_HUB_OFFLINE", "1")
		h.wantError("lacks tokenizer.json")
		h.wantRequests("")
	})
	for name, cutOff := range map[string]func(*fakeHub){
		"offline":     func(h *fakeHub) { h.t.Setenv("TRANSFORMERS_OFFLINE", "true") },
		"unreachable": func(h *fakeHub) { h.intercept(hangUp) },
		"silent": func(h *fakeHub) {
			h.patience.probe = time.Millisecond
			h.intercept(func(_ http.ResponseWriter, r *http.Request) bool { <-r.Context().Done(); return true })
		},
		"a mirror without the commit": func(h *fakeHub) { h.change(func() { h.mirror, h.commits = true, nil }) },
	} {
		t.Run("is used with a warning when the hub is "+name, func(t *testing.T) {
			h := newHub(t, tinyModel())
			cutOff(h)
			h.wantModel(Options{}, h.plantSnapshot(configFile, "tokenizer.json", weights))
			if log := h.log.String(); !strings.Contains(log, "[WARN]") || !strings.Contains(log, "chat_template.jinja") {
				t.Errorf("log = %q", log)
			}
			if exists(h.repo.path(".no_exist")) {
				t.Error("recorded a file as absent without the hub's word")
			}
		})
	}
}

func hangUp(http.ResponseWriter, *http.Request) bool { panic(http.ErrAbortHandler) }

func TestOfflineAndNotCached(t *testing.T) {
	h := newHub(t, tinyModel())
	t.Setenv("HF_HUB_OFFLINE", "1")
	h.wantError(model, "HF_HUB_OFFLINE", h.repo.cache)
	h.wantRequests("")
}

func TestRefusals(t *testing.T) {
	for _, tc := range []struct {
		status   int
		code     string
		want     string
		requests int
	}{
		{http.StatusUnauthorized, "GatedRepo", "is gated", 1},
		{http.StatusUnauthorized, "", "missing or private", 1},
		{http.StatusNotFound, "RepoNotFound", "set HF_TOKEN", 1},
		{http.StatusNotFound, "", "has no config.json", 2},
		{http.StatusForbidden, "", "refuses access", 1},
		{http.StatusOK, "", "does not answer like a Hugging Face hub", 1},
		{http.StatusTooManyRequests, "", "429", maxAttempts},
		{http.StatusBadGateway, "", "502", maxAttempts},
	} {
		h := newHub(t, tinyModel())
		h.intercept(func(w http.ResponseWriter, _ *http.Request) bool { refuse(w, tc.status, tc.code); return true })
		h.wantError(model, tc.want)
		if got := len(h.took("")); got != tc.requests {
			t.Errorf("%d %s: %d requests, want %d", tc.status, tc.code, got, tc.requests)
		}
	}
	newHub(t, files{configFile: nil, "pytorch_model.bin": noise(1)}).wantError("neither model.safetensors")
}

func TestServerSuppliedNames(t *testing.T) {
	for _, tc := range []struct{ commit, etag, want string }{
		{"../../../out", "abc", "does not answer like"},
		{first, "../../../out", "does not answer like"},
		{second, "abc", "offered commit " + second},
	} {
		h := newHub(t, tinyModel())
		h.intercept(func(w http.ResponseWriter, _ *http.Request) bool {
			w.Header().Set("X-Repo-Commit", tc.commit)
			w.Header().Set("Etag", tc.etag)
			return true
		})
		_, err := h.resolve(Options{Revision: first})
		wantError(t, err, tc.want)
		if exists(h.repo.cache) {
			t.Errorf("%+v: something was written", tc)
		}
	}
	newHub(t, files{configFile: nil, index: []byte(`{"weight_map": {"x": "../out.safetensors"}}`)}).wantError("inside the model's folder")
}

func TestTokenGoesOnlyToTheHub(t *testing.T) {
	h := newHub(t, tinyModel())
	must(t, os.WriteFile(filepath.Join(os.Getenv("HF_HOME"), "token"), []byte(secret+"\n"), 0o600))
	h.intercept(func(_ http.ResponseWriter, r *http.Request) bool {
		want := "Bearer " + secret
		if r.Host == h.store.Listener.Addr().String() {
			want = ""
		}
		if got := r.Header.Get("Authorization"); got != want {
			t.Errorf("%s got Authorization %q, want %q", r.URL.Path, got, want)
		}
		return false
	})
	h.wantModel(Options{}, tinyModel())
}

func TestSecretsStayOutOfMessages(t *testing.T) {
	for _, fail := range []hook{hangUp, func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("X-Error-Message", "cannot check "+secret)
		w.WriteHeader(http.StatusInternalServerError)
		return true
	}} {
		h := newHub(t, tinyModel())
		t.Setenv("HF_TOKEN", secret)
		h.onContent(weights, fail)
		if _, err := h.resolve(Options{}); err == nil || strings.Contains(err.Error()+h.log.String(), secret) {
			t.Errorf("error %v, log %s", err, &h.log)
		}
	}
}

func TestCacheFolderPrecedence(t *testing.T) {
	clearEnv(t)
	_, err := cacheFolder()
	wantError(t, err, "HF_HOME")
	for _, step := range [][3]string{
		{"HOME", "/home/u", "/home/u/.cache/huggingface/hub"},
		{"XDG_CACHE_HOME", "/xdg", "/xdg/huggingface/hub"},
		{"HF_HOME", "~/hf", "/home/u/hf/hub"},
		{"HUGGINGFACE_HUB_CACHE", "/old/$NOT_A_VARIABLE", "/old/$NOT_A_VARIABLE"},
		{"HF_HUB_CACHE", "$XDG_CACHE_HOME/models", "/xdg/models"},
	} {
		t.Setenv(step[0], step[1])
		if got, err := cacheFolder(); got != step[2] || err != nil {
			t.Errorf("with %s: got %q, %v; want %q", step[0], got, err, step[2])
		}
	}
}

func TestVocabTxtIsFetchedOnlyWithoutTokenizerJSON(t *testing.T) {
	both := tinyModel()
	both["vocab.txt"] = []byte("[UNK]\n")
	h := newHub(t, both)
	h.wantModel(Options{}, tinyModel())
	h.wantRequests("GET vocab.txt")

	old := tinyModel()
	old["vocab.txt"] = both["vocab.txt"]
	delete(old, "tokenizer.json")
	newHub(t, old).wantModel(Options{}, old)
}
