package model_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"lockstep/model"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

// eachAtLoad tests copies of some families, whose references are for weights that are quantised as they load.
func eachAtLoad(t *testing.T, test func(t *testing.T, dir string)) {
	data, err := os.ReadFile(fixture.Dir("at-load/families.json"))
	fixture.Must(t, err)
	var families map[string][]map[string]any
	fixture.Must(t, json.Unmarshal(data, &families))
	for name, references := range families {
		for _, changes := range references {
			t.Run(fmt.Sprint(name, "-", changes["quantization"]), func(t *testing.T) {
				test(t, fixture.Copy(t, filepath.Join("families", name), "reference.json", changes))
			})
		}
	}
}

func TestQuantizingAtLoadMatchesTransformers(t *testing.T) {
	eachAtLoad(t, func(t *testing.T, dir string) {
		for _, s := range []setup{exact, {ranks: 3, cpu: exact.cpu, Options: modeltest.Options{Split: model.ByInput}}} {
			if err := s.run(t, dir).MatchFloat32(); err != nil {
				t.Errorf("%+v: %v", s, err)
			}
		}
	})
}

func TestQuantizingAtLoadGivesTheSameBitsAtAnySplit(t *testing.T) {
	if testing.Short() {
		t.Skip("runs every checkpoint a dozen times")
	}
	eachAtLoad(t, sameBitsAtAnySplit)
}
