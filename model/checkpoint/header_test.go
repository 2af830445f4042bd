package checkpoint

import (
	"bytes"
	"math/big"
	"strings"
	"testing"
)

func parse(file []byte) ([]entry, error) { return readHeader(bytes.NewReader(file), int64(len(file))) }

// damagedHeaders each precede 8 bytes of data, and map to a part of their error.
var damagedHeaders = map[string]string{
	`{"a":`: "damaged header",
	`[]`:    "damaged header",
	`{"a":{"dtype":"\u001b[2J","shape":[2],"data_offsets":[0,8]}}`:                                              `impossible dtype "\x1b[2J"`,
	`{"a\u009b\n":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}`:                                            `impossible tensor name "a\u009b\n"`,
	`{"a":{"shape":[2],"data_offsets":[0,8]}}`:                                                                  "no dtype",
	`{"a":{"dtype":"F32","shape":[2],"data_offsets":[0]}}`:                                                      "impossible data_offsets",
	`{"a":{"dtype":"F32","shape":[2],"data_offsets":[-8,0]}}`:                                                   "impossible data_offsets",
	`{"a":{"dtype":"X","shape":[2],"data_offsets":[8,0]}}`:                                                      "impossible data_offsets",
	`{"a":{"dtype":"X","shape":[2],"data_offsets":[0,9223372036854775807]}}`:                                    "impossible data_offsets",
	`{"a":{"dtype":"F32","shape":[-1,-2],"data_offsets":[0,8]}}`:                                                "impossible shape",
	`{"a":{"dtype":"F32","shape":[4611686018427387906],"data_offsets":[0,8]}}`:                                  "impossible shape",
	`{"a":{"dtype":"F32","shape":[3],"data_offsets":[0,8]}}`:                                                    "takes 12 bytes, not 8",
	`{"a":{"dtype":"F32","shape":[1],"data_offsets":[4,8]}}`:                                                    "tensor a starts at",
	`{"a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}`:                                                    "4 stray bytes",
	`{"a":{"dtype":"U8","shape":[8],"data_offsets":[0,8]},"b":{"dtype":"U8","shape":[4],"data_offsets":[4,8]}}`: "tensor b starts at",
}

func TestDamagedHeaders(t *testing.T) {
	for header, want := range damagedHeaders {
		_, err := parse(frame(header, make([]byte, 8)))
		wantError(t, err, want)
	}
}

func TestHugeHeadersAreRefused(t *testing.T) {
	for want, header := range map[string]string{
		"reads at most":          "{}" + strings.Repeat(" ", maxReadHeaderBytes),
		"its description takes":  `{"a":{"dtype":"F32","shape":[` + strings.Repeat("1,", 1000) + `2],"data_offsets":[0,8]}}`,
		"impossible tensor name": `{"` + strings.Repeat("a", 2000) + `":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}`,
	} {
		_, err := parse(frame(header, make([]byte, 8)))
		wantError(t, err, want)
	}
}

func TestFileCutAtEveryByte(t *testing.T) {
	file := encode(embed, norm)
	for n := range file {
		_, err := parse(file[:n])
		wantError(t, err, "is truncated")
	}
}

func TestUnusualTensorsAreAccepted(t *testing.T) {
	entries, err := parse(encode(
		stored{"scalar", "F32", []int{}, noise(1, 4)},
		stored{"empty", "F16", []int{0, 7}, nil},
		stored{"packed", "F4", []int{6}, noise(1, 3)},
	))
	if err != nil || len(entries) != 3 {
		t.Errorf("got %v, %v", entries, err)
	}
}

// FuzzReadHeader checks what Matrix relies on: an accepted tensor lies inside
// the file, overlaps no other, and is as long as its shape says.
func FuzzReadHeader(f *testing.F) {
	f.Add(encode(embed, norm, head, quant))
	for header := range damagedHeaders {
		f.Add(frame(header, make([]byte, 8)))
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		entries, _ := parse(file)
		end := int64(lengthBytes)
		for _, e := range entries {
			if e.begin < end || e.end < e.begin || e.end > int64(len(file)) {
				t.Fatalf("%+v follows byte %d in a file of %d", e, end, len(file))
			}
			end = e.end
			if dtype, ok := floatTypes[e.dtype]; ok {
				length := big.NewInt(int64(dtype.Size()))
				for _, n := range e.shape {
					length.Mul(length, big.NewInt(n))
				}
				if length.Cmp(big.NewInt(e.end-e.begin)) != 0 {
					t.Fatalf("%+v should take %v bytes", e, length)
				}
			}
		}
	})
}
