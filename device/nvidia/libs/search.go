//go:build cuda

package libs

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// CUBLAS opens cuBLAS 13 or 12, whichever comes first of those that a driver of
// this version (1000*major + 10*minor) can run, and for which accept returns nil.
func CUBLAS(driverVersion int, accept func(*Library) error) (*Library, error) {
	s := search{name: "cuBLAS", pipName: "cublas", driverMajor: driverVersion / 1000, accept: accept}
	return s.run(func(dir string) *Library {
		for _, major := range []int{13, 12} {
			if l := s.try(dir, major, fmt.Sprint("libcublas.so.", major), fmt.Sprint("libcublasLt.so.", major)); l != nil {
				return l
			}
		}
		return nil
	})
}

// NCCL opens the first copy of NCCL 2 for which accept returns nil.
func NCCL(driverVersion int, accept func(*Library) error) (*Library, error) {
	s := search{name: "NCCL", pipName: "nccl", driverMajor: driverVersion / 1000}
	s.accept = func(l *Library) error {
		if err := s.checkMajor(l.Path, builtFor(l.Path)); err != nil {
			return err
		}
		return accept(l)
	}
	return s.run(func(dir string) *Library { return s.try(dir, 0, "libnccl.so.2", "") })
}

// builtFor is the major version of CUDA that a copy of NCCL was built for, or 0. The
// file has one name for any CUDA, but holds a text such as "NCCL version 2.28.9+cuda13.0".
func builtFor(path string) int {
	file, err := elf.Open(path)
	if err != nil {
		return 0
	}
	defer file.Close()
	var constants []byte
	if section := file.Section(".rodata"); section != nil {
		constants, _ = section.Data() // nothing is found in what cannot be read
	}
	found := regexp.MustCompile(`NCCL version [^+\x00]*\+cuda(\d+)`).FindSubmatch(constants)
	if found == nil {
		return 0
	}
	major, _ := strconv.Atoi(string(found[1])) // it has only digits
	return major
}

func (s *search) checkMajor(file string, major int) error {
	if major > s.driverMajor {
		return fmt.Errorf("%s is for CUDA %d, and the driver supports only %d", filepath.Base(file), major, s.driverMajor)
	}
	return nil
}

type search struct {
	name, pipName string
	driverMajor   int
	accept        func(*Library) error
	report        strings.Builder
}

func (s *search) run(look func(dir string) *Library) (*Library, error) {
	for _, dir := range places(s.pipName) {
		fmt.Fprintf(&s.report, "\n  %s", dir)
		if l := look(dir); l != nil {
			return l, nil
		}
	}
	install := "nvidia-" + s.pipName + "-cu12"
	if s.driverMajor >= 13 && s.pipName == "nccl" {
		install = "nvidia-nccl-cu13"
	}
	return nil, fmt.Errorf("found no usable %s; add its folder to LD_LIBRARY_PATH, or run `pip install %s` in an environment that does not pin it, as PyTorch does. Tried:%s",
		s.name, install, s.report.String())
}

// try opens a file that was built for a major version of CUDA, after the companion that it needs, if any.
func (s *search) try(dir string, major int, file, companion string) *Library {
	if dir != systemLoader {
		dir, _ = filepath.Abs(dir)
		file = filepath.Join(dir, file)
		if _, err := os.Stat(file); err != nil {
			return nil
		}
		// The loader does not look beside a library for those that it needs. If
		// this fails, the companion is elsewhere or the error below names it.
		if companion != "" && major <= s.driverMajor {
			if l, err := open(filepath.Join(dir, companion)); err == nil {
				defer l.close()
			}
		}
	}
	if err := s.checkMajor(file, major); err != nil {
		return s.passOver(err)
	}
	l, err := open(file)
	if err != nil {
		return s.passOver(err)
	}
	if err := s.accept(l); err != nil {
		l.close()
		return s.passOver(err)
	}
	return l
}

func (s *search) passOver(why error) *Library {
	fmt.Fprintf(&s.report, "\n    %v", why)
	return nil
}
