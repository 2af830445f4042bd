package tablefile

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/text/encoding/unicode"

	"lockstep/internal/permanent"
	"lockstep/test/fixture"
)

func save(t testing.TB, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	fixture.Must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	fixture.Must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// dump gives each row as JSON, or as its fault.
func dump(ctx context.Context, s Source) (string, error) {
	table, err := Open(ctx, s)
	if err != nil {
		return "", err
	}
	var text []byte
	err = table.Read(ctx, table.Columns, func(b *Batch) bool {
		for row := range b.Rows {
			if fault := b.Faults[row]; fault != "" {
				text = append(text, strings.Replace(fault, " of "+s.Paths[0], "", 1)...)
			} else {
				text = AppendObject(text, table.Columns, b, row)
			}
			text = append(text, '\n')
		}
		return true
	})
	return string(text), err
}

func want(t *testing.T, s Source, rows ...string) {
	t.Helper()
	got, err := dump(t.Context(), s)
	if want := strings.Join(rows, "\n") + "\n"; err != nil || got != want {
		t.Errorf("got %v and\n%swant\n%s", err, got, want)
	}
}

func wantRefusal(t *testing.T, s Source, phrase string) {
	t.Helper()
	if _, err := dump(t.Context(), s); !errors.Is(err, permanent.ErrUsage) || !strings.Contains(err.Error(), phrase) {
		t.Errorf("got %v, want a refusal with %q", err, phrase)
	}
}

func one(t testing.TB, name, content string, wanted ...string) Source {
	return Source{Paths: []string{save(t, t.TempDir(), name, content)}, Wanted: wanted}
}

func TestCSVAsPeopleSaveIt(t *testing.T) {
	const clean = "id,text,n\n007,\"a, b; c\",1\n2,\"é \"\"q\"\"\nz\",\n"
	const semicolons = "id;text;n\r\n007;\"a, b; c\";1\r\n2;\"é \"\"q\"\"\r\nz\";\r\n"
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.NewReplacer(",1", "\t1", ",\"", "\t\"", ",t", "\tt", ",n", "\tn", ",\n", "\t\n").Replace(clean))
	var zipped bytes.Buffer
	z := gzip.NewWriter(&zipped)
	_, _ = z.Write([]byte(clean))
	fixture.Must(t, z.Close())
	packer, _ := zstd.NewWriter(nil)
	for name, content := range map[string]string{
		"clean": clean, "semicolons": "\ufeff" + semicolons, "hint": "sep=;\r\n" + semicolons, "UTF-16 with tabs": utf16,
		"padded title": "Reviews, 2024;;\r\n;;\r\n" + semicolons + ";;\r\n;;\r\n", "bare title": "Reviews\n\n\n" + clean,
		"title that is a column's name": "text\n" + clean, "old Mac": strings.ReplaceAll(clean, "\n", "\r"),
		"no last line ending": strings.TrimSuffix(clean, "\n"), "spaces in the header": strings.Replace(clean, ",text,n", ", text , n", 1),
		"more delimiters": strings.NewReplacer(",n\n", ",n,,\n", ",1\n", ",1,,\n").Replace(clean), "short row": strings.Replace(clean, "\",\n", "\"\n", 1),
		"typed": strings.NewReplacer(",t", ", t", ",n", ", n", ",\"", ", \"", ",1", ", 1").Replace(clean),
		"gzip":  zipped.String(), "zstd": string(packer.EncodeAll([]byte(clean), nil)),
	} {
		for _, wanted := range [][]string{{"text"}, nil} {
			t.Run(fmt.Sprint(name, wanted), func(t *testing.T) {
				want(t, one(t, "a.csv", content, wanted...), `{"id":"007","text":"a, b; c","n":"1"}`, `{"id":"2","text":"é \"q\"\nz","n":null}`)
			})
		}
	}
}

func TestOneColumnKeepsItsCommas(t *testing.T) {
	want(t, one(t, "a.csv", "text\nDoe, John\nRoe, Jane; Q\n\"a\nb\"\n", "text"), `{"text":"Doe, John"}`, `{"text":"Roe, Jane; Q"}`, `{"text":"a\nb"}`)
	want(t, one(t, "a.csv", "text\nplain\nDoe, John\nmore\n"), `{"text":"plain"}`, `{"text":"Doe, John"}`, `{"text":"more"}`)
}

func TestNoRowIsTakenForAnother(t *testing.T) {
	want(t, one(t, "a.csv", "id,Text,kind\n1,a,image\n2,b,text\n", "text"), `{"id":"1","Text":"a","kind":"image"}`, `{"id":"2","Text":"b","kind":"text"}`)
	want(t, one(t, "a.csv", "Text\na\ntext\n", "text"), `{"Text":"a"}`, `{"Text":"text"}`)
	want(t, one(t, "a.csv", ",text\n0,a\n1,b\n"), `{"Unnamed: 0":"0","text":"a"}`, `{"Unnamed: 0":"1","text":"b"}`)
	want(t, one(t, "a.csv", "id;text;\n1;a;\n2;b;note\n", "text"), `{"id":"1","text":"a","Unnamed: 2":null}`, `{"id":"2","text":"b","Unnamed: 2":"note"}`)
	const open = ` opens a quote that is not closed at the end of its cell; write a quote inside a cell as ""`
	want(t, one(t, "a.tsv", "id\ttext\n1\t\"Great\n2\tb\n3\t5\"\n", "text"), "line 2"+open, `{"id":"2","text":"b"}`, `{"id":"3","text":"5\""}`)
	want(t, one(t, "a.csv", "text,n\n\"a\nb \"c\" d\n2,3\n", "text"), "line 2"+open, "line 3 seems to be the rest of the row before it", `{"text":"2","n":"3"}`)
}

func TestABadRowCostsThatRow(t *testing.T) {
	want(t, one(t, "a.csv", "a,b\n5\" disk,1\n\n\"open,2\nx,3\n\"Great\" film,4\ny,5,6\n\xe9,7\n\"z\",8\n\"cut", "a"),
		`{"a":"5\" disk","b":"1"}`, `line 4 opens a quote that is not closed at the end of its cell; write a quote inside a cell as ""`, `{"a":"x","b":"3"}`,
		`{"a":"\"Great\" film","b":"4"}`, `line 7 has 3 cells, and the header has 2; put quotes around a cell that holds ','`,
		`line 8 is not valid UTF-8; save the file as "CSV UTF-8"`, `{"a":"z","b":"8"}`,
		`line 10 opens a quote that is not closed at the end of its cell; write a quote inside a cell as ""`)
	want(t, one(t, "a.csv", "a,b\n1,2\n"+strings.Repeat("x", 2*maxRowBytes)+",2\n3,4\n", "a"),
		`{"a":"1","b":"2"}`, "line 3 is longer than the limit of 16 MiB", `{"a":"3","b":"4"}`)
	want(t, one(t, "a.jsonl", "\ufeff{\"a\":1.50}\r\n\n[1]\n{\"b\":{\"c\": null},\"a\":\"x\"}"), `{"a":1.50}`, "line 3 is not one JSON object", `{"a":"x","b":{"c": null}}`)
}

func TestRefusals(t *testing.T) {
	for phrase, s := range map[string]Source{
		"could be split at":  one(t, "a.csv", "a,b;c\n1,2;3\n"),
		"two columns named":  one(t, "a.csv", "a,a\n1,2\n"),
		"is empty":           one(t, "a.csv", "\n"),
		"Excel":              one(t, "a.csv", "PK\x03\x04"),
		"JSON array":         one(t, "a.json", "[{}]"),
		"several lines":      one(t, "a.jsonl", "{\n\"a\": 1\n}\n"),
		"truncated or dama":  one(t, "a.parquet", "PAR1 and no more than this"),
		"no file matches":    {Paths: []string{t.TempDir() + "/*.csv"}},
		"has no file that":   {Paths: []string{t.TempDir()}},
		"must have the same": {Paths: append(one(t, "a.csv", "a,b\n1,2\n").Paths, one(t, "b.csv", "a,c\n1,2\n").Paths...)},
		"one format":         {Paths: append(one(t, "a.csv", "a,b\n1,2\n").Paths, one(t, "b.jsonl", "{}").Paths...)},
	} {
		wantRefusal(t, s, phrase)
	}
}

func TestFoldersAndGlobs(t *testing.T) {
	dir := t.TempDir()
	save(t, dir, "lang=fr%20CA/0.csv", "b,a\n4,3\n")
	save(t, dir, "lang=en/0.csv", "a,b\n1,2\n")
	for _, aside := range []string{"_SUCCESS", "README.md", ".hidden/0.csv", "_tmp/0.csv"} {
		save(t, dir, aside, "x")
	}
	want(t, Source{Paths: []string{dir}}, `{"a":"1","b":"2","lang":"en"}`, `{"a":"3","b":"4","lang":"fr CA"}`)
	want(t, Source{Paths: []string{dir + "/lang*/*.csv"}, Limit: 1}, `{"a":"1","b":"2","lang":"en"}`)
	want(t, Source{Paths: []string{dir + "/lang=en"}}, `{"a":"1","b":"2"}`)
	wantRefusal(t, Source{Paths: []string{dir, dir + "/lang=en/0.csv"}}, "twice")
}

func convert(t *testing.T, from Source, name string) Source {
	t.Helper()
	table, err := Open(t.Context(), from)
	fixture.Must(t, err)
	var out bytes.Buffer
	w, err := NewWriter(&out, name, table.Columns, table.Metadata)
	fixture.Must(t, err)
	fixture.Must(t, table.Read(t.Context(), table.Columns, func(b *Batch) bool {
		fixture.Must(t, w.Write(b))
		return true
	}))
	fixture.Must(t, w.Close())
	return one(t, name, out.String())
}

func TestJSONGetsTypesThatLoseNothing(t *testing.T) {
	from := one(t, "a.jsonl", `{"n":1,"big":9007199254740993,"mixed":1,"o":{"x":[1]},"e":{}}`+"\n"+`{"n":0.5,"big":0.5,"mixed":"1","o":{"y":true}}`)
	want(t, convert(t, from, "b.parquet"),
		`{"n":1.0,"big":"9007199254740993","mixed":"1","o":{"x":[1],"y":null},"e":"{}"}`, `{"n":0.5,"big":"0.5","mixed":"\"1\"","o":{"x":null,"y":true},"e":null}`)
}

func TestCSVRunsNoFormula(t *testing.T) {
	from := one(t, "a.jsonl", `{"=a":"=1+1","b":"-5","c":-2.5,"d":" @x","e":"-2+3","f":[1]}`)
	text, err := os.ReadFile(convert(t, from, "b.csv").Paths[0])
	if want := "\ufeff'=a,b,c,d,e,f\n'=1+1,-5,-2.5,' @x,'-2+3,[1]\n"; err != nil || string(text) != want {
		t.Errorf("got %q and %v", text, err)
	}
}

func TestSchemasGiveTypes(t *testing.T) {
	var got []string
	for _, c := range Properties([]byte(`{"$defs":{"K":{"enum":["a","b"]},"T":{"type":"object","properties":{"next":{"$ref":"#/$defs/T"}}}},"properties":{
		"k":{"$ref":"#/$defs/K"},"maybe":{"anyOf":[{"type":"integer"},{"type":"null"}]},"n":{"type":["number","integer"]},"any":{},
		"list":{"type":"array","items":{"type":"boolean"}},"tree":{"$ref":"#/$defs/T"},"map":{"type":"object","additionalProperties":{"type":"integer"}}}}`)) {
		got = append(got, fmt.Sprint(c.Name, " ", c.Type, " ", c.Shape.asJSON()))
	}
	want := "k utf8 false|maybe int64 false|n float64 false|any utf8 true|list list<element: bool, nullable> false|tree struct<next: utf8 nullable> false|map utf8 true"
	if strings.Join(got, "|") != want {
		t.Errorf("got %s", strings.Join(got, "|"))
	}
}

// The standard library writes the cells, and they must come back through every format.
func TestRandomCellsSurvive(t *testing.T) {
	pieces := []string{"a", "é", ",", ";", "\t", "\"", "\n", " ", "|", "x\"\""}
	for seed := range uint64(100) {
		rng := rand.New(rand.NewPCG(seed, 0))
		var text strings.Builder
		w := csv.NewWriter(&text)
		w.Comma, w.UseCRLF = []rune(",;\t")[seed%3], seed%2 == 0
		_ = w.Write([]string{"p", "q"})
		var rows []string
		for range 1 + rng.IntN(1+int(seed/99)*3*batchRows+9) {
			cells := []string{"k", "k"}
			for range rng.IntN(9) {
				cells[rng.IntN(2)] += pieces[rng.IntN(len(pieces))]
			}
			if strings.Contains(cells[0]+cells[1], "\n") { // with tabs too, its lines could be rows of a TSV file that has stray quotes
				cells[0], cells[1] = strings.ReplaceAll(cells[0], "\t", ""), strings.ReplaceAll(cells[1], "\t", "")
			}
			_ = w.Write(cells)
			rows = append(rows, fmt.Sprintf(`{"p":%q,"q":%q}`, cells[0], cells[1]))
		}
		w.Flush()
		s := one(t, "a.csv", text.String(), "p")
		want(t, convert(t, convert(t, convert(t, s, "b.parquet"), "c.jsonl.zst"), "d.tsv.gz"), rows...)
	}
}

func TestAnEditIsNoticed(t *testing.T) {
	s := one(t, "a.csv", "a,b\n1,2\n")
	table, err := Open(t.Context(), s)
	fixture.Must(t, err)
	save(t, "", s.Paths[0], "a,b\n1,22\n")
	if err := table.Read(t.Context(), table.Columns, func(*Batch) bool { return true }); !errors.Is(err, ErrChanged) || !errors.Is(table.Verify(), ErrChanged) {
		t.Errorf("got %v", err)
	}
}

func FuzzText(f *testing.F) {
	for _, seed := range []string{"a,b\n\"x\ny\",\"\n1,2", "sep=;\ra;b\r\"", "t\n\n\"\n\"\"\n", `{"a":[{"b":1},{"b":"c"}]}` + "\n{\"a\":[[]]}"} {
		f.Add(seed)
	}
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, text string) {
		s := Source{Paths: []string{save(t, dir, "a.txt", text)}, Wanted: []string{"a"}}
		rows, err := dump(t.Context(), s)
		if err != nil && !errors.Is(err, permanent.ErrUsage) {
			t.Fatal(err)
		}
		if table, err := Open(t.Context(), s); err == nil && rows != "" && len(table.Columns) > 0 {
			again, err := dump(t.Context(), convert(t, s, "b.parquet"))
			if err != nil || strings.Count(again, "\n") != strings.Count(rows, "\n") {
				t.Fatalf("%v: %q became %q", err, rows, again)
			}
		}
	})
}
