package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"lockstep/test/fixture"
	"lockstep/test/fixture/puppet"
)

func TestEachSubmittedLineNamesItsOwnInputs(t *testing.T) {
	dir := t.TempDir()
	line := func(name string) string { return fmt.Sprintf("{\"text\":%q}\n", dir+"/"+name) }
	for name, text := range map[string]string{
		"copy.yaml": "{name: copy, inputs: [text], stages: [{name: only, handler: copier, inputs: [text], outputs: [copy.txt]}]}",
		"a":         "first", "b": "second",
		"good": line("a") + line("b") + line("a"), "missing": line("a") + line("c"), "bare": line("a") + `{"text":7}`,
	} {
		fixture.Must(t, os.WriteFile(dir+"/"+name, []byte(text), 0o600))
	}
	s := startServer(t, "--pipeline", dir+"/copy.yaml", "--handler", puppet.Command(), "--capability", "copier").ready()
	submit := func(file string, flags ...string) []string {
		return append([]string{"task", "submit", "--pipeline", "copy", "--input-field", "text", "--key", "k", "-i", dir + "/" + file}, flags...)
	}
	start(t, nil, submit("missing")...).expect(2, `line 2: input "text"`, "no such file")
	start(t, nil, submit("bare")...).expect(2, `line 2: the field "text" must hold the path`)
	start(t, nil, submit("good", "--input", "text="+dir+"/a")...).expect(2, "either with --input or with --input-field")

	ids := s.output(0, submit("good")...)
	if again := s.output(0, submit("good")...); again != ids {
		t.Errorf("the same key gave the tasks %q, and then %q", ids, again)
	}
	for i, want := range []string{"first", "second", "first"} {
		task := "GET /v1/tasks/" + strings.Fields(ids)[i]
		s.await("the task to end", func() bool { return s.call(task, "").Get("ended").Exists() })
		if got := s.text(task+"/files/copy.txt", ""); got != want {
			t.Errorf("line %d had the input %q, want %q", i+1, got, want)
		}
	}
}
