package main

import (
	"fmt"
	"io/fs"
	"regexp"
	"strconv"
	"strings"
)

// declarations are those of all the sources, with their C names.
type declarations struct {
	constants  []constant
	structs    map[string]string // their bodies, by name
	signatures []signature
}

type constant struct{ name, value string }

// signature is a list of parameters, and the kernels that have it.
type signature struct {
	name       string // of the one kernel, or of the family
	file       string
	parameters []variable
	kernels    []string
}

// variable is a parameter or a field.
type variable struct {
	name, cType string
	pointer     bool
}

const entryPoint = `extern "C" __global__ void\s+(?:__launch_bounds__\([^)]*\)\s+)?(\w+)\(([^)]*)\)`

var (
	commentPattern  = regexp.MustCompile(`//.*`)
	constantPattern = regexp.MustCompile(`(?m)^constexpr int ([^;]+);`)
	enumPattern     = regexp.MustCompile(`(?m)^enum \{([^}]+)\};`)
	structPattern   = regexp.MustCompile(`(?ms)^struct (\w+) \{(.*?)^\};`)
	kernelPattern   = regexp.MustCompile(`(?m)^` + entryPoint)
	familyPattern   = regexp.MustCompile(`(?m)^#define (\w+)_KERNEL\(name\b[^)]*\)\s+` + entryPoint)
	variablePattern = regexp.MustCompile(`^(?:const )?(\w+)(\*?) (\w+)$`)
)

func parse(sources fs.FS) (*declarations, error) {
	files, err := fs.Glob(sources, "*.cuh")
	if err != nil {
		return nil, err
	}
	d := &declarations{structs: map[string]string{}}
	for _, file := range files {
		data, err := fs.ReadFile(sources, file)
		if err != nil {
			return nil, err
		}
		text := commentPattern.ReplaceAllString(string(data), "")
		text = strings.ReplaceAll(text, "\\\n", " ")
		for _, match := range structPattern.FindAllStringSubmatch(text, -1) {
			d.structs[match[1]] = match[2]
		}
		if err := d.addConstants(text); err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		if err := d.addKernels(file, text); err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
	}
	return d, nil
}

func (d *declarations) addConstants(text string) error {
	for _, match := range constantPattern.FindAllStringSubmatch(text, -1) {
		for _, item := range split(match[1], ",") {
			name, value, _ := strings.Cut(item, " = ")
			d.constants = append(d.constants, constant{name, value})
		}
	}
	for _, match := range enumPattern.FindAllStringSubmatch(text, -1) {
		next := 0
		for _, item := range split(match[1], ",") {
			name, value, given := strings.Cut(item, " = ")
			if given {
				var err error
				if next, err = strconv.Atoi(value); err != nil {
					return fmt.Errorf("give %s a plain number: %w", name, err)
				}
			}
			d.constants = append(d.constants, constant{name, strconv.Itoa(next)})
			next++
		}
	}
	return nil
}

func (d *declarations) addKernels(file, text string) error {
	var found []signature
	var lists []string // of the parameters of each
	for _, match := range kernelPattern.FindAllStringSubmatch(text, -1) {
		found = append(found, signature{name: match[1], kernels: []string{match[1]}})
		lists = append(lists, match[2])
	}
	for _, match := range familyPattern.FindAllStringSubmatch(text, -1) {
		family := signature{name: strings.ToLower(match[1])}
		members := regexp.MustCompile(`(?m)^` + match[1] + `_KERNEL\((\w+)`)
		for _, member := range members.FindAllStringSubmatch(text, -1) {
			family.kernels = append(family.kernels, member[1])
		}
		found = append(found, family)
		lists = append(lists, match[3])
	}
	if declared := strings.Count(text, "__global__"); declared != len(found) {
		return fmt.Errorf("only %d of its %d kernels have a form that gen/main.go lists", len(found), declared)
	}

	for i, s := range found {
		s.file = file
		for _, item := range split(lists[i], ",") {
			parameter, err := parseVariable(item)
			if err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
			s.parameters = append(s.parameters, parameter)
		}
		d.signatures = append(d.signatures, s)
	}
	return nil
}

// parseFields reads the body of a struct.
func parseFields(body string) ([]variable, error) {
	var fields []variable
	for _, statement := range split(body, ";") {
		cType, names, _ := strings.Cut(statement, " ")
		for _, name := range split(names, ",") {
			field, err := parseVariable(cType + " " + name)
			if err != nil {
				return nil, err
			}
			if field.pointer {
				return nil, fmt.Errorf("%s is a pointer; keep an index in a record instead", field.name)
			}
			fields = append(fields, field)
		}
	}
	return fields, nil
}

func parseVariable(text string) (variable, error) {
	match := variablePattern.FindStringSubmatch(text)
	if match == nil {
		return variable{}, fmt.Errorf("%q is not a type and a name", text)
	}
	return variable{name: match[3], cType: match[1], pointer: match[2] != ""}, nil
}

// split returns the items that are not blank, with single spaces between their words.
func split(text, separator string) (items []string) {
	for item := range strings.SplitSeq(text, separator) {
		if words := strings.Fields(item); len(words) > 0 {
			items = append(items, strings.Join(words, " "))
		}
	}
	return items
}
