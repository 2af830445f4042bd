package tuning

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
)

func TestParse(t *testing.T) {
	for list, want := range map[string][]Candidate{
		"none":                            {},
		"all":                             All,
		"shared-prefix, cublaslt":         {CuBLASLt, SharedPrefix},
		"all,no-cublaslt,no-half-batches": {WgmmaProduct, WgmmaAttention, SharedPrefix},
		"cublaslt,cublaslt,none":          {},
	} {
		if got, err := Parse(strings.Split(list, ",")); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q gives %v, %v; want %v", list, got, err, want)
		}
	}
	for _, word := range []string{"", "no-all", "cublas"} {
		if _, err := Parse([]string{word}); !strings.Contains(fmt.Sprint(err), "wgmma-product") {
			t.Errorf("%q gives %v, want an error that lists the candidates", word, err)
		}
	}
}

func TestALaterChoiceMustWinClearly(t *testing.T) {
	shape := Shape{Op: Product, Size: 64}
	for _, c := range []struct {
		first, second float64
		force         bool
		want          Candidate
	}{
		{0.99, 0.98, false, ""}, {0.9, 0.89, false, CuBLASLt}, {0.9, 0.8, false, WgmmaProduct}, {1.5, 0.96, false, WgmmaProduct}, {1.5, 2, true, CuBLASLt},
	} {
		table := NewTable([]Result{
			{Shape: shape, Choice: Choice{Candidate: CuBLASLt}, Seconds: c.first, Proven: 1},
			{Shape: shape, Choice: Choice{Candidate: WgmmaProduct}, Seconds: c.second, Proven: 1},
		}, c.force)
		if got := table.Choose(shape).Candidate; got != c.want || table.Uses(CuBLASLt) != (got == CuBLASLt) {
			t.Errorf("%+v chose %q", c, got)
		}
	}
}

func TestTrialsInChildren(t *testing.T) {
	line := func(r Result) string {
		text, _ := json.Marshal(r)
		return "echo '" + string(text) + "';"
	}
	right := Result{Shape: Shape{Op: Decode, Size: 256}, Choice: Choice{Candidate: SharedPrefix, Algorithm: [8]uint64{1<<64 - 1}}, Seconds: 1, Proven: 2}
	for name, c := range map[string]struct {
		script, warning string
		runs            int // for two equal requests
	}{
		"right":   {line(right), "", 1},
		"wrong":   {line(right) + line(Result{Mismatch: "row 3"}), "row 3", 1},
		"crash":   {line(right) + "echo illegal address >&2; kill -SEGV $$", "illegal address", 2},
		"hang":    {line(right) + "exec sleep 600", "did not end within", 2},
		"garbage": {"echo '{'", "read its results", 2},
	} {
		t.Run(name, func(t *testing.T) {
			var log strings.Builder
			dir := t.TempDir()
			trials := Trials{
				Command:  []string{"sh", "-c", `cat >>"$0"; ` + c.script, filepath.Join(dir, "requests")},
				Deadline: time.Minute, Cache: filepath.Join(dir, "cache"), Log: hclog.New(&hclog.LoggerOptions{Output: &log}),
			}
			if name == "hang" {
				trials.Deadline = 500 * time.Millisecond
			}
			for _, identity := range []string{"one GPU", "one GPU", "another"} {
				got := trials.Run(t.Context(), Request{Candidate: SharedPrefix, Identity: identity})
				if slices.Equal(got, []Result{right}) != (c.warning == "") || c.warning != "" && got != nil {
					t.Errorf("got %+v", got)
				}
			}
			if runs := strings.Count(log.String(), "trying a GPU candidate"); runs != c.runs+1 {
				t.Errorf("it ran %d times, want %d", runs, c.runs+1)
			}
			if requests, _ := os.ReadFile(filepath.Join(dir, "requests")); name != "hang" && !strings.Contains(string(requests), "another") {
				t.Errorf("the children read %q", requests)
			}
			if !strings.Contains(log.String(), c.warning) || strings.Contains(log.String(), "no-shared-prefix") != (c.warning != "") {
				t.Errorf("it logged %s", &log)
			}
		})
	}
}
