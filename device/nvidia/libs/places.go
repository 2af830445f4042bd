//go:build cuda

package libs

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
)

// systemLoader stands among the folders for the loader's own search.
const systemLoader = "the system's loader (ldconfig -p)"

// places lists the folders in which to look for a library, best first.
// pipName is its folder in pip's CUDA 12 layout.
func places(pipName string) []string {
	dirs := append(filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")), systemLoader)

	target := "x86_64-linux"
	if runtime.GOARCH == "arm64" {
		target = "sbsa-linux"
	}
	for _, root := range []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH"), "/usr/local/cuda", os.Getenv("CONDA_PREFIX")} {
		if root != "" {
			dirs = append(dirs, filepath.Join(root, "lib64"), filepath.Join(root, "lib"), filepath.Join(root, "targets", target, "lib"))
		}
	}
	for _, site := range sitePackages() {
		dirs = append(dirs, filepath.Join(site, "nvidia", "cu13", "lib"), filepath.Join(site, "nvidia", pipName, "lib"))
	}

	var unique []string
	for _, dir := range dirs {
		if dir != "" && !slices.Contains(unique, dir) {
			unique = append(unique, dir)
		}
	}
	return unique
}

// sitePackages lists the existing folders into which pip may have installed.
func sitePackages() []string {
	prefixes := []string{os.Getenv("VIRTUAL_ENV"), os.Getenv("CONDA_PREFIX")}
	if python, err := exec.LookPath("python3"); err == nil {
		prefix := filepath.Dir(filepath.Dir(python))
		prefixes = append(prefixes, prefix)
		if filepath.Base(filepath.Dir(python)) == "shims" { // pyenv
			versions, _ := filepath.Glob(filepath.Join(prefix, "versions", "*"))
			prefixes = append(prefixes, versions...)
		}
		if home, err := os.UserHomeDir(); err == nil {
			prefixes = append(prefixes, filepath.Join(home, ".local"))
		}
		if base, err := filepath.EvalSymlinks(python); err == nil {
			prefix = filepath.Dir(filepath.Dir(base))
			prefixes = append(prefixes, filepath.Join(prefix, "local"), prefix) // a system's pip installs under /usr/local
		}
	}
	var sites []string
	for _, prefix := range prefixes {
		if prefix != "" {
			found, _ := filepath.Glob(filepath.Join(prefix, "lib*", "python3*", "*-packages"))
			sites = append(sites, found...)
		}
	}
	return sites
}
