package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// programFlags are torchrun's flags for how a rank's program is run.
type programFlags struct {
	module, noPython, runPath bool
	startMethod               *string
}

func (p *programFlags) define(f *pflag.FlagSet) {
	f.BoolVarP(&p.module, "module", "m", false, "PROGRAM is a Python module")
	f.BoolVar(&p.noPython, "no-python", false, "run PROGRAM directly, even if it is a .py file")
	f.BoolVar(&p.runPath, "run-path", false, "run PROGRAM with Python's runpy.run_path")
	// In torchrun too, this affects only --run-path.
	p.startMethod = choice(f, "start-method", "", "spawn", "fork", "forkserver")
	f.Lookup("start-method").Hidden = true
}

const runPathScript = `import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name="__main__")`

// command is what each rank runs. The arguments are templates, as launcher.RankOptions.Macros describes.
func (p *programFlags) command(args []string) (program string, templates []string, err error) {
	switch {
	case p.runPath && *p.startMethod != "spawn":
		return "", nil, fmt.Errorf("--start-method %s is not supported with --run-path: each rank is a new interpreter", *p.startMethod)
	case p.runPath:
		return underPython(args, "-c", runPathScript)
	case p.module && p.noPython:
		return "", nil, errors.New("--module needs Python, and --no-python forbids it")
	case p.module:
		return underPython(args, "-m")
	case p.noPython:
		return args[0], args[1:], nil
	case strings.HasSuffix(args[0], ".py"):
		return underPython(args)
	}
	// torchrun has no such form, so nothing relies on its turning a shell's $$ into $.
	for _, arg := range args[1:] {
		templates = append(templates, strings.ReplaceAll(arg, "$$", "$$$$"))
	}
	return args[0], templates, nil
}

func underPython(args []string, options ...string) (string, []string, error) {
	args = slices.Concat([]string{"-u"}, options, args)
	if python := os.Getenv("PYTHON_EXEC"); python != "" {
		return python, args, nil
	}
	for _, name := range []string{"python3", "python"} {
		if python, err := exec.LookPath(name); err == nil {
			return python, args, nil
		}
	}
	return "", nil, errors.New("there is no python3 or python in PATH; name one in PYTHON_EXEC")
}
