package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"github.com/spf13/pflag"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"lockstep/internal/auth"
)

const apiKeyVariable = "LOCKSTEP_API_KEY"

// accessFlags is the flags of `serve` that say where it listens, and whom it lets in.
type accessFlags struct {
	auth.ListenOptions
	address, keyFile string
}

func newAccessFlags(f *pflag.FlagSet) *accessFlags {
	a := &accessFlags{}
	f.StringVar(&a.address, "listen", strings.TrimPrefix(defaultServer, "http://"), "`HOST:PORT` for clients and workers, or unix:PATH for you alone; port 0 takes a free one")
	f.StringArrayVar(&a.APIKeys, "api-key", nil, "a `key` for HTTP clients, which cannot act as a worker; "+apiKeyVariable+" keeps it out of ps")
	f.StringVar(&a.keyFile, "api-key-file", "", "`file` with such a key on each line")
	f.StringVar(&a.CertFile, "tls-cert", "", "PEM `file` of a certificate, for https")
	f.StringVar(&a.KeyFile, "tls-key", "", "PEM `file` of its key")
	f.BoolVar(&a.AllowPlain, "allow-plain-http", false, "take keys in the clear from other hosts")
	return a
}

func (a *accessFlags) listen(out *console) (port *auth.Listener, err error) {
	if key := strings.TrimSpace(os.Getenv(apiKeyVariable)); key != "" {
		a.APIKeys = append(a.APIKeys, key)
	}
	if a.keyFile != "" {
		keys, err := readKeys(a.keyFile)
		if err != nil {
			return nil, fmt.Errorf("--api-key-file: %w", err)
		}
		a.APIKeys = append(a.APIKeys, keys...)
	}
	if a.Token, err = auth.Token(); err != nil {
		return nil, out.fail(err)
	}
	a.Log = out.log
	if port, err = auth.Listen(a.address, a.ListenOptions); errors.Is(err, syscall.EADDRINUSE) {
		return nil, out.fail(fmt.Errorf("%w; stop what listens there, or choose another --listen", err))
	}
	if err == nil && a.APIKeys == nil {
		out.log.Info("there is no --api-key, so HTTP clients need the token: " + auth.TokenVar + ", or else the file lockstep/token in your config folder")
	}
	return port, err
}

// readText heeds a byte order mark.
func readText(path string) (string, error) {
	text, err := os.ReadFile(path)
	if err == nil {
		text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	}
	return string(text), err
}

// readKeys skips blank lines and comments, so that no comment becomes a key.
func readKeys(path string) (keys []string, err error) {
	text, err := readText(path)
	for line := range strings.Lines(text) {
		if line = strings.TrimSpace(line); strings.ContainsFunc(line, func(c rune) bool { return c <= ' ' || c > '~' }) && line[0] != '#' {
			return nil, fmt.Errorf("%s has a key with a space or a character outside ASCII; put one key on each line", path)
		} else if line != "" && line[0] != '#' {
			keys = append(keys, line)
		}
	}
	if err == nil && keys == nil {
		err = fmt.Errorf("%s holds no key", path)
	}
	return keys, err
}
