package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"lockstep/internal/excerpt"
)

// subjects are the flags that say what a command works on, or where its results go. Whoever gives
// two wants both, so to keep the last would leave work undone. Any other flag is a setting,
// which a script may override by giving it again.
var subjects = []string{"input-file", "output-file", "output-dir", "shard", "model", "handler", "pipeline", "api-key-file"}

// single is the value of a flag that refuses a second, different value.
type single struct {
	pflag.Value
	given string
}

func (s *single) Set(value string) error {
	if s.given != "" && value != "" && value != s.given {
		return fmt.Errorf("it was already given as %s, and takes only one value", excerpt.Quote(s.given))
	}
	s.given = value
	return s.Value.Set(value)
}

// refuseRepeats makes the subjects of a command, and of those below it, single, unless their help says that they may be repeated.
func refuseRepeats(cmd *cobra.Command) {
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if slices.Contains(subjects, flag.Name) && !strings.Contains(flag.Usage, "may be repeated") {
			flag.Value = &single{Value: flag.Value}
		}
	})
	for _, child := range cmd.Commands() {
		refuseRepeats(child)
	}
}
