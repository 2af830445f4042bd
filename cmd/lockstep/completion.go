package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func completionCommand(out *console) *cobra.Command {
	return &cobra.Command{
		Use:   "completion bash|zsh|fish",
		Short: "Print a script that has a shell complete commands and flags",
		Long: `Print a script that has a shell complete commands and flags. Put the line for your shell in its start-up file.
Bash needs the package bash-completion, and zsh needs compinit to have run.`,
		Example: `  source <(lockstep completion bash)   # in ~/.bashrc
  source <(lockstep completion zsh)    # in ~/.zshrc
  lockstep completion fish | source    # in ~/.config/fish/config.fish`,
		ValidArgs: []string{"bash", "zsh", "fish"},
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			switch root, w := cmd.Root(), cmd.OutOrStdout(); strings.Join(args, " ") {
			case "bash":
				err = root.GenBashCompletionV2(w, true)
			case "zsh":
				err = root.GenZshCompletion(w)
			case "fish":
				err = root.GenFishCompletion(w, true)
			default:
				return errors.New("name one shell: bash, zsh or fish")
			}
			if err != nil {
				return out.fail(err)
			}
			return nil
		},
	}
}

// completeChoices has the shell offer the words of each flag from choice, in cmd and below it.
func completeChoices(cmd *cobra.Command) {
	register := func(flag *pflag.Flag) {
		value := flag.Value
		if r, ok := value.(recorded); ok { // by serve, for its worker
			value = r.Value
		}
		if c, ok := value.(chosen); ok {
			// It fails only for a flag that has been registered.
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, cobra.FixedCompletions(c.words, cobra.ShellCompDirectiveNoFileComp))
		}
	}
	cmd.Flags().VisitAll(register)
	cmd.PersistentFlags().VisitAll(register)
	for _, child := range cmd.Commands() {
		completeChoices(child)
	}
}
