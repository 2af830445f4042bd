package inventory

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const unset = "(unset)"

func setVisible(t *testing.T, value string) {
	t.Setenv(visibleVar, value)
	if value == unset {
		if err := os.Unsetenv(visibleVar); err != nil {
			t.Fatal(err)
		}
	}
}

func TestCountVisible(t *testing.T) {
	uuids := []string{"GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44"}
	for value, want := range map[string]int{
		unset: 4, "": 0, "-1": 0, "NoDevFiles": 0, "4": 0,
		"2": 1, "3,0": 2, " 1, 2": 2, "1gpu,2": 2, "0,1,": 2,
		"0,2,-1,1": 2, "0,7,1": 1, "0,,1": 1, "1,0,1": 0,
		"GPU-aa22,GPU-b": 2, "GPU-aa": 0, "GPU-c,GPU-aa,GPU-b": 1, "GPU-dd": 0, "GPU-b,GPU-bb": 0,
	} {
		setVisible(t, value)
		if got := countVisible(uuids); got != want {
			t.Errorf("%s=%q shows %d GPUs, want %d", visibleVar, value, got, want)
		}
	}
}

func TestPresent(t *testing.T) {
	for _, c := range []struct {
		files, visible string
		want           bool
	}{
		{"", unset, false},
		{"", "0", false},
		{"dev/nvidiactl dev/nvidia-uvm", unset, false},
		{"dev/nvidia3", unset, true},
		{"dev/nvidia3", "GPU-aa", true},
		{"dev/nvidia3", "9", true},
		{"dev/nvidia3", "", false},
		{"dev/nvidia3", "-1", false},
		{"proc/driver/nvidia/gpus/a", unset, false},
		{"proc/driver/nvidia/gpus/a usr/bin/nvidia-modprobe", unset, true},
		{"dev/dxg", unset, false},
		{"dev/dxg usr/lib/wsl/lib/libcuda.so.1", unset, true},
	} {
		root := t.TempDir()
		for file := range strings.FieldsSeq(c.files) {
			path := filepath.Join(root, file)
			if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, nil, 0o600)); err != nil {
				t.Fatal(err)
			}
		}
		setVisible(t, c.visible)
		if got := present(root); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
