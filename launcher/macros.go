package launcher

import (
	"regexp"
	"strconv"
	"strings"
)

func rankArgv(cfg Config, local int) []string {
	argv := []string{cfg.Program}
	for _, arg := range cfg.Args {
		if cfg.Macros {
			arg = substitute(arg, map[string]string{"local_rank": strconv.Itoa(local)})
		}
		argv = append(argv, arg)
	}
	return argv
}

var macro = regexp.MustCompile(`\$(\$|\w+|\{\w+\})`)

// substitute is Python's Template.safe_substitute: $name and ${name} are replaced if known, and $$ is a dollar.
func substitute(template string, values map[string]string) string {
	return macro.ReplaceAllStringFunc(template, func(m string) string {
		if m == "$$" {
			return "$"
		}
		if value, ok := values[strings.Trim(m, "${}")]; ok {
			return value
		}
		return m
	})
}
