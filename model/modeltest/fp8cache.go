package modeltest

import (
	"path/filepath"

	"lockstep/test/fixture"
)

// FP8CacheCheckpoints lists the folders whose references are for an FP8 cache, which Run then uses.
func FP8CacheCheckpoints() []string {
	dirs, _ := filepath.Glob(filepath.Join(fixture.Dir("fp8-cache"), "*"))
	if len(dirs) == 0 {
		panic("testdata/fp8-cache is missing")
	}
	return dirs
}
