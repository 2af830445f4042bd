package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"lockstep/internal/version"
)

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Show the version, the commit, and whether this binary has CUDA",
		Example: "  lockstep version",
		Args:    cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			var settings []debug.BuildSetting
			if info, ok := debug.ReadBuildInfo(); ok {
				settings = info.Settings
			}
			fmt.Fprintln(cmd.OutOrStdout(), describeBuild(settings))
		},
	}
}

// describeBuild leaves out the commit if Go did not record one, as outside a clone.
func describeBuild(settings []debug.BuildSetting) string {
	set := map[string]string{}
	for _, s := range settings {
		set[s.Key] = s.Value
	}
	parts := []string{"CPU only", runtime.GOOS + "/" + runtime.GOARCH, runtime.Version()}
	if slices.Contains(strings.Split(set["-tags"], ","), "cuda") {
		parts[0] = "CPU and CUDA"
	}
	if commit := set["vcs.revision"]; commit != "" && set["vcs.modified"] == "true" {
		parts = append(parts, fmt.Sprintf("commit %.12s with changes", commit))
	} else if commit != "" {
		parts = append(parts, fmt.Sprintf("commit %.12s", commit))
	}
	return fmt.Sprintf("lockstep %s (%s)", version.Version, strings.Join(parts, ", "))
}
