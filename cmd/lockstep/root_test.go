package main

import (
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"lockstep/test/fixture"
)

// execute returns what a command that starts no ranks prints.
func execute(args ...string) (string, error) {
	var out strings.Builder
	root := rootCommand()
	root.SetOut(&out)
	root.SetErr(new(strings.Builder))
	root.SetArgs(args)
	err := root.Execute()
	return out.String(), err
}

func everyCommand(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, child := range cmd.Commands() {
		all = append(all, everyCommand(child)...)
	}
	return all
}

func TestEveryHelpHasAnExampleOfItsCommand(t *testing.T) {
	for _, cmd := range everyCommand(rootCommand()) {
		help, err := execute(append(strings.Fields(cmd.CommandPath())[1:], "--help")...)
		fixture.Must(t, err)
		if !regexp.MustCompile(`\nExamples:\n(  .*\n)*  .*` + cmd.CommandPath() + `\b`).MatchString(help) {
			t.Errorf("%s --help has no example:\n%s", cmd.CommandPath(), help)
		}
	}
}

func TestCompletion(t *testing.T) {
	for line, want := range map[string][]string{
		"ver":                     {"version"},
		"task res":                {"result", "resume"},
		"run --nproc":             {"--nproc-per-node"},
		"run --device ":           {"auto", "cpu", "cuda"},
		"worker --protocol ":      {"lockstep", "lightx2v", "antgrid"},
		"serve --log-format ":     {"text", "json"},
		"serve --kv-cache-dtype ": {"auto", "fp8", "fp8_e4m3"},
		"completion ":             {"bash", "zsh", "fish"},
	} {
		out, err := execute(append([]string{cobra.ShellCompNoDescRequestCmd}, strings.Split(line, " ")...)...)
		fixture.Must(t, err)
		if offers, _, _ := strings.Cut(out, ":"); !slices.Equal(strings.Fields(offers), want) {
			t.Errorf("%q completes to %q, want %q", line, offers, want)
		}
	}
	for shell, want := range map[string]string{"bash": "complete -o default -F", "zsh": "#compdef lockstep", "fish": "complete -c lockstep"} {
		if script, err := execute("completion", shell); err != nil || !strings.Contains(script, want) {
			t.Errorf("the script for %s lacks %q; error: %v", shell, want, err)
		}
	}
	if _, err := execute("completion", "tcsh"); err == nil {
		t.Error("an unknown shell was not refused")
	}
}

func TestVersionNamesTheBuild(t *testing.T) {
	commit := debug.BuildSetting{Key: "vcs.revision", Value: "0123456789abcdef0123456789abcdef01234567"}
	for want, settings := range map[string][]debug.BuildSetting{
		`^lockstep \d+\.\d+\.\d+ \(CPU only, linux/\w+, go[^,]+\)$`: nil,
		`\(CPU and CUDA, .*, commit 0123456789ab\)$`:                {{Key: "-tags", Value: "real,cuda"}, commit},
		`, commit 0123456789ab with changes\)$`:                     {commit, {Key: "vcs.modified", Value: "true"}},
	} {
		if got := describeBuild(settings); !regexp.MustCompile(want).MatchString(got) {
			t.Errorf("got %q, want a match of %s", got, want)
		}
	}
}

func TestRefusalsSayWhatToDo(t *testing.T) {
	const dry = "run --dry-run --handler=true -i in.jsonl "
	for line, want := range map[string]string{
		dry + "--metrics-addr :0":                       "--metrics-addr would have nothing to report",
		dry + "--metrics-file a":                        "--metrics-file would have nothing to report",
		dry + "--summary a":                             "--summary would have nothing to report",
		dry + "--trace a":                               "--trace would have nothing to report",
		"run --dry-run --model=m -i a.jsonl -i b.jsonl": "several files only for a table",
		dry + "-o a --output_file=b":                    `already given as "a"`,
		"worker --model a --model b":                    "takes only one value",
		"task submit -i a -i b":                         "takes only one value",
		"task result -o a -o b 1":                       "takes only one value",
		"run --shard 0/2 --shard 1/2":                   "takes only one value",
		"run -i a -i a --seed 1 --seed 2":               "--model is required",
		"run-batch":                                     "Did you mean this?\n\trun",
		"run --quantization bitsandbytes":               "only int8 and fp8 can",
		"serve -q gguf":                                 "FP8 or W4A16 release",
		"worker --kv_cache_dtype fp8_e5m2":              "only auto, fp8, fp8_e4m3",
		dry + "--quantization int8":                     "--quantization",
		dry + "--kv-cache-dtype fp8":                    "--kv-cache-dtype",
		"run -tp 2":                                     "write --tensor-parallel-size",
		"run --gpu_memory_utilization=0.9":              "--kv-cache-memory-bytes",
		"serve --download-dir a":                        "set HF_HUB_CACHE",
		"serve owner/name":                              "--model NAME",
		"run --handler python a.py":                     "in quotes",
		"run --model m -i https://a/in.jsonl -o b":      "--input-file takes a path",
		"run --model m -i a -o s3://b/out.jsonl":        "--output-file takes a path",
	} {
		if _, err := execute(strings.Fields(line)...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", line, err, want)
		}
	}
}
