package hub

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"lockstep/model/checkpoint"
)

// safetensors is a file with one tensor of noise.
func safetensors(tensor string) []byte {
	data := noise(tensor[0])
	header := fmt.Sprintf(`{%q: {"dtype": "U8", "shape": [%d], "data_offsets": [0, %[2]d]}}`, tensor, len(data))
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), data)
}

func singleModel() files {
	fs := tinyModel()
	fs[weights] = safetensors("x")
	return fs
}

func shardedModel() files {
	fs := tinyModel()
	delete(fs, weights)
	fs[index] = []byte(`{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}`)
	fs["a.safetensors"], fs["b.safetensors"] = safetensors("x"), safetensors("y")
	return fs
}

var errScale = errors.New("a scale is missing")

// refusing is options that refuse every model by its headers, and name its tensors.
var refusing = Options{CheckHeaders: func(_ string, headers *checkpoint.Checkpoint) error {
	return fmt.Errorf("%w among %v", errScale, headers.Names())
}}

var accepting = Options{CheckHeaders: func(string, *checkpoint.Checkpoint) error { return nil }}

// wantOnlyHeaders checks that no request since the last look has asked for a byte of a tensor.
func (h *fakeHub) wantOnlyHeaders(fs files) {
	h.t.Helper()
	for _, request := range h.took("GET") {
		file := strings.Fields(request)[1]
		if !strings.HasSuffix(file, ".safetensors") {
			continue
		}
		var from, to uint64
		_, err := fmt.Sscanf(request, "GET "+file+" bytes=%d-%d", &from, &to)
		if err != nil || to >= 8+binary.LittleEndian.Uint64(fs[file]) {
			h.t.Errorf("%q asks for weights", request)
		}
	}
}

func TestHeadersAreCheckedBeforeTheWeights(t *testing.T) {
	for tensors, fs := range map[string]files{"[x]": singleModel(), "[x y]": shardedModel()} {
		for _, mirror := range []bool{false, true} {
			h := newHub(t, fs)
			h.change(func() { h.mirror = mirror })
			_, err := h.resolve(refusing)
			wantError(t, err, model, errScale.Error()+" among "+tensors)
			h.wantOnlyHeaders(fs)

			h.wantModel(accepting, fs)
			h.took("")
			h.wantModel(refusing, fs) // the weights are there, and whoever opens them checks them
			h.wantRequests("")
		}
	}
}

func TestAnIndexThatTheHeadersBelieIsRefused(t *testing.T) {
	fs := shardedModel()
	fs["b.safetensors"] = safetensors("z")
	h := newHub(t, fs)
	_, err := h.resolve(accepting)
	wantError(t, err, "lacks tensor y")
	h.wantOnlyHeaders(fs)
}

func TestHeadersCostNoSecondLookAtAFile(t *testing.T) {
	h := newHub(t, singleModel())
	h.wantModel(accepting, singleModel())
	h.wantRequests("HEAD "+weights, "HEAD "+weights)
}

func TestACachedShardGivesItsOwnHeader(t *testing.T) {
	fs := shardedModel()
	h := newHub(t, fs)
	h.wantModel(Options{}, fs)
	must(t, os.Remove(h.repo.path("blobs", etagOf("b.safetensors", fs["b.safetensors"]))))
	h.took("")
	_, err := h.resolve(refusing)
	wantError(t, err, "[x y]")
	h.wantRequests("GET a.safetensors")
}

func TestHeadersAreFetchedSideBySide(t *testing.T) {
	h := newHub(t, shardedModel())
	var asked sync.Map
	var both sync.WaitGroup
	both.Add(2)
	h.intercept(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Header.Get("Range") != "" {
			if _, again := asked.LoadOrStore(r.PathValue("file"), true); !again {
				both.Done()
			}
			both.Wait()
		}
		return false
	})
	_, err := h.resolve(refusing)
	wantError(t, err, "[x y]")
}

func TestHeadersFromAServerThatIgnoresRanges(t *testing.T) {
	fs := singleModel()
	h := newHub(t, fs)
	h.onContent(weights, func(w http.ResponseWriter, r *http.Request) bool {
		// The last of the weights never comes, so the client must hang up.
		_, _ = w.Write(fs[weights][:len(fs[weights])/2])
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
		return true
	})
	_, err := h.resolve(refusing)
	wantError(t, err, "[x]")
}

func TestHeadersAreAskedForAgain(t *testing.T) {
	h := newHub(t, singleModel())
	t.Setenv("HF_TOKEN", secret)
	var requests atomic.Int32
	h.onContent(weights, func(w http.ResponseWriter, r *http.Request) bool {
		if r.Header.Get("Authorization") != "" {
			t.Error("the store got the token")
		}
		switch requests.Add(1) {
		case 1:
			w.WriteHeader(http.StatusBadGateway)
		case 3:
			_, _ = w.Write([]byte("short"))
		default:
			return false
		}
		return true
	})
	_, err := h.resolve(refusing)
	wantError(t, err, "[x]")
}

func TestSpoiltRangesDoNotStopADownload(t *testing.T) {
	for _, spoil := range []func(http.ResponseWriter){
		func(w http.ResponseWriter) { w.WriteHeader(http.StatusRequestedRangeNotSatisfiable) },
		func(w http.ResponseWriter) { w.WriteHeader(http.StatusPartialContent) },
		func(w http.ResponseWriter) { _, _ = w.Write(noise(9)) },
	} {
		h := newHub(t, singleModel())
		h.onContent(weights, func(w http.ResponseWriter, r *http.Request) bool {
			if r.Header.Get("Range") == "" {
				return false
			}
			spoil(w)
			return true
		})
		h.wantModel(refusing, singleModel())
		if log := h.log.String(); !strings.Contains(log, "cannot check the model's tensors") {
			t.Errorf("log = %q", log)
		}
	}
}

func TestNoWeights(t *testing.T) {
	fs := shardedModel()
	h := newHub(t, fs)
	checked := false
	_, err := h.resolve(Options{NoWeights: true, CheckHeaders: func(string, *checkpoint.Checkpoint) error {
		checked = true
		return nil
	}})
	must(t, err)
	h.wantOnlyHeaders(fs)
	if !checked || exists(h.repo.path("refs", "main")) {
		t.Error("the headers were not checked, or the ref names a snapshot without weights")
	}
	h.wantModel(Options{}, fs)
}
