package handler

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// tree is the texts of files, by path.
type tree map[string]string

func (files tree) write(t *testing.T, dir string) {
	t.Helper()
	for name, text := range files {
		fixture.Must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o777))
		fixture.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o666))
	}
}

// expect checks all that dir holds but manifests. It shortens a path that was set aside to .replaced/NAME.
func (files tree) expect(t *testing.T, dir string) {
	t.Helper()
	got := tree{}
	fixture.Must(t, visitTree(dir, ".", func(name string, info fs.FileInfo) error {
		if info.IsDir() || info.Name() == manifestName {
			return nil
		}
		text, err := os.ReadFile(filepath.Join(dir, name))
		if strings.HasPrefix(name, asideName) {
			name = asideName + "/" + info.Name()
		}
		got[name] = string(text)
		return err
	}))
	if !maps.Equal(got, files) {
		t.Errorf("the folder holds %q\nwant %q", got, files)
	}
}

// answer has the subtask "cat" write those files.
func answer(t *testing.T, f Files, written tree) error {
	t.Helper()
	d, failure := f.assign(&subtask{ID: "cat", Params: []byte("{}")})
	if failure != nil {
		t.Fatal(failure)
	}
	written.write(t, d.draft)
	if failure = d.keep(); failure != nil {
		d.discard()
		return failure
	}
	return nil
}

func TestOnlyTheJobsOwnFilesAreRemoved(t *testing.T) {
	for name, c := range map[string]struct {
		earlier     tree // that this job wrote
		found, want tree // found came afterwards
		fails       bool
	}{
		"its own are replaced": {earlier: tree{"out": "old", "stale/part": "old"}, want: tree{"cat/out": "new", "cat/extra": "new"}},
		"a user's stay": {
			found: tree{"cat/original.png": "mine"},
			want:  tree{"cat/original.png": "mine", "cat/out": "new", "cat/extra": "new"},
		},
		"a user's stay among its own": {
			earlier: tree{"out": "old", "stale/part": "old"}, found: tree{"cat/stale/notes": "mine"},
			want: tree{"cat/stale/notes": "mine", "cat/out": "new", "cat/extra": "new"},
		},
		"an edited output is set aside": {
			earlier: tree{"out": "old"}, found: tree{"cat/out": "retouched"},
			want: tree{".replaced/out": "retouched", "cat/out": "new", "cat/extra": "new"},
		},
		"what 0.1.0 left is set aside": {
			found: tree{"cat/out": "old", ".partial-cat/half": "old"},
			want:  tree{".replaced/out": "old", ".replaced/half": "old", "cat/out": "new", "cat/extra": "new"},
		},
		"a user's file has an undeclared output's name": {found: tree{"cat/extra": "mine"}, want: tree{"cat/extra": "mine"}, fails: true},
		"a user's file has the folder's name":           {found: tree{"cat": "mine"}, want: tree{"cat": "mine"}, fails: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := Files{Outputs: []string{"out"}, Dir: t.TempDir(), Job: "job"}
			if c.earlier != nil {
				fixture.Must(t, answer(t, f, c.earlier))
			}
			c.found.write(t, f.Dir)
			if failure := answer(t, f, tree{"out": "new", "extra": "new"}); (failure != nil) != c.fails {
				t.Errorf("the failure is %v", failure)
			}
			c.want.expect(t, f.Dir)
		})
	}
}

func TestAnotherJobsFilesStay(t *testing.T) {
	dir := t.TempDir()
	first := Files{Outputs: []string{"small"}, Dir: dir, Job: "first"}
	fixture.Must(t, answer(t, first, tree{"small": "1"}))
	fixture.Must(t, answer(t, Files{Outputs: []string{"large"}, Dir: dir, Job: "second"}, tree{"large": "2"}))
	tree{"cat/small": "1", "cat/large": "2"}.expect(t, dir)
	fixture.Must(t, answer(t, first, tree{"small": "3"}))
	tree{"cat/small": "3", "cat/large": "2"}.expect(t, dir)
	if err := NewSurvey(Files{Outputs: []string{"large"}, Dir: dir, Job: "third"}, false).Vet("cat", nil); err == nil {
		t.Error("a third job may replace the second's output")
	}
}

// A user may have deleted the other output, or a kill may have come while they were set aside.
func TestAnOldFolderThatLacksAnOutputIsResumed(t *testing.T) {
	f := Files{Outputs: []string{"latents", "video"}, Dir: t.TempDir(), Job: "job"}
	tree{"cat/video": "old"}.write(t, f.Dir)
	fixture.Must(t, NewSurvey(f, true).Vet("cat", nil))
	fixture.Must(t, answer(t, f, tree{"latents": "new", "video": "new"}))
	tree{".replaced/video": "old", "cat/latents": "new", "cat/video": "new"}.expect(t, f.Dir)
}

func TestADraftIsKnownUntilItsLastFileHasMoved(t *testing.T) {
	f := Files{Outputs: []string{"out"}, Dir: t.TempDir(), Job: "job"}
	tree{"cat/out/mine": ""}.write(t, f.Dir)
	d := f.folder("cat")
	fixture.Must(t, d.begin(nil))
	tree{"out": ""}.write(t, d.draft)
	fixture.Must(t, d.seal())
	if d.merge([]string{"out"}) == nil || d.draftIsUnknown() {
		t.Error("a move that stops half way must leave a draft that the job may remove")
	}
}

func TestSurvey(t *testing.T) {
	t.Chdir(t.TempDir())
	tree{
		"photos/cat/original.png": "", "photos/dog/out": "", "photos/file": "", "photos/.partial-bird/notes": "", "photos/inputs/a.png": "", "a.png": "",
	}.write(t, ".")
	fixture.Must(t, os.Symlink("photos/cat/original.png", "link.png"))
	dir, err := filepath.Abs("photos")
	fixture.Must(t, err)
	for _, c := range []struct {
		lines   string // each is id:input
		resumed bool
		want    string
	}{
		{"cat:photos/cat/original.png", true, "lies in"},
		{"cat:link.png", false, "lies in"},
		{"cat:a.png new:photos/cat/original.png", false, "lies in"},
		{"new:photos/cat/original.png cat:a.png", false, "lies in"},
		{"bird:photos/.partial-bird/notes", true, "lies in"},
		{"dog:a.png", false, "in the way"},
		{"bird:a.png", false, "in the way"},
		{"file:a.png", true, "in the way"},
		{"dog:a.png bird:a.png", true, ""},
		{"cat:photos/inputs/a.png new:missing", false, ""},
	} {
		s := NewSurvey(Files{Inputs: []string{"image"}, Outputs: []string{"out"}, Dir: dir, Job: "job"}, c.resumed)
		var err error
		for line := range strings.FieldsSeq(c.lines) {
			if id, input, _ := strings.Cut(line, ":"); err == nil {
				err = s.Vet(id, fmt.Appendf(nil, `{"image":%q}`, input))
			}
		}
		if (err == nil) != (c.want == "") || !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%+v gave %v", c, err)
		}
	}
}

func TestOutputsAreNoMoreOpenThanAnyInput(t *testing.T) {
	for _, c := range []struct{ lines, image, closed fs.FileMode }{{0o600, 0o644, 0o077}, {0o644, 0o600, 0o077}, {0o640, 0o644, 0o027}, {0o644, 0o644, 0o022}} {
		t.Chdir(t.TempDir())
		tree{"lines": "", "image": ""}.write(t, ".")
		fixture.Must(t, os.Chmod("lines", c.lines))
		fixture.Must(t, os.Chmod("image", c.image))
		d, _ := Files{Inputs: []string{"image"}, Outputs: []string{"out"}, Dir: "files", Source: "lines"}.assign(&subtask{ID: "cat", Params: []byte(`{"image":"image"}`)})
		tree{"out": "", "parts/0": ""}.write(t, d.draft)
		fixture.Must(t, os.Chmod(d.draft+"/out", 0o666))
		if failure := d.keep(); failure != nil {
			t.Fatal(failure)
		}
		fixture.Must(t, visitTree(d.final, ".", func(name string, info fs.FileInfo) error {
			if info.Mode()&c.closed != 0 || name == "out" && info.Mode() != 0o666&^c.closed {
				t.Errorf("with inputs of %v and %v, %s is %v", c.lines, c.image, name, info.Mode())
			}
			return nil
		}))
	}
}

func TestModules(t *testing.T) {
	t.Chdir(t.TempDir())
	m := &Modules{Path: "record", Scripts: []string{"main.py"}, Version: "v"}
	load := func(name, text string) error {
		tree{name: text}.write(t, ".")
		path, err := filepath.Abs(name)
		fixture.Must(t, err)
		return m.add(map[string]string{path: fmt.Sprintf("%x", sha256.Sum256([]byte(text)))})
	}
	fixture.Must(t, load("main.py", "a"))
	tree{"main.py": "a"}.expect(t, ".")
	fixture.Must(t, load("early.py", "a"))
	first, err := os.ReadFile(m.Path)
	fixture.Must(t, err)

	// Wherever a crash has cut the record, a later module still counts.
	for cut := range len(first) + 1 {
		fixture.Must(t, os.WriteFile(m.Path, first[:cut], 0o600))
		fixture.Must(t, load("late.py", "a"))
		fixture.Must(t, m.Check())
		tree{"late.py": "b"}.write(t, ".")
		if err := m.Check(); err == nil || !strings.Contains(err.Error(), `"late.py" has changed`) {
			t.Fatalf("cut at %d: %v", cut, err)
		}
	}
	if load("late.py", "b") == nil {
		t.Error("a restarted copy may run other code")
	}

	// The record outlasts a finished output, until an attempt keeps no answer.
	summary, err := m.Summary()
	fixture.Must(t, err)
	fixture.Must(t, os.Remove(m.Path))
	m.Recall(summary)
	fixture.Must(t, m.Begin(true))
	if m.Check() == nil {
		t.Errorf("the edit is forgotten after %s", summary)
	}
	fixture.Must(t, m.Begin(false))
	fixture.Must(t, m.Check())
}

func TestAnEditIsNoticedFromAnotherFolder(t *testing.T) {
	project, err := filepath.EvalSymlinks(t.TempDir())
	fixture.Must(t, err)
	tree{"main.py": "", "util.py": "a"}.write(t, project)
	m := &Modules{Path: project + "/record", Scripts: []string{project + "/main.py"}}
	t.Chdir(project)
	fixture.Must(t, m.add(map[string]string{project + "/util.py": fmt.Sprintf("%x", sha256.Sum256([]byte("a")))}))
	t.Chdir(t.TempDir())
	fixture.Must(t, m.Check())
	tree{"util.py": "b"}.write(t, project)
	if m.Check() == nil {
		t.Error("the edit passes")
	}
}

func TestLargeProgressIsNotPassedOn(t *testing.T) {
	m, err := parse([]byte(`{"type":"progress","progress":{"a":"`+strings.Repeat("x", mostProgressBytes)+`"}}`), 1)
	if want := `{"error":"the progress is over 64 KiB"}`; err != nil || string(m.Progress) != want {
		t.Errorf("got %.100s, %v", m.Progress, err)
	}
}
