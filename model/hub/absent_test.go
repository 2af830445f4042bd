package hub

import (
	"net/http"
	"os"
	"path"
	"strings"
	"sync/atomic"
	"testing"
)

const template = "chat_template.jinja"

// stray has the hub answer that many requests for the template with a 404, and perhaps an error code.
func (h *fakeHub) stray(times int32, code string) {
	var calls atomic.Int32
	h.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if r.PathValue("file") != template || calls.Add(1) > times {
			return false
		}
		refuse(w, http.StatusNotFound, code)
		return true
	})
}

func TestOneStray404DoesNotHideAFile(t *testing.T) {
	for _, unlisted := range []bool{false, true} {
		for _, code := range []string{"", "EntryNotFound"} { // which names no commit
			h := newHub(t, tinyModel())
			h.change(func() { h.unlisted = unlisted })
			h.stray(1, code)
			h.wantModel(Options{}, tinyModel())
		}
	}
}

func TestAListedFileIsNeverDoneWithout(t *testing.T) {
	h := newHub(t, tinyModel())
	h.stray(100, "")
	h.wantError(template, "lists the file")
}

func TestABare404IsNotRemembered(t *testing.T) {
	h := newHub(t, tinyModel())
	h.change(func() { h.mirror, h.unlisted = true, true })
	h.stray(100, "")
	_, err := h.resolve(Options{})
	must(t, err)
	if exists(h.repo.path(".no_exist")) {
		t.Error("recorded a file as absent without the hub's word")
	}
	h.intercept(nil)
	h.wantModel(Options{}, tinyModel())
}

func TestAFalseMarkIsMended(t *testing.T) {
	h := newHub(t, tinyModel())
	dir := h.wantModel(Options{}, tinyModel())
	must(t, os.Remove(path.Join(dir, template)))
	for _, file := range []string{template, "modules.json"} {
		h.plant(path.Join(".no_exist", first, file), nil) // as 0.1.0 marked them
	}

	t.Setenv("HF_HUB_OFFLINE", "1")
	if _, err := h.resolve(Options{}); err != nil || strings.Contains(h.log.String(), "WARN") {
		t.Errorf("offline: got %v, and the log %s", err, &h.log)
	}
	t.Setenv("HF_HUB_OFFLINE", "")
	h.wantModel(Options{}, tinyModel())
	if exists(h.repo.path(".no_exist", first, template)) {
		t.Error("Python would still take the template for absent")
	}
	h.took("")
	h.wantModel(Options{}, tinyModel())
	h.wantRequests("")
}

func TestCheckSeesTheFilesThatChangeAModel(t *testing.T) {
	fs := tinyModel()
	for _, name := range []string{"added_tokens.json", "adapter_config.json", "hf_quant_config.json", "custom_generate/generate.py"} {
		fs[name] = []byte(name)
	}
	newHub(t, fs).wantModel(Options{Check: func(dir string) error {
		for name := range fs {
			if exists(path.Join(dir, name)) == (name == weights) {
				t.Errorf("%s came at the wrong time", name)
			}
		}
		return nil
	}}, fs)
}

func TestAnAdapterAloneIsNamed(t *testing.T) {
	newHub(t, files{"adapter_config.json": []byte("{}")}).wantError("only an adapter (adapter_config.json)")
}
