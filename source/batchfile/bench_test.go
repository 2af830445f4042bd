package batchfile

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"lockstep/runner"
)

// BenchmarkMillionLines times each phase of a job of 1,000,000 chat requests.
func BenchmarkMillionLines(b *testing.B) {
	const lines = 1_000_000
	o := newJob(b)
	file, err := os.Create(o.Input)
	must(b, err)
	w := bufio.NewWriter(file)
	for i := range lines {
		_, _ = fmt.Fprintf(w, `{"custom_id":"request-%d","method":"POST","url":"/v1/chat/completions","body":{"model":"HuggingFaceTB/SmolLM2-135M-Instruct",`+
			`"messages":[{"role":"system","content":"You are a helpful assistant."},{"role":"user","content":"What is %[1]d plus one?"}],"max_tokens":64,"temperature":0.7}}`+"\n", i)
	}
	must(b, errors.Join(w.Flush(), file.Close()))
	body := []byte(`{"choices":[{"index":0,"message":{"role":"assistant","content":"` + strings.Repeat("word ", 50) + `"}}]}`)

	for b.Loop() {
		began := time.Now()
		lap := func(name string) {
			b.ReportMetric(time.Since(began).Seconds(), name)
			began = time.Now()
		}
		f := open(b, Options{Input: o.Input, Output: o.Output, Overwrite: true})
		subtasks, err := f.Fetch(b.Context(), 64)
		lap("s-first-fetch")
		for ; err == nil; subtasks, err = f.Fetch(b.Context(), 64) {
			results := make([]runner.Result, len(subtasks))
			for i, s := range subtasks {
				results[i] = runner.Result{ID: s.ID, Output: body}
			}
			must(b, f.Report(results))
		}
		wantError(b, err, io.EOF)
		lap("s-fetch-report")
		must(b, errors.Join(f.Finish(b.Context()), f.Close()))
		lap("s-finish")
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		b.ReportMetric(float64(memory.HeapSys)/lines, "peak-heap-B/line")
		must(b, open(b, o).Close())
		lap("s-resume")
	}
}

// BenchmarkOneAtATime is the cost of a task when each is fetched and reported alone, as a handler's may be.
func BenchmarkOneAtATime(b *testing.B) {
	o := newJob(b, slices.Repeat([]string{`{"x":1}`}, b.N)...)
	o.AnyObject = true
	f := open(b, o)
	b.ResetTimer()
	for {
		subtasks, err := f.Fetch(b.Context(), 1)
		if errors.Is(err, io.EOF) {
			return
		}
		must(b, err)
		must(b, f.Report([]runner.Result{{ID: subtasks[0].ID, Output: subtasks[0].Payload}}))
	}
}
