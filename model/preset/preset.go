// Package preset has the shapes of some well-known models, so that they can be timed with no download.
package preset

import (
	"embed"
	"os"
	"path/filepath"
	"strings"
)

//go:embed configs
var configs embed.FS

// Names lists the presets.
func Names() (names []string) {
	files, _ := configs.ReadDir("configs") // it is embedded
	for _, file := range files {
		names = append(names, strings.TrimSuffix(file.Name(), ".json"))
	}
	return names
}

// Write puts a preset's config.json in a folder.
func Write(name, dir string) error {
	config, err := configs.ReadFile("configs/" + name + ".json")
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600)
}
