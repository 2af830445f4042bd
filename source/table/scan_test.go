package table

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"lockstep/runner"
	"lockstep/source/batchfile"
	"lockstep/test/fixture"
	"lockstep/text/openai"
)

// BenchmarkOpen times what a job does for each row before its first result.
func BenchmarkOpen(b *testing.B) {
	dir := b.TempDir()
	var rows strings.Builder
	rows.WriteString("id,text\n")
	for i := range b.N {
		fmt.Fprintf(&rows, "%d,What is %d plus one?\n", i, i)
	}
	o := Options{Inputs: []string{filepath.Join(dir, "in.csv")}, Template: filepath.Join(dir, "t.jinja")}
	fixture.Must(b, os.WriteFile(o.Inputs[0], []byte(rows.String()), 0o600))
	fixture.Must(b, os.WriteFile(o.Template, []byte("Answer with a number. {{ text }}"), 0o600))
	files := batchfile.Options{Output: filepath.Join(dir, "out.csv"), Log: hclog.NewNullLogger()}
	files.Store = StorePath(files.Output)
	b.ReportAllocs()
	b.ResetTimer()
	job, err := Prepare(b.Context(), o, files, &Defaults{})
	fixture.Must(b, err)
	f, err := job.Open(b.Context(), runner.Task{URL: openai.ChatURL}, files, nil)
	fixture.Must(b, err)
	fixture.Must(b, f.Close())
}
