package hub

import (
	"cmp"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The variables and their precedence are those of huggingface_hub.

var errOffline = errors.New("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set")

func offline() bool {
	return isTrue(cmp.Or(os.Getenv("HF_HUB_OFFLINE"), os.Getenv("TRANSFORMERS_OFFLINE")))
}

func isTrue(value string) bool {
	return slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(value))
}

// envPath reads a variable that holds a path, expanding a leading ~ and $NAME.
func envPath(name string) string {
	path := os.Getenv(name)
	if path == "~" || strings.HasPrefix(path, "~/") {
		path = "${HOME}" + path[1:]
	}
	return os.Expand(path, func(name string) string {
		if value, ok := os.LookupEnv(name); ok {
			return value
		}
		return "$" + name
	})
}

// under joins paths, but keeps an unknown folder unknown.
func under(dir, name string) string {
	if dir == "" {
		return ""
	}
	return filepath.Join(dir, name)
}

func homeFolder() string {
	userCache := cmp.Or(envPath("XDG_CACHE_HOME"), under(os.Getenv("HOME"), ".cache"))
	return cmp.Or(envPath("HF_HOME"), under(userCache, "huggingface"))
}

func cacheFolder() (string, error) {
	dir := cmp.Or(envPath("HF_HUB_CACHE"), envPath("HUGGINGFACE_HUB_CACHE"), under(homeFolder(), "hub"))
	if dir == "" {
		return "", errors.New("HOME is not set; set HF_HOME to a folder for downloaded models")
	}
	return filepath.Abs(dir)
}

func endpoint() (*url.URL, error) {
	u, err := url.Parse(strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/"))
	if err != nil || u.Host == "" || u.Scheme != "https" && u.Scheme != "http" {
		return nil, errors.New("HF_ENDPOINT must be a URL that starts with https:// or http://")
	}
	return u, nil
}

// patience is how long the hub is waited for.
type patience struct {
	stall   time.Duration // without a byte, before a request is given up
	probe   time.Duration // for an answer that Resolve can do without
	renewal time.Duration // for the lock on the stored tokens, and again for a new token
	backoff time.Duration // before the first retry; it doubles
}

func defaultPatience() patience {
	p := patience{stall: 30 * time.Second, probe: 5 * time.Second, renewal: 10 * time.Second, backoff: 500 * time.Millisecond}
	if seconds, err := strconv.ParseInt(os.Getenv("HF_HUB_DOWNLOAD_TIMEOUT"), 10, 32); err == nil && seconds > 0 {
		p.stall = time.Duration(seconds) * time.Second
	}
	return p
}
