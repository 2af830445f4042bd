package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"lockstep/internal/retry"
	"lockstep/source/feed"
)

// declaredOnlyVariable tells a handler that no file beside a declared one is moved.
const declaredOnlyVariable = "LOCKSTEP_DECLARED_FILES_ONLY"

// peer is the flags of a protocol other than Lockstep's own.
type peer interface {
	define(f *pflag.FlagSet)
	// feed checks the flags, and may complete those of the ranks. server is empty if it was not given.
	feed(server string, ranks *jobFlags, policy retry.Policy) (feed.Feed, error)
}

// protocols is --protocol, and the flags that depend on it.
type protocols struct {
	set    *pflag.FlagSet
	name   *string
	peers  map[string]peer
	owners map[string]string // the protocol of each such flag
}

func protocolFlags(f *pflag.FlagSet) *protocols {
	p := &protocols{set: f, peers: map[string]peer{"lightx2v": &lightx2vFlags{set: f}, "antgrid": &antgridFlags{}}, owners: map[string]string{}}
	names := []string{"lockstep", "lightx2v", "antgrid"}
	p.name = choice(f, "protocol", "the kind of server; docs/reference/protocols.md describes the others", names...)
	for _, name := range names[1:] {
		own := pflag.NewFlagSet("", pflag.ContinueOnError)
		own.SortFlags = false
		p.peers[name].define(own)
		own.VisitAll(func(flag *pflag.Flag) { p.owners[flag.Name], flag.Usage = name, name+": "+flag.Usage })
		f.AddFlagSet(own)
	}
	return p
}

// feed returns nil for Lockstep's own protocol.
func (p *protocols) feed(servers []string, ranks *jobFlags, policy retry.Policy) (_ feed.Feed, err error) {
	p.set.Visit(func(flag *pflag.Flag) {
		if owner := p.owners[flag.Name]; owner != "" && owner != *p.name {
			err = fmt.Errorf("--%s needs --protocol %s", flag.Name, owner)
		}
	})
	switch chosen := p.peers[*p.name]; {
	case err != nil:
		return nil, err
	case chosen == nil:
		return nil, os.Setenv(declaredOnlyVariable, "1")
	case len(servers) > 1:
		return nil, fmt.Errorf("--protocol %s takes one --server", *p.name)
	case p.set.Changed("capability"):
		return nil, fmt.Errorf("--capability is for a Lockstep server, and does not go with --protocol %s", *p.name)
	default:
		if err := ranks.handler.check(); err != nil {
			return nil, err
		}
		return chosen.feed(strings.Join(servers, ""), ranks, policy)
	}
}

// secret returns the text of a file, if one is named, or else of a variable. The ranks
// get the file's through that variable, since it may be a pipe that can be read only once.
func secret(variable, file string) (string, error) {
	if file == "" || os.Getenv(launchedBySelf) != "" && os.Getenv(variable) != "" {
		return os.Getenv(variable), nil
	}
	text, err := readText(file)
	if text = strings.TrimRight(text, "\r\n"); err != nil {
		return "", err
	} else if text == "" || strings.ContainsRune(text, 0) {
		return "", errors.New(file + " is empty, or is not text in UTF-8")
	}
	return text, os.Setenv(variable, text)
}
