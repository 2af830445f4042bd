package auth

import (
	"crypto/tls"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"
)

// certificate is the operator's. It follows its two files, so that a renewal needs no restart.
type certificate struct {
	certFile, keyFile string
	log               hclog.Logger
	warning           rate.Sometimes

	mu                sync.Mutex
	pair              tls.Certificate
	certInfo, keyInfo fs.FileInfo // from just before pair was read
}

func loadCertificate(certFile, keyFile string, log hclog.Logger) (*certificate, error) {
	c := &certificate{certFile: certFile, keyFile: keyFile, log: log, warning: rate.Sometimes{Interval: warnEvery}}
	return c, c.load()
}

func (c *certificate) load() error {
	certInfo, _ := os.Stat(c.certFile) // reading it tells what is wrong
	keyInfo, _ := os.Stat(c.keyFile)
	pair, err := tls.LoadX509KeyPair(c.certFile, c.keyFile)
	if err != nil {
		return fmt.Errorf("--tls-cert %s and --tls-key %s: %w", c.certFile, c.keyFile, err)
	}
	c.pair, c.certInfo, c.keyInfo = pair, certInfo, keyInfo
	return nil
}

// current gives the last pair that could be read. Halfway through a renewal the files do not match.
func (c *certificate) current() tls.Certificate {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.renewed() {
		return c.pair
	}
	if err := c.load(); err != nil {
		c.warning.Do(func() { c.log.Warn("cannot load the renewed TLS certificate; the old one stays in use", "error", err) })
	} else {
		c.log.Info("loaded the renewed TLS certificate", "file", c.certFile)
	}
	return c.pair
}

// renewed is false if either file is missing, or is a pipe, which can be read only once.
func (c *certificate) renewed() bool {
	certInfo, certErr := os.Stat(c.certFile)
	keyInfo, keyErr := os.Stat(c.keyFile)
	if certErr != nil || keyErr != nil || !certInfo.Mode().IsRegular() || !keyInfo.Mode().IsRegular() {
		return false
	}
	return !unchanged(c.certInfo, certInfo) || !unchanged(c.keyInfo, keyInfo)
}

func unchanged(before, now fs.FileInfo) bool {
	return os.SameFile(before, now) && before.Size() == now.Size() && before.ModTime().Equal(now.ModTime())
}
