package main

import (
	"bytes"
	"os"
	"strings"
	"testing"
	"testing/fstest"
)

func TestTwinsAreFresh(t *testing.T) {
	want, err := generate(os.DirFS(".."))
	if err != nil {
		t.Fatal(err)
	}
	got, err := os.ReadFile("../twins.go")
	if err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(got, want) {
		t.Fatal("device/cuda/kernels/twins.go is stale; run scripts/build-kernels and commit it")
	}
}

func fromSource(source string) (string, error) {
	text, err := generate(fstest.MapFS{"a.cuh": {Data: []byte(source)}})
	return strings.Join(strings.Fields(string(text)), " "), err
}

func TestEachFormIsTranslated(t *testing.T) {
	got, err := fromSource(`
constexpr int kLow = 2, kMask = (1 << kLow) - 1;  // constexpr int kHidden = 0;
enum { kOne = 1, kTwo };
struct Cell {
  int row, kv_head;  // a comment; with a semicolon
  float share;
};
struct Private {
  double sum;
};
extern "C" __global__ void __launch_bounds__(kLow* 32, 4)
    fill_cells(Cell* cells, const void* src,
               int64_t src_stride) {}
#define SCALE_KERNEL(name, by) \
  extern "C" __global__ void name(float* x, uint32_t n) {}
SCALE_KERNEL(scale_2, 2)
SCALE_KERNEL(scale_3, 3)
`)
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"( Low = 2 Mask = (1 << Low) - 1 One = 1 Two = 2 )",
		"type Cell struct { Row int32 KVHead int32 Share float32 }",
		"type FillCellsArgs struct { Cells Pointer[Cell] Src Address SrcStride int64 }",
		"type ScaleArgs struct { X Address N uint32 }",
		"Scale3 Kernel[ScaleArgs] = iota",
		`Scale3: {"scale_3", offsetsOfScaleArgs}`,
		"{ unsafe.Offsetof(ScaleArgs{}.X), unsafe.Offsetof(ScaleArgs{}.N), }",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("%q is missing from: %s", want, got)
		}
	}
	if strings.Contains(got, "Private") {
		t.Error("a struct that no kernel takes has a twin")
	}
}

func TestWhatCannotBeTranslatedIsRefused(t *testing.T) {
	const kernel = `extern "C" __global__ void f`
	for source, want := range map[string]string{
		"constexpr int kA = 1 << 2 + 3;":                          "something else in Go",
		"enum { kA = kB };":                                       "plain number",
		kernel + "(double x) {}":                                  "x is a double",
		kernel + "(float** x) {}":                                 "not a type and a name",
		"  " + kernel + "(int x) {}":                              "only 0 of its 1 kernels",
		"struct R {\n  int* p;\n};\n" + kernel + "(R* r) {}":      "p is a pointer",
		"struct R {\n  int a, b[2];\n};\n" + kernel + "(R* r) {}": "not a type and a name",
	} {
		if _, err := fromSource(source); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error that says %q", source, err, want)
		}
	}
}
