package batchfile

import (
	"bytes"
	"compress/gzip"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"lockstep/internal/permanent"
	"lockstep/source/batchfile/internal/envelope"
)

func gzipped(text string) string {
	var buf bytes.Buffer
	w := gzip.NewWriter(&buf)
	_, _ = w.Write([]byte(text))
	_ = w.Close()
	return buf.String()
}

func utf16(order unicode.Endianness, text string) string {
	encoded, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
	return encoded
}

func TestInputAsPeopleSaveIt(t *testing.T) {
	a, b := requestLine("é", "日本語 😀"), requestLine("b", "2")
	plain, windows := a+"\n"+b+"\n", a+"\r\n"+b+"\r\n"
	o := newJob(t, a, b)
	want := unbroken(t, o, jobA)
	for name, content := range map[string]string{
		"BOM":                  "\ufeff" + plain,
		"joined with BOMs":     "\ufeff" + a + "\n\ufeff" + b,
		"CRLF":                 windows,
		"CR":                   a + "\r" + b + "\r",
		"CR, then CRLF":        a + " \r" + b + "\r\n",
		"CR as spacing":        strings.Replace(plain, ",", ",\r", 1),
		"CR after a long line": strings.Replace(a, ",", ","+strings.Repeat(" ", 2*bufferSize), 1) + "\r" + b,
		"CR in UTF-16":         utf16(unicode.LittleEndian, a+"\r"+b),
		"no final newline":     a + "\n" + b,
		"blank lines":          " " + a + "\t\n" + b + "\n\n \r\n",
		"UTF-16LE":             utf16(unicode.LittleEndian, windows),
		"UTF-16BE":             utf16(unicode.BigEndian, plain),
		"gzip":                 gzipped(plain),
		"gzip members":         gzipped(a+"\n") + gzipped(b),
		"gzip of UTF-16":       gzipped(utf16(unicode.LittleEndian, windows)),
	} {
		t.Run(name, func(t *testing.T) {
			write(t, o.Input, content)
			equal(t, "output", unbroken(t, o, jobA), want)
		})
	}
}

func TestOtherFilesGetOneMessage(t *testing.T) {
	a, b := requestLine("a", "1"), requestLine("b", "2")
	o := newJob(t)
	for name, tc := range map[string]struct{ content, says string }{
		"empty":                   {"", "holds no requests"},
		"blank":                   {"\ufeff\n \r\n", "holds no requests"},
		"empty gzip":              {gzipped(""), "holds no requests"},
		"array":                   {"[" + a + "," + b + "]", "JSON array"},
		"array in lines":          {"[\n" + a + ",\n" + b + "\n]\n", "JSON array"},
		"wrapped array":           {"{\"requests\": [\n" + a + ",\n" + b + "\n]}\n", "JSON array"},
		"pretty":                  {"{\n  \"custom_id\": \"a\"\n}\n", "spread over several lines"},
		"CSV":                     {"custom_id,prompt\na,hello\n", `CSV, beginning with "custom_id,prompt"`},
		"UTF-16 unmarked":         {utf16(unicode.LittleEndian, a)[2:], "byte order mark"},
		"pretty around a request": {"{\n\"a\":\n" + a + "\n}\n", "spread over several lines"},
		"other objects":           {"\n{\"text\":\"hi\"}\n", "line 2: the line has neither url and body, nor one of prompt"},
	} {
		t.Run(name, func(t *testing.T) {
			write(t, o.Input, tc.content)
			wantRefusal(t, o, jobA, tc.says, "expected JSONL")
		})
	}
}

func TestTruncatedGzipIsRefused(t *testing.T) {
	o := newJob(t)
	whole := gzipped(jsonl(numbered(3)))
	for cut := 2; cut < len(whole); cut++ {
		write(t, o.Input, whole[:cut])
		wantRefusal(t, o, jobA, "truncated or damaged gzip")
	}
}

func TestBadLineCostsThatLineOnly(t *testing.T) {
	withBody := func(body string) string { return `{"url":"/","body":` + body + `,"custom_id":"x"}` }
	nested := func(depth int) string {
		return withBody(`{"a":` + strings.Repeat("[", depth-2) + strings.Repeat("]", depth-2) + `}`)
	}
	cases := []struct{ line, want, says string }{
		{`[1, 2]`, "null !invalid_request", "not a JSON object"},
		{`hello`, "null !invalid_json", "at byte 1"},
		{`{"custom_id":"x","body":{"prompt":"cut`, "x !invalid_json", "ends before"},
		{withBody(`{}`) + ",", "x !invalid_json", "no comma after it"},
		{withBody(`{"a":1,}`), "null !invalid_json", "at byte"},
		{withBody(`{"prompt":"caf` + "\xe9" + `"}`), "x !invalid_json", "not valid UTF-8"},
		{withBody(`{"prompt":"\ud83d."}`), "x !invalid_json", "surrogate"},
		{withBody(`{"seed":1,"s\u0065ed":2}`), "x !invalid_json", `"seed" appears twice`},
		{`{"custom_id":"x","custom_id":"y"}`, "null !invalid_json", "appears twice"},
		{`{"custom_id":"` + "\xff" + `"}`, "null !invalid_json", "UTF-8"},
		{nested(envelope.MaxDepth + 1), "x !invalid_json", "limit of 128"},
		{requestLine("x", strings.Repeat("p", envelope.MaxLineBytes)), "x !line_too_long", "16 MiB"},
		{`{"url":"/","body":{}}`, "null !invalid_request", "custom_id is missing"},
		{`{"custom_id":[7],"url":"/","body":{}}`, "null !invalid_request", "must be a number, or a string"},
		{`{"custom_id":"","url":"/","body":{}}`, "null !invalid_request", "not empty"},
		{`{"method":"GET","custom_id":"x","url":"/","body":{}}`, "x !invalid_request", `not "GET"`},
		{`{"method":1,"custom_id":"x","url":"/","body":{}}`, "x !invalid_request", "POST"},
		{`{"custom_id":"x","body":{}}`, "x !invalid_request", "url must"},
		{withBody(`"{}"`), "x !invalid_request", "body must"},
		{`{"custom_id":"x","url":"/","body":{},"Seed":1}`, "x !invalid_request", `unknown key "Seed"`},
		{nested(envelope.MaxDepth), "x @0", ""},
		{requestLine("x", "again"), "x !duplicate_custom_id", `"x": line 21 already`},
		{requestLine("x", "again"), "x !duplicate_custom_id", `"x": line 21 already`},
		{`{"custom_id":"\n\u0022","method":null,"url":"/","body":{}}`, "\n\" @0", ""},
		{`{"custom_id":7.0,"url":"/","body":{}}`, "7 @0", ""},
		{requestLine("7", "again"), "7 !duplicate_custom_id", "already"},
		{requestLine("y", "") + "\r" + requestLine("z", ""), "y !invalid_json", "a CR alone"},
	}
	var lines []string
	for _, tc := range cases {
		lines = append(lines, tc.line)
	}
	out := unbroken(t, newJob(t, lines...), jobA)
	parsed, short, ids := parseOutput(t, out), digest(t, out), map[string]bool{}
	equal(t, "lines", len(parsed), len(cases))
	for i, tc := range cases {
		number, got, _ := strings.Cut(short[i], " ")
		if got != tc.want || parsed[i].Lockstep.Line != i+1 {
			t.Errorf("line %d: got %q, want %q", i+1, short[i], tc.want)
		} else if e := parsed[i].Error; e != nil && (!strings.HasPrefix(e.Message, "input line "+number+": ") || !strings.Contains(e.Message, tc.says)) {
			t.Errorf("line %d: message %q does not say %q", i+1, e.Message, tc.says)
		}
		ids[parsed[i].ID] = true
	}
	equal(t, "distinct ids", len(ids), len(cases))
}

func TestInvalidUTF16IsNotRepaired(t *testing.T) {
	o := newJob(t)
	write(t, o.Input, strings.Replace(utf16(unicode.BigEndian, jsonl(requests("a=#", "b=2"))), "\x00#", "\xd8\x3d", 1))
	equal(t, "output", digest(t, unbroken(t, o, jobA)), []string{"1 a !invalid_json", "2 b 2@0"})
}

// Any file is either refused, or gives an output that a second run finds complete.
func FuzzInput(f *testing.F) {
	text := jsonl(append(requests("a=1", "a=2"), "[", `{"custom_id":"b"`))
	for _, seed := range []string{text, gzipped(text), utf16(unicode.LittleEndian, text), "a,b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content string) {
		o := newJob(t)
		write(t, o.Input, content)
		if _, err := drive(t.Context(), o, jobA, all); err != nil {
			wantError(t, err, permanent.ErrUsage)
			return
		}
		lines := parseOutput(t, read(t, o.Output))
		again := open(t, o)
		if c := again.Counts(); c.Total != len(lines) || c.Pending == 0 && !again.complete {
			t.Fatalf("%d lines, and then %+v", len(lines), c)
		}
	})
}

func TestNoReaderSplitsAnOutputLine(t *testing.T) {
	const breaks = "\u0085\u2028\u2029"
	out := unbroken(t, newJob(t, `{"custom_id":"`+breaks+`","prompt":"`+breaks+`"}`), jobA)
	if strings.ContainsAny(out, breaks) {
		t.Errorf("the output is %q", out)
	}
	equal(t, "output", digest(t, out), []string{"1 " + breaks + " " + breaks + "@0"})
}
