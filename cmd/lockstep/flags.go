package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/pflag"
)

// checked is a flag whose value is checked as it is parsed, so that the error names the flag.
type checked struct {
	kind, shown string
	set         func(string) error
}

func (c checked) Set(s string) error { return c.set(s) }
func (c checked) String() string     { return c.shown }
func (c checked) Type() string       { return c.kind }

// chosen is a flag that takes one of its words.
type chosen struct {
	checked
	words []string
}

// choice defines a flag that takes one of some words. The first is the default.
func choice(flags *pflag.FlagSet, name, usage string, words ...string) *string {
	value := words[0]
	flags.Var(chosen{checked{strings.Join(words, "|"), value, func(s string) error {
		if value = s; !slices.Contains(words, s) {
			return fmt.Errorf("only %s are supported", strings.Join(words, ", "))
		}
		return nil
	}}, words}, name, usage)
	return &value
}

// count defines a flag that takes a number from 1 to most. Its default is the present value.
func count(flags *pflag.FlagSet, value *int, most int, name, usage string) {
	flags.Var(checked{"N", strconv.Itoa(*value), func(s string) (err error) {
		if *value, err = strconv.Atoi(s); err != nil || *value < 1 || *value > most {
			return fmt.Errorf("want a whole number from 1 to %d", most)
		}
		return nil
	}}, name, usage)
}

func wholeNumber(s string, value *int) (err error) {
	if *value, err = strconv.Atoi(s); err != nil || *value < 0 {
		return errors.New("want a whole number from 0")
	}
	return nil
}

// duration defines a flag that takes a time no shorter than least, and 0 only if that is the default shown. Unset, it leaves value alone.
func duration(flags *pflag.FlagSet, value *time.Duration, shown, least time.Duration, name, usage string) {
	want := "want a time such as 90s or 10m"
	if least > 0 {
		want = fmt.Sprintf("want a time of at least %v, such as 90s or 10m", least)
	}
	text := shown.String()
	if shown == 0 {
		text = ""
	}
	flags.Var(checked{"duration", text, func(s string) (err error) {
		if *value, err = time.ParseDuration(s); err != nil || *value < 0 || *value == 0 && shown != 0 || *value < least {
			return errors.New(want)
		}
		return nil
	}}, name, usage)
}

// size defines a flag that takes a number of bytes.
func size(flags *pflag.FlagSet, value *int, name, usage string) {
	flags.Var(checked{"SIZE", "", func(s string) error {
		n, err := humanize.ParseBytes(s)
		if *value = int(n); err != nil || n == 0 || n > math.MaxInt {
			return errors.New("want a size such as 500MB or 4GiB")
		}
		return nil
	}}, name, usage)
}

// defaultServer is where `serve` listens unless told otherwise.
const defaultServer = "http://127.0.0.1:8000"

// serverFlag defines --server for a command that is a server's client.
func serverFlag(flags *pflag.FlagSet) *string {
	return flags.String("server", cmp.Or(os.Getenv("LOCKSTEP_SERVER"), defaultServer), "the server's `URL`; LOCKSTEP_SERVER sets the default")
}
