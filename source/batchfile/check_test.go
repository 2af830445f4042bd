package batchfile

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"lockstep/internal/permanent"
)

func TestCheck(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, name := range []string{"in", "o.partial/deep/in", "q.partial", "r.lease/in"} {
		write(t, name, jsonl(requests("a")))
	}
	must(t, os.Link("in", "hard"))
	must(t, syscall.Mkfifo("fifo", 0o600))
	for link, target := range map[string]string{
		"soft": "in", "here": ".", "inside": "o.partial/deep/in", "o.partial/outside": "../in",
		"to-o": "o", "loop": "loop", "dangling": "nowhere/out",
	} {
		must(t, os.Symlink(target, link))
	}
	must(t, Check(Options{Input: "soft", Output: "here/to-o"}))

	for _, tc := range []struct{ in, out, says string }{
		{"", "out", "-i"},
		{"missing", "out", "no such file"},
		{"-", "out", "standard input"},
		{"/dev/stdin", "out", "standard input"},
		{"fifo", "out", "a pipe"},
		{"here", "out", "a folder"},
		{"in", "", "-o"},
		{"in", "-", "standard output"},
		{"in", "/dev/stdout", "standard output"},
		{"in", "fifo", "a pipe"},
		{"in", "/dev/null", "a device"},
		{"in", "here", "a folder"},
		{"in", "new/", "a folder"},
		{"in", "nowhere/out", "does not exist"},
		{"in", "dangling", "does not exist"},
		{"in", "in/out", "not a directory"},
		{"in", "loop", "symbolic links"},
		{"in", strings.Repeat("n", 240), "shorter"},
		{"in", "in", "is the input"},
		{"in", "here/in", "is the input"},
		{"in", "hard", "is the input"},
		{"in", "soft", "is the input"},
		{"soft", "in", "is the input"},
		{"o.partial/deep/in", "o", "lies in o.partial"},
		{"o.partial/outside", "o", "lies in o.partial"},
		{"inside", "to-o", "lies in o.partial"},
		{"q.partial", "q", "lies in q.partial"},
		{"r.lease/in", "r", "lies in r.lease"},
	} {
		t.Run(tc.in+" to "+tc.out, func(t *testing.T) {
			o := Options{Input: tc.in, Output: tc.out, Overwrite: true}
			wantError(t, Check(o), permanent.ErrUsage, tc.says)
			_, err := Open(t.Context(), o, jobA)
			wantError(t, err, permanent.ErrUsage, tc.says)
		})
	}
}

func TestRelativePathsAndLinksAreWrittenThrough(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "in", jsonl(requests("a=1")))
	must(t, os.MkdirAll("data/deep", 0o777))
	must(t, os.Symlink("data/deep", "deep"))
	must(t, os.Symlink("../real", "deep/link"))
	for out, lands := range map[string]string{"out": "out", "deep/link": "data/real"} {
		run(t, Options{Input: "in", Output: out}, jobA, all)
		equal(t, lands, digest(t, read(t, lands)), []string{"1 a 1@0"})
	}
}

func TestReadOnlyFolderIsRefused(t *testing.T) {
	o := newJob(t, requests("a")...)
	folder := t.TempDir()
	o.Output = folder + "/out"
	if os.Geteuid() != 0 {
		must(t, os.Chmod(folder, 0o500))
	} else if err := syscall.Mount("tmpfs", folder, "tmpfs", syscall.MS_RDONLY, ""); err != nil {
		t.Skipf("root can write anywhere, and cannot mount a read-only tmpfs: %v", err)
	} else {
		t.Cleanup(func() { must(t, syscall.Unmount(folder, syscall.MNT_DETACH)) })
	}
	wantError(t, Check(o), permanent.ErrUsage, "cannot write in")
}

func TestOutputNamedForAnotherFormatIsRefused(t *testing.T) {
	o := newJob(t, requests("a")...)
	dir := filepath.Dir(o.Output)
	for _, name := range []string{"out.parquet", "out.jsonl.gz", "OUT.CSV", "out.zst"} {
		wantRefusal(t, Options{Input: o.Input, Output: filepath.Join(dir, name)}, jobA, "plain JSONL")
	}
	// An earlier release wrote such names, and their results still open.
	write(t, dir+"/old.gz", unbroken(t, o, jobA))
	equal(t, "ran", run(t, Options{Input: o.Input, Output: dir + "/old.gz"}, jobA, all), nil)
}
