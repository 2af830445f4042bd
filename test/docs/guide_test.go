//go:build real

package docs

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"lockstep/test/fixture"
)

const (
	// guideAddress is where the guide's servers listen. The test puts a free port in its place, and changes nothing else.
	guideAddress = "127.0.0.1:8000"
	// endOfBlock is printed after each block of commands, to tell their outputs apart.
	endOfBlock = "=== end of block ==="
	// patience bounds a page, with its downloads. It is not a measure of speed.
	patience = 10 * time.Minute
)

// TestRealGuide follows each page of the guide in one shell, in a new folder that has what a release archive has.
// docs/dev/testing.md#the-guide says what each kind of block means.
func TestRealGuide(t *testing.T) {
	python := os.Getenv("LOCKSTEP_TEST_PYTHON")
	if python == "" {
		t.Fatal("LOCKSTEP_TEST_PYTHON is not set; run scripts/test-guide")
	}
	bin := t.TempDir()
	if out, err := exec.Command("go", "build", "-o", bin, "lockstep/cmd/lockstep").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	searchPath := strings.Join([]string{bin, overlay(t, python), os.Getenv("PATH")}, ":")

	paths, err := filepath.Glob(filepath.Join(fixture.Root(), "docs", "*.md"))
	fixture.Must(t, err)
	if len(paths) == 0 {
		t.Fatal("the guide has no pages")
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			steps := stepsOf(t, readPage(t, path))
			outputs := strings.Split(runSteps(t, steps, searchPath), endOfBlock+"\n")
			if len(outputs) != len(steps)+1 {
				last := len(outputs) - 1
				t.Fatalf("the block at line %d failed:\n%s\n%s", steps[last].line, steps[last].commands, outputs[last])
			}
			for i, step := range steps {
				if !outputPattern(step.prints).MatchString(outputs[i]) {
					t.Errorf("the block at line %d should print\n%s\nbut printed\n%s", step.line, step.prints, outputs[i])
				}
			}
		})
	}
}

// overlay makes a Python environment that has the packages of another, and returns its bin folder.
// What the guide installs then goes away with the test.
func overlay(t *testing.T, python string) string {
	t.Helper()
	const create = `
import pathlib, sys, sysconfig, venv
venv.create(sys.argv[1], symlinks=True)
packages = sysconfig.get_path("purelib", vars={"base": sys.argv[1]})
pathlib.Path(packages, "base.pth").write_text(sysconfig.get_path("purelib"))
`
	root := t.TempDir()
	if out, err := exec.Command(python, "-c", create, root).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return filepath.Join(root, "bin")
}

// A step is something that the page has its reader do, and what it says that they will see.
type step struct {
	line     int
	commands string
	prints   string
}

// stepsOf refuses code that it would otherwise pass over unnoticed.
func stepsOf(t *testing.T, p page) []step {
	t.Helper()
	for _, line := range p.prose {
		if strings.HasPrefix(line, "    ") {
			t.Errorf("indented code is not run; put it in a fence: %s", line)
		}
	}
	var steps []step
	canPrint := false // whether the block before this one was run
	for _, b := range p.blocks {
		firstLine, _, _ := strings.Cut(b.text, "\n")
		comment, commented := strings.CutPrefix(firstLine, "# ")
		runs := b.language == "sh" && !strings.HasPrefix(comment, "Needs ")
		switch {
		case runs:
			steps = append(steps, step{line: b.line, commands: b.text})
		case b.language == "python" && commented && strings.HasSuffix(comment, ".py"):
			save := fmt.Sprintf("cat > %s <<'END_OF_FILE'\n%sEND_OF_FILE\n", comment, b.text)
			steps = append(steps, step{line: b.line, commands: save})
		case b.language == "text" && canPrint:
			steps[len(steps)-1].prints = b.text
		case b.language != "sh" && b.language != "diff":
			t.Errorf("the block at line %d is not a command, a named Python file, a command's output or a diff", b.line)
		}
		canPrint = runs
	}
	if len(steps) == 0 {
		t.Fatal("the page has no commands to run")
	}
	return steps
}

// outputPattern matches an output that has these whole lines in this order, perhaps among others. "..." stands for any text.
func outputPattern(lines string) *regexp.Regexp {
	var patterns []string
	for line := range strings.Lines(lines) {
		quoted := regexp.QuoteMeta(strings.TrimSuffix(line, "\n"))
		patterns = append(patterns, "^"+strings.ReplaceAll(quoted, `\.\.\.`, ".*")+"$")
	}
	return regexp.MustCompile("(?m)" + strings.Join(patterns, "(?s:.*)"))
}

// runSteps returns what the steps printed on both streams. The shell stops at the first command that fails.
func runSteps(t *testing.T, steps []step, searchPath string) string {
	t.Helper()
	var script strings.Builder
	for _, step := range steps {
		fmt.Fprintf(&script, "%secho '%s'\n", step.commands, endOfBlock)
	}
	work, private := t.TempDir(), t.TempDir()
	for _, folder := range []string{"examples", "python"} {
		fixture.Must(t, os.CopyFS(filepath.Join(work, folder), os.DirFS(filepath.Join(fixture.Root(), folder))))
	}
	// A file and not a pipe, which a server left running by a failed page would hold open.
	log, err := os.Create(filepath.Join(private, "log"))
	fixture.Must(t, err)
	defer log.Close()

	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	shell := exec.CommandContext(ctx, "bash", "-euo", "pipefail", "-c", strings.ReplaceAll(script.String(), guideAddress, freeAddress(t)))
	shell.Dir = work
	shell.Stdout = log
	shell.Stderr = log
	shell.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	// Only the caches are shared with the user who runs the test.
	shell.Env = append(os.Environ(), "PATH="+searchPath,
		"XDG_CONFIG_HOME="+filepath.Join(private, "config"), "XDG_STATE_HOME="+filepath.Join(private, "state"))
	fixture.Must(t, shell.Start())
	if err := shell.Wait(); err != nil {
		t.Errorf("the shell ended with: %v", err)
		_ = syscall.Kill(-shell.Process.Pid, syscall.SIGKILL) // the group is empty unless a server was running
	}
	output, err := os.ReadFile(log.Name())
	fixture.Must(t, err)
	return string(output)
}

func freeAddress(t *testing.T) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	fixture.Must(t, err)
	defer listener.Close()
	return listener.Addr().String()
}
