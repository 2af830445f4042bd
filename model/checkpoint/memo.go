package checkpoint

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"time"
)

// settleTime is how old a file's last change must be before its identity is
// trusted. Some file systems keep times to a second or two, so a younger file
// could be written again without its timestamps moving.
const settleTime = 3 * time.Second

var digestPattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[0-9a-f]{32}$`) })

// memo is the path at which a fingerprint is remembered, or empty if it must
// not be. A memo only saves time, so its failures are not reported.
type memo string

// memo is named after the files' identities and the tensors taken from each.
func (c *Checkpoint) memo(now time.Time) memo {
	cache, err := os.UserCacheDir()
	if err != nil {
		return ""
	}
	var key []byte
	for _, name := range c.Names() {
		id := c.tensors[name].file.id
		if now.Sub(time.Unix(0, max(id.mtime, id.ctime))) < settleTime {
			return ""
		}
		key = fmt.Appendf(key, "%x %d\n", name, id)
	}
	return memo(filepath.Join(cache, "lockstep", "fingerprints", hexSum(key)))
}

func (m memo) load() (string, bool) {
	text, err := os.ReadFile(string(m))
	return string(text), err == nil && digestPattern().Match(text)
}

// store needs no rename: rivals write the same bytes, and load refuses a part.
func (m memo) store(digest string) {
	if m != "" && os.MkdirAll(filepath.Dir(string(m)), 0o700) == nil {
		_ = os.WriteFile(string(m), []byte(digest), 0o600)
	}
}
