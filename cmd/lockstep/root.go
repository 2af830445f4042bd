package main

import (
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"lockstep/internal/version"
)

// rootCommand is the whole tree of commands.
func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "lockstep",
		Short:         "Run a model across many ranks, over a file or a queue of requests",
		Example:       "  lockstep run --model HuggingFaceTB/SmolLM2-135M-Instruct -i examples/chat.jsonl -o out.jsonl",
		Version:       version.Version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetGlobalNormalizationFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	out := newConsole(root)
	launch := launchCommand(out)
	root.AddCommand(runCommand(out), serveCommand(out), workerCommand(out), taskCommand(out), statusCommand(out), launch,
		doctorCommand(out), benchCommand(out), versionCommand(), completionCommand(out))
	root.AddCommand(gpuCommands(out)...)
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"}) // it has just been added
	help.Example = "  lockstep help task submit"
	completeChoices(root)
	refuseRepeats(root)
	allowAbbreviations(launch.Flags())
	return root
}
