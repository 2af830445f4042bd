package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"lockstep/test/fixture"
	"lockstep/test/fixture/puppet"
)

func putText(t *testing.T, path, text string) {
	t.Helper()
	fixture.Must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	fixture.Must(t, os.WriteFile(path, []byte(text), 0o600))
}

func TestHandlerOutputsNeverCostAUserAFile(t *testing.T) {
	photos := t.TempDir()
	original, output := photos+"/cat/original.png", photos+"/cat/large.png"
	putText(t, original, "mine")
	putText(t, photos+"/a.png", "pixels")
	line := func(path string) string { return fmt.Sprintf(`{"custom_id":"cat","text":%q}`, path) }
	flags := []string{"--handler-input", "text", "--handler-output", "large.png", "--output-dir", photos}
	j := handlerJob(t, `{"custom_id":"first","text":"/dev/null"}`, line(original))
	j.handle(puppet.Command(), flags...).expect(2, "original.png", "choose another --output-dir")

	j.write([]byte(line(photos + "/a.png")))
	putText(t, output, "mine too")
	j.handle(puppet.Command(), flags...).expect(2, "large.png", "in the way")
	if exists(photos+"/first") || exists(j.out) || readText(t, output) != "mine too" {
		t.Fatal("a refused job has done some work")
	}

	// A job may replace its own files, even when its output is gone.
	fixture.Must(t, os.Remove(output))
	fixture.Must(t, os.Chmod(j.in, 0o600))
	for range 2 {
		j.handle(puppet.Command(), flags...).expect(0)
		fixture.Must(t, os.Remove(j.out))
	}
	if readText(t, original) != "mine" || readText(t, output) != "pixels" || exists(photos+"/.replaced") {
		t.Errorf("the original is %q, and the output %q", readText(t, original), readText(t, output))
	}
}

func TestStreamedJobsKeepEachOthersFiles(t *testing.T) {
	j, another, dir := handlerJob(t, `{}`), handlerJob(t, `{}`), t.TempDir()
	j.out, another.out = "-", "-"
	for _, name := range []string{"small", "large", "small"} {
		j.handle(puppet.Command(), "--handler-output", name, "--output-dir", dir).expect(0)
	}
	if !exists(dir+"/1/small") || !exists(dir+"/1/large") || exists(dir+"/.replaced") {
		t.Error("a job has taken another's file for its own, or its own for another's")
	}
	another.handle(puppet.Command(), "--handler-output", "small", "--output-dir", dir).expect(2, "in the way")
}

func TestHandlerFilesOfAPrivateInputArePrivate(t *testing.T) {
	j := handlerJob(t, `{}`)
	fixture.Must(t, os.Chmod(j.in, 0o600))
	j.handle(puppet.Command(), "--handler-output", "x").expect(0)
	if info, err := os.Stat(j.out + ".files"); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the folder is %v, %v", info, err)
	}
}

func TestHandlerIsNotResumedWithAnEditedModule(t *testing.T) {
	module := filepath.Join(t.TempDir(), "module")
	putText(t, module, "first")
	command := fmt.Sprintf(`echo '{"type":"ready"}' >&4; while read -r line <&3; do case $line in *stop*) exit;; esac
printf '{"type":"modules","files":{"%%s":"%%.64s"}}\n{"type":"done"}\n' '%[1]s' "$(sha256sum <'%[1]s')" >&4; done`, module)
	j := handlerJob(t, `{}`)
	j.handle(command).expect(0)
	j.handle(command).expect(0, "1 kept")
	putText(t, module, "second")
	j.handle(command).expect(2, "has changed")
	j.handle(command, "--overwrite").expect(0)

	// An unfinished job notices too. Once the user has vouched for the edit and the job has gone on, it stands.
	j.write([]byte("{}\n" + `{"do":"stop"}`))
	j.handle(command, "--handler-max-crashes=1").expect(1)
	putText(t, module, "third")
	j.write([]byte("{}\n{}"))
	log := j.handle(command).expect(2, "has changed").log()
	j.handle(command, strings.Fields(regexp.MustCompile(`--handler-version \w+`).FindString(log))...).expect(0, "1 kept")
	j.handle(command).expect(0, "2 kept")
	putText(t, module, "fourth")
	j.handle(command).expect(2, "has changed")
	j.results()
}
