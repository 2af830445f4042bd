package docs

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// sourceFiles lists, from the repository's root, the files that have one of these extensions.
// It leaves out hidden folders and what builds leave behind.
func sourceFiles(t *testing.T, extensions ...string) []string {
	t.Helper()
	var files []string
	err := fs.WalkDir(os.DirFS(fixture.Root()), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		hidden := strings.HasPrefix(entry.Name(), ".") && path != "." && path != ".ci"
		if entry.IsDir() && (hidden || slices.Contains([]string{"dist", "shared", "python/build"}, path)) {
			return fs.SkipDir
		}
		// The file "lockstep" is the binary that the README builds.
		if entry.Type().IsRegular() && path != "lockstep" && slices.Contains(extensions, filepath.Ext(path)) {
			files = append(files, path)
		}
		return nil
	})
	fixture.Must(t, err)
	if len(files) == 0 {
		t.Fatalf("found no file of %q", extensions)
	}
	return files
}

// resolve checks a path from the repository's root, and its anchor if it has one.
func resolve(t *testing.T, path, anchor string) error {
	t.Helper()
	full := filepath.Join(fixture.Root(), path)
	if _, err := os.Stat(full); err != nil {
		return fmt.Errorf("there is no %s", path)
	}
	if anchor != "" && !slices.Contains(readPage(t, full).anchors(), anchor) {
		return fmt.Errorf("%s has no heading #%s", path, anchor)
	}
	return nil
}

func TestLinksLeadSomewhere(t *testing.T) {
	linked := map[string]bool{}
	pages := sourceFiles(t, ".md")
	for _, from := range pages {
		for _, target := range readPage(t, filepath.Join(fixture.Root(), from)).links() {
			relative, anchor, _ := strings.Cut(target, "#")
			path := from
			if relative != "" {
				path = filepath.Join(filepath.Dir(from), relative)
				linked[path] = true
			}
			if err := resolve(t, path, anchor); err != nil {
				t.Errorf("%s: %v", from, err)
			}
		}
	}
	for _, path := range pages {
		if strings.HasPrefix(path, "docs/") && !linked[path] {
			t.Errorf("no page links to %s", path)
		}
	}
}

func TestPagesNamedInCodeExist(t *testing.T) {
	named := regexp.MustCompile(`(?:^|[^/\w])(docs/[\w/-]+\.md)(?:#([\w-]+))?`)
	for _, from := range sourceFiles(t, "", ".go", ".py", ".cu", ".cuh", ".h", ".c", ".cc", ".proto", ".yml", ".yaml", ".toml", ".sbatch") {
		text, err := os.ReadFile(filepath.Join(fixture.Root(), from))
		fixture.Must(t, err)
		if !strings.Contains(string(text), "docs/") {
			continue
		}
		for _, match := range named.FindAllStringSubmatch(string(text), -1) {
			if err := resolve(t, match[1], match[2]); err != nil {
				t.Errorf("%s: %v", from, err)
			}
		}
	}
}

// The developers' pages point into the code by path, so they go stale when a file moves.
func TestCodeNamedInPagesExists(t *testing.T) {
	named := regexp.MustCompile("`([a-z0-9]+)(/[\\w/.-]*)`")
	for _, from := range sourceFiles(t, ".md") {
		if !strings.HasPrefix(from, "docs/dev/") && from != "CONTRIBUTING.md" {
			continue
		}
		prose := strings.Join(readPage(t, filepath.Join(fixture.Root(), from)).prose, "\n")
		for _, match := range named.FindAllStringSubmatch(prose, -1) {
			if resolve(t, match[1], "") != nil {
				continue // not one of this repository's folders, as in encoding/json
			}
			if err := resolve(t, match[1]+match[2], ""); err != nil {
				t.Errorf("%s: %v", from, err)
			}
		}
	}
}
