package lightx2v

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// grow makes a random object at a place, and lists its leaves.
func grow(r *rand.Rand, place string, depth int, leaves *[]string) any {
	switch kind := r.IntN(6); {
	case kind == 0 && depth > 0:
		object := map[string]any{}
		for _, key := range []string{"a", `NaN "é"`, "b-0"}[:r.IntN(4)] {
			object[key] = grow(r, place+"-"+key, depth-1, leaves)
		}
		return object
	case kind <= 2 && depth > 0:
		list := make([]any, r.IntN(4))
		for i := range list {
			list[i] = grow(r, fmt.Sprint(place, "-", i), depth-1, leaves)
		}
		return list
	case kind == 3:
		*leaves = append(*leaves, place+[]string{".pt", ".png"}[r.IntN(2)])
		return (*leaves)[len(*leaves)-1]
	}
	return []any{nil, 1.5, "other-" + place + ".pt", place + "-0.pt", place + ".jpg"}[r.IntN(5)]
}

func TestLeavesAreTheStringsThatTheirPlacesImply(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		var want []string
		text, err := json.Marshal(grow(r, "task-out", 4, &want))
		fixture.Must(t, err)
		text = []byte(strings.ReplaceAll(string(text), "1.5", "-Infinity"))
		if slices.Sort(want); !slices.Equal(leaves(text, "task-out"), want) {
			t.Fatalf("%s has the leaves %q, want %q", text, leaves(text, "task-out"), want)
		}
	}
}

func TestALeafStaysBesideItsObject(t *testing.T) {
	object := filepath.Join(t.TempDir(), "o")
	fixture.Must(t, os.WriteFile(object, []byte(`{"/../../x": "o-/../../x.pt"}`), 0o600))
	err := moveLeaves(t.Context(), "o", object, func(_ context.Context, key, _ string) error { return fmt.Errorf("moved %s", key) })
	if err == nil || !strings.Contains(err.Error(), "not beside it") {
		t.Fatal(err)
	}
}

func TestAListOfImagesIsAFolderThatHoldsThem(t *testing.T) {
	s := subtask{
		ticket: ticket{Task: "t"},
		Inputs: map[string]string{"input_image": "t-input_image.png", "input_image/input_image_1": "t-input_image/input_image_1.png"},
		Params: []byte(`{"extra_inputs": {"input_image": ["input_image/input_image_1", "input_image/input_image_2"]}}`),
	}
	s.resolveFiles()
	want := map[string]string{
		"input_image":               "t-input_image",
		"input_image/input_image_1": "t-input_image/input_image_1.png",
		"input_image/input_image_2": "t-input_image/input_image_2.png",
	}
	if !maps.Equal(s.Inputs, want) {
		t.Errorf("the inputs are %v, want %v", s.Inputs, want)
	}
}

func TestOnlyAnObjectWithLeavesIsReadWhole(t *testing.T) {
	path := filepath.Join(t.TempDir(), "o")
	read := func(text string, size int64) ([]byte, error) {
		fixture.Must(t, os.WriteFile(path, []byte(text), 0o600))
		fixture.Must(t, os.Truncate(path, max(size, int64(len(text)))))
		return readIfObject(path, "o")
	}
	for spaces := 64<<10 - 12; spaces < 64<<10; spaces++ { // the name lies across the end of a buffer
		text := "[" + strings.Repeat(" ", spaces) + `"o-0.pt"]`
		if got, err := read(text, 0); err != nil || string(got) != text {
			t.Fatalf("after %d spaces, read %d bytes: %v", spaces, len(got), err)
		}
	}
	if got, err := read(`["another.pt"]`, mostObjectBytes+1); got != nil || err != nil {
		t.Errorf("read %d bytes of a large file with no leaves: %v", len(got), err)
	}
	if _, err := read(`["o-0.pt"]`, mostObjectBytes+1); err == nil || !strings.Contains(err.Error(), "over 64 MiB") {
		t.Errorf("a large object gave %v", err)
	}
}

func TestAReplyWithTooManySubtasksIsRefused(t *testing.T) {
	var list subtaskList
	if err := json.Unmarshal([]byte("["+strings.Repeat("{},", mostSubtasks)+"{}]"), &list); err == nil || len(list) > mostSubtasks {
		t.Errorf("read %d subtasks: %v", len(list), err)
	}
}

func FuzzParamsNameOnlyTheTasksOwnFiles(f *testing.F) {
	f.Add(`{"extra_inputs": {"audio": ["audio/a.wav", "audio/../other-audio", "x", "audio/"]}, "out": {"type": "stream"}}`)
	f.Add(`{"a": [NaN, "t-a-1.pt"]}`)
	f.Fuzz(func(t *testing.T, params string) {
		s := subtask{ticket: ticket{Task: "t"}, Inputs: map[string]string{"audio": "t-audio"}, Params: []byte(params)}
		s.resolveFiles()
		for _, key := range s.Inputs {
			if !strings.HasPrefix(filepath.Clean(key)+"/", "t-audio/") {
				t.Fatalf("it reads %q", key)
			}
		}
		for _, leaf := range leaves([]byte(params), "t") {
			if !strings.HasPrefix(leaf, "t") {
				t.Fatalf("it has the leaf %q", leaf)
			}
		}
	})
}

func TestAReplyOnItsWayOutlivesTheEndOfAPoll(t *testing.T) {
	for range 20 { // a machine may be too slow for the wait, but not every time
		ctx, cancel := context.WithCancel(t.Context())
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			cancel()
			<-r.Context().Done()
			fmt.Fprint(w, `{"subtasks": [{"task_id": "late"}]}`)
		}))
		got, _ := newAPI(&Feed{Server: server.URL, PollSeconds: 300}, "w").fetch(ctx, 1)
		cancel()
		if server.Close(); len(got) == 1 && got[0].Task == "late" {
			return
		}
	}
	t.Fatal("the subtask was lost")
}
