package e2e

import (
	"bytes"
	"crypto/sha256"
	endian "encoding/binary"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"lockstep/test/fixture"
)

// startHub serves a folder as the model acme/tiny. It returns a command's environment, and whether any weights have been asked for.
func startHub(t *testing.T, dir string) (env []string, weightsAsked *atomic.Bool) {
	weightsAsked = new(atomic.Bool)
	mux := http.NewServeMux()
	mux.HandleFunc("/acme/tiny/resolve/{revision}/{file...}", func(w http.ResponseWriter, r *http.Request) {
		data, err := os.ReadFile(filepath.Join(dir, r.PathValue("file")))
		if err != nil {
			http.NotFound(w, r)
			return
		}
		if r.Method == http.MethodGet && filepath.Ext(r.URL.Path) == ".safetensors" {
			var from, to uint64
			if _, err := fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &from, &to); err != nil || to >= 8+endian.LittleEndian.Uint64(data) {
				weightsAsked.Store(true)
			}
		}
		w.Header().Set("X-Repo-Commit", strings.Repeat("1", 40))
		w.Header().Set("Etag", fmt.Sprintf(`"%x"`, sha256.Sum256(data)))
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	home := t.TempDir()
	return []string{"HF_ENDPOINT=" + server.URL, "HF_HOME=" + home, "HF_HUB_CACHE=" + home, "HF_HUB_OFFLINE=", "HF_TOKEN="}, weightsAsked
}

// editTensors changes the header of the weights in dir.
func editTensors(t *testing.T, dir string, edit func(tensors map[string]any)) {
	path := filepath.Join(dir, "model.safetensors")
	data, err := os.ReadFile(path)
	fixture.Must(t, err)
	end := 8 + endian.LittleEndian.Uint64(data)
	var tensors map[string]any
	fixture.Must(t, json.Unmarshal(data[8:end], &tensors))
	edit(tensors)
	header, err := json.Marshal(tensors)
	fixture.Must(t, err)
	fixture.Must(t, os.WriteFile(path, slices.Concat(endian.LittleEndian.AppendUint64(nil, uint64(len(header))), header, data[end:]), 0o600))
}

func TestQuantizedModelsAreRefusedBeforeTheirWeightsArrive(t *testing.T) {
	const scale = "model.layers.0.mlp.down_proj.weight_scale"
	config := func(old, changed string) func(string) {
		return func(dir string) {
			path := filepath.Join(dir, "config.json")
			text, err := os.ReadFile(path)
			fixture.Must(t, err)
			fixture.Must(t, os.WriteFile(path, bytes.Replace(text, []byte(old), []byte(changed), 1), 0o600))
		}
	}
	header := func(edit func(map[string]any)) func(string) {
		return func(dir string) { editTensors(t, dir, edit) }
	}
	for _, c := range []struct {
		named string
		spoil func(dir string)
	}{
		{"bitsandbytes", config(`"compressed-tensors"`, `"bitsandbytes"`)},
		{"actorder", config(`"actorder":"weight"`, `"actorder":"group"`)},
		{scale, header(func(tensors map[string]any) {
			tensors["score.weight"] = tensors[scale] // a name that may be left unread
			delete(tensors, scale)
		})},
		{scale + "_2", header(func(tensors map[string]any) {
			tensors[scale+"_2"] = map[string]any{"dtype": "F32", "shape": []int{0}, "data_offsets": []int{0, 0}}
		})},
		{scale, header(func(tensors map[string]any) { slices.Reverse(tensors[scale].(map[string]any)["shape"].([]any)) })},
	} {
		j, _ := scoringJob(t, quantized(t, "ct-w4a16"))
		c.spoil(j.model)
		env, weightsAsked := startHub(t, j.model)
		for _, command := range [][]string{{"run", "--dry-run"}, {"run"}} {
			start(t, env, append(command, j.flags("--model", "acme/tiny")...)...).expect(2, c.named)
		}
		if weightsAsked.Load() {
			t.Errorf("%s: weights were asked for", c.named)
		}
	}
}

func TestQuantizedModelRunsFromTheHub(t *testing.T) {
	j, reference := scoringJob(t, quantized(t, "modelopt-nvfp4"))
	env, weightsAsked := startHub(t, j.model)
	run := append([]string{"run"}, j.flags("--model", "acme/tiny", "--dtype=float32", "--quantization=modelopt_fp4")...)
	start(t, env, append(run, "--dry-run")...).expect(0, "model checked", "quantization=")
	if weightsAsked.Load() {
		t.Error("a dry run asked for weights")
	}
	start(t, env, run...).expect(0)
	if worst := j.worstLogprob(reference); worst > 1e-4 || !weightsAsked.Load() {
		t.Errorf("a logprob is %.2g from Transformers', or the hub saw no request for the weights", worst)
	}
}
