package batchfile

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

func TestJournalSyncsWithinASecondOffTheCallersPath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var file bytes.Buffer
		var begun atomic.Int32
		slowDisk := make(chan struct{})
		j := newJournal(&file, func() error { begun.Add(1); <-slowDisk; return nil })
		time.Sleep(time.Minute)
		equal(t, "syncs while idle", begun.Load(), 0)
		must(t, j.append([]byte("a\n")))
		time.Sleep(time.Second)
		equal(t, "syncs after a second", begun.Load(), 1)
		must(t, j.append([]byte("b\n")))
		close(slowDisk)
		must(t, j.stop())
		equal(t, "syncs after stop", begun.Load(), 2)
		equal(t, "file", file.String(), "a\nb\n")
	})
}

func TestFailedSyncIsFinal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var file bytes.Buffer
		j := newJournal(&file, func() error { return syscall.EIO })
		must(t, j.append([]byte("a\n")))
		time.Sleep(time.Second)
		wantError(t, j.append([]byte("b\n")), syscall.EIO)
		wantError(t, j.stop(), syscall.EIO)
		equal(t, "file", file.String(), "a\n")
	})
}

func TestFullDisk(t *testing.T) {
	o := newJob(t, numbered(400)...)
	want := unbroken(t, o, jobA)
	folder := filepath.Dir(o.Output)
	resize := func(flags uintptr, size int) error {
		return syscall.Mount("tmpfs", folder, "tmpfs", flags, fmt.Sprint("size=", size))
	}
	if err := resize(0, len(want)/2); err != nil {
		t.Skipf("cannot mount a small tmpfs: %v", err)
	}
	t.Cleanup(func() { must(t, syscall.Unmount(folder, syscall.MNT_DETACH)) })

	first, err := drive(t.Context(), o, jobA, all)
	wantError(t, err, syscall.ENOSPC, "store results in "+o.Output+".partial", "disk is full", "make room")

	must(t, resize(syscall.MS_REMOUNT, len(want)*3/2))
	second, err := drive(t.Context(), o, jobA, all)
	wantError(t, err, syscall.ENOSPC, "assemble "+o.Output, "disk is full")
	if len(first) == 0 || len(first)+len(second) > 400 {
		t.Fatalf("%d requests ran, and then %d", len(first), len(second))
	}
	for _, name := range []string{o.Output, o.Output + ".partial/" + draftName} {
		if _, err := os.Stat(name); err == nil {
			t.Fatalf("%s exists", name)
		}
	}

	must(t, resize(syscall.MS_REMOUNT, len(want)*3))
	equal(t, "ran", run(t, o, jobA, all), nil)
	wantOnlyOutput(t, o, want)
}

func TestFileSizeLimit(t *testing.T) {
	o := newJob(t, numbered(40)...)
	cmd := child(t, o)
	cmd.Env = append(cmd.Env, "BATCHFILE_TEST_FSIZE=5000")
	printed, err := cmd.Output()
	must(t, err)
	_, last, _ := strings.Cut(string(printed), "stored ")
	var stored int
	if _, err := fmt.Sscanf(last, "%d:", &stored); err != nil || stored == 0 || !strings.Contains(last, "size limit is reached") {
		t.Fatalf("the child printed %s", printed)
	}
	if ran := run(t, o, jobA, all); stored+len(ran) > 40 {
		t.Fatalf("%d were stored, and %d ran after", stored, len(ran))
	}
	wantOnlyOutput(t, o, unbroken(t, o, jobA))
}
