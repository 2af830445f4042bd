package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"lockstep/internal/retry"
	"lockstep/source/antgrid"
	"lockstep/source/feed"
)

// antgridFlags is the flags of a worker for an AntGrid scheduler.
type antgridFlags struct {
	options              antgrid.Feed
	passwordFile, device string
	memory               int
}

func (a *antgridFlags) define(f *pflag.FlagSet) {
	a.options.Allowed = map[string]string{}
	f.Var(checked{"NAME[=MODEL]", "", func(s string) error {
		name, model, mapped := strings.Cut(s, "=")
		if _, twice := a.options.Allowed[name]; twice || name == "" || mapped && model == "" {
			return errors.New("want NAME or NAME=MODEL, with each NAME once")
		}
		a.options.Allowed[name] = model
		return nil
	}}, "allow-model", "a model that the scheduler may assign, and what to load for it; may be repeated")
	f.StringVar(&a.options.Username, "username", "", "log in under this `name`, with $"+antgrid.PasswordVar+" (default: use $"+antgrid.TokenVar+")")
	f.StringVar(&a.passwordFile, "password-file", "", "`file` that holds the password")
	f.StringVar(&a.device, "device-name", "", "`text` to report as the device (default: the GPUs' model, or cpu)")
	size(f, &a.memory, "device-memory", "memory to report (default: what the ranks have free)")
}

func (a *antgridFlags) feed(server string, ranks *jobFlags, policy retry.Policy) (_ feed.Feed, err error) {
	o := &a.options
	o.Token, o.Describe, o.Retry = strings.TrimSpace(os.Getenv(antgrid.TokenVar)), a.describe, policy
	if o.Socket, err = antgrid.ParseServer(server); err != nil {
		return nil, fmt.Errorf("--server: %w", err)
	}
	if o.Password, err = secret(antgrid.PasswordVar, a.passwordFile); err != nil {
		return nil, fmt.Errorf("--password-file: %w", err)
	}
	switch {
	case o.Username != "" && o.Password == "":
		return nil, errors.New("--username needs " + antgrid.PasswordVar + " or --password-file")
	case o.Username == "" && (o.Token == "" || a.passwordFile != ""):
		return nil, errors.New("set " + antgrid.TokenVar + ", or give --username and a password")
	case len(o.Allowed) == 0 && ranks.model == "":
		return nil, errors.New("--allow-model is required: the names of the models that the scheduler may assign")
	case len(o.Allowed) == 0:
		o.Allowed[cmp.Or(ranks.name, ranks.model)] = ""
	}
	for name, model := range o.Allowed {
		if ranks.model == "" && !ranks.handler.given() {
			o.Allowed[name] = cmp.Or(model, name)
		} else if model != "" {
			return nil, errors.New("with --model or --handler nothing else is loaded, so --allow-model takes just a NAME")
		}
	}
	if ranks.handler.given() {
		ranks.handler.Capabilities = slices.Sorted(maps.Keys(o.Allowed))
	}
	return o, nil
}

// describe counts a replica's GPUs as one device, since they share a model.
func (a *antgridFlags) describe(devices []feed.Device) (name string, bytes int) {
	for _, d := range devices {
		bytes += int(d.Memory)
	}
	kind, uuid := devices[len(devices)-1].KindAndUUID()
	name = cmp.Or(gpuName(uuid), kind)
	if uuid != "" && len(devices) > 1 {
		name = fmt.Sprint(len(devices), " x ", name)
	}
	return cmp.Or(a.device, name), cmp.Or(a.memory, bytes)
}
