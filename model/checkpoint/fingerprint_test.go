package checkpoint

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// settled is a moment at which every test file's timestamps can be trusted.
var settled = time.Now().Add(24 * time.Hour)

func fingerprintOf(t *testing.T, dir string, now time.Time) string {
	t.Helper()
	digest, err := open(t, dir).fingerprint(t.Context(), now)
	must(t, err)
	return digest
}

// readsWeights relies on hashing being the only step that heeds the context.
func readsWeights(t *testing.T, dir string) bool {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := open(t, dir).fingerprint(ctx, settled)
	if errors.Is(err, context.Canceled) {
		return true
	}
	must(t, err)
	return false
}

func TestFingerprintFollowsContentAlone(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	big := stored{"big", "U8", []int{2*chunkBytes + 1}, noise(7, 2*chunkBytes+1)}
	flip := func(at int) stored {
		s := big
		s.data = bytes.Clone(s.data)
		s.data[at] ^= 1
		return s
	}
	swapped := big
	swapped.data = bytes.Join([][]byte{big.data[chunkBytes : 2*chunkBytes], big.data[:chunkBytes], big.data[2*chunkBytes:]}, nil)

	// Output files record the digest, so its definition cannot change.
	if got, want := fingerprintOf(t, single(big, norm).write(t), settled), "ce40b1388a3eba7f9968a988438de2fb"; got != want {
		t.Errorf("digest = %s, want %s", got, want)
	}
	if fingerprintOf(t, single(embed, norm, head).write(t), settled) != fingerprintOf(t, sharded().write(t), settled) {
		t.Error("sharding changed the digest")
	}
	seen := map[string]string{}
	for name, fs := range map[string]files{
		"big":            single(big),
		"first byte":     single(flip(0)),
		"end of a chunk": single(flip(2*chunkBytes - 1)),
		"last byte":      single(flip(2 * chunkBytes)),
		"chunks swapped": single(swapped),
		"small":          single(embed),
		"renamed":        single(stored{"other", embed.dtype, embed.shape, embed.data}),
		"retyped":        single(stored{embed.name, "F16", embed.shape, embed.data}),
		"reshaped":       single(stored{embed.name, embed.dtype, []int{5, 3}, embed.data}),
		"one more":       single(embed, quant),
	} {
		digest := fingerprintOf(t, fs.write(t), settled)
		if other, ok := seen[digest]; ok {
			t.Errorf("%q and %q have the same digest", name, other)
		}
		seen[digest] = name
	}
}

func TestFingerprintMemo(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	dir := sharded().write(t)
	c := open(t, dir)

	want := fingerprintOf(t, dir, time.Unix(0, c.files[1].id.ctime).Add(time.Second))
	if !readsWeights(t, dir) {
		t.Error("remembered a file that had just been written")
	}
	fingerprintOf(t, dir, settled)
	if readsWeights(t, dir) || fingerprintOf(t, dir, settled) != want {
		t.Error("did not remember settled files")
	}
	must(t, os.Truncate(string(c.memo(settled)), 20))
	if fingerprintOf(t, dir, settled) != want {
		t.Error("believed a torn memo")
	}

	// As with cp -p, only ctime shows this change. The loop waits for its clock to tick.
	f := c.files[1]
	for id := f.id; id == f.id; {
		must(t, os.WriteFile(f.Name(), encode(head, stored{"norm", "F32", []int{5}, noise(9, 20)}), 0o600))
		must(t, os.Chtimes(f.Name(), time.Time{}, time.Unix(0, f.id.mtime)))
		var err error
		id, err = identify(f.File)
		must(t, err)
	}
	if fingerprintOf(t, dir, settled) == want {
		t.Error("missed a rewrite that kept the size, inode and mtime")
	}
}

func TestFingerprintNeedsNoCache(t *testing.T) {
	dir := sharded().write(t)
	t.Setenv("HOME", "")
	for _, cache := range []string{"", filepath.Join(dir, IndexFile)} {
		t.Setenv("XDG_CACHE_HOME", cache)
		if digest := fingerprintOf(t, dir, settled); !digestPattern().MatchString(digest) {
			t.Errorf("cache %q: digest = %q", cache, digest)
		}
	}
}

func TestFingerprintRefusesAFileThatChanged(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	dir := sharded().write(t)
	c := open(t, dir)
	must(t, os.Truncate(filepath.Join(dir, "b.safetensors"), 10))
	_, err := c.Fingerprint(t.Context())
	wantError(t, err, "b.safetensors changed")
}
