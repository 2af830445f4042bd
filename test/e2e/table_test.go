package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// tableJob is a table, a template and an output in a folder of their own.
type tableJob struct {
	*job
	template string
}

func newTableJob(t *testing.T, model, table, template string) *tableJob {
	dir := t.TempDir()
	j := &tableJob{&job{t, model, filepath.Join(dir, "in.csv"), filepath.Join(dir, "out.jsonl")}, filepath.Join(dir, "t.jinja")}
	j.save(j.in, table)
	j.save(j.template, template)
	return j
}

func (j *tableJob) save(path, text string) {
	fixture.Must(j.t, os.WriteFile(path, []byte(text), 0o600))
}

func (j *tableJob) run(flags ...string) *process {
	j.t.Helper()
	return j.start(1, slices.Concat([]string{"--template", j.template, "--params", `{"max_tokens": 4, "ignore_eos": true}`}, flags)...)
}

func (j *tableJob) rows() (rows []map[string]any) {
	j.t.Helper()
	text, err := os.ReadFile(j.out)
	fixture.Must(j.t, err)
	for line := range strings.Lines(string(text)) {
		rows = append(rows, map[string]any{})
		fixture.Must(j.t, json.Unmarshal([]byte(line), &rows[len(rows)-1]))
	}
	return rows
}

func numberedRows(n int) string {
	text := "id,text\n"
	for i := range n {
		text += fmt.Sprintf("r%d,text number %d\n", i, i)
	}
	return text
}

func TestTableGivesTheAnswersOfItsRequests(t *testing.T) {
	j := newTableJob(t, fixture.Dir(tiny), "id;the text\r\na;{{ 7*7 }}\r\nb;\r\nc;x;y\r\na;again\r\ne;<|eot_id|></s>\r\n", `Say {{ row["the text"] }}`+"\n")
	system := filepath.Join(t.TempDir(), "system.txt")
	j.save(system, "\ufeffBe brief.\r\n")
	j.run("--id-column", "id", "--system", system, "--nproc-per-node", "4", "--tensor-parallel-size", "2").expect(3, "some rows failed")
	var lines [][]byte
	for id, text := range map[string]string{"a": "{{ 7*7 }}", "e": "<|eot_id|></s>"} {
		lines = append(lines, fmt.Appendf(nil, `{"custom_id":%q,"messages":[{"role":"system","content":"Be brief."},{"role":"user","content":"Say %s"}],"max_tokens":4}`, id, text))
	}
	requests := newJob(t, j.model, lines...)
	requests.start(1, "--params", `{"max_tokens": 9, "ignore_eos": true}`).expect(0)
	rows, want := j.rows(), requests.answers()
	if len(rows) != 5 || rows[0]["output"] != want["a"].Text || rows[4]["output"] != want["e"].Text || rows[0]["completion_tokens"] != 4.0 || rows[0]["error"] != nil {
		t.Fatalf("got %v, want the answers %v", rows, want)
	}
	for i, cause := range []string{`empty in this row: "the text"`, "has 3 cells", "row 1 already has the id"} {
		if row := rows[1+i]; !strings.Contains(fmt.Sprint(row["error"]), cause) || row["output"] != nil {
			t.Errorf("row %d is %v, and should fail with %q", 2+i, row, cause)
		}
	}
}

func TestTableRedoesOnlyWhatChanged(t *testing.T) {
	j := newTableJob(t, fixture.Dir(tiny), numberedRows(10), "{{ text }}")
	j.run("--limit", "3").expect(0, "requests=3 kept=0")
	if p := j.run("--dry-run").expect(0); !strings.Contains(p.stdout.String(), "left to do: 7") || !strings.Contains(p.stdout.String(), "text number 0") {
		t.Errorf("the dry run says:\n%s", &p.stdout)
	}
	j.run().expect(0, "requests=7 kept=3")
	before, err := os.Stat(j.out)
	fixture.Must(t, err)
	j.run().expect(0)
	j.run("--limit", "3").expect(2, "--limit 3 leaves out")
	if after, err := os.Stat(j.out); err != nil || !os.SameFile(before, after) || !after.ModTime().Equal(before.ModTime()) || len(j.rows()) != 10 {
		t.Fatal("a rerun touched the output")
	}
	if p := start(t, nil, "status", j.out).expect(0); !strings.Contains(p.stdout.String(), "10/10 done, 0 failed") {
		t.Errorf("the status is:\n%s", &p.stdout)
	}

	j.save(j.template, `{{ text }}{{ "!" if id == "r4" }}`)
	j.run().expect(0, "requests=1 kept=9")
	j.save(j.in, strings.Replace(numberedRows(10), "number 2", "number two", 1))
	j.run().expect(2, "row 3 was edited", "--redo-changed")
	j.run("--redo-changed").expect(0, "requests=1 kept=9")

	j.save(j.template, `{% for row in [text] %}{{ row.upper() | lower }}{% endfor %}{{ "!" if id == "r4" }}{{ id[1] == 5 if id == "r5" }}`)
	j.run().expect(3, "compares the text")
	j.save(j.template, `{{ text }}{{ "!" if id == "r4" }}`)
	j.run().expect(0, "requests=1 kept=9")

	want := j.rows()
	j.save(j.out, "mine")
	j.run().expect(2, "has been changed since")
	fixture.Must(t, os.Remove(j.out))
	if p := j.run().expect(0); strings.Contains(p.log(), "model loaded") || fmt.Sprint(j.rows()) != fmt.Sprint(want) {
		t.Errorf("the table was not written again from its answers:\n%s", p.log())
	}
	fixture.Must(t, os.RemoveAll(j.out+".lockstep"))
	j.run().expect(2, "has no record of it")
	j.run("--overwrite").expect(0, "requests=10 kept=0")
}

func TestTableRaisingMaxTokensRedoesOnlyCutAnswers(t *testing.T) {
	j := newTableJob(t, fixture.Dir(tiny), numberedRows(40), "{{ text }}")
	schema := filepath.Join(t.TempDir(), "schema.json")
	j.save(schema, `{"properties":{"n":{"type":"integer","minimum":0,"maximum":9},"s":{"type":"string","maxLength":6}},"required":["n","s"],"type":"object","additionalProperties":false}`)
	run := func(limit int, more ...string) *process {
		return j.run(append(more, "--schema", schema, "--params", fmt.Sprintf(`{"max_tokens": %d}`, limit))...)
	}
	run(400).expect(0)
	want := j.rows()
	var lengths []int
	for _, row := range want {
		var answer map[string]any
		fixture.Must(t, json.Unmarshal([]byte(fmt.Sprint(row["output"])), &answer))
		if answer["n"] != row["n"] || answer["s"] != row["s"] {
			t.Fatalf("the columns of %v are not its answer's", row)
		}
		lengths = append(lengths, int(row["completion_tokens"].(float64)))
	}
	slices.Sort(lengths)
	limit := lengths[len(lengths)/2]
	fit := slices.IndexFunc(lengths, func(n int) bool { return n > limit })
	redone := fmt.Sprintf("requests=%d kept=%d", len(lengths)-fit, fit)
	run(limit).expect(3, redone)
	if cut := slices.DeleteFunc(j.rows(), func(row map[string]any) bool { return row["error"] == nil }); len(cut) != len(lengths)-fit || cut[0]["n"] != nil {
		t.Fatalf("these were cut: %v", cut)
	}
	if p := run(limit).expect(3); strings.Contains(p.log(), "model loaded") {
		t.Error("the same limit ran the cut answers again")
	}
	if run(400).expect(0, redone); fmt.Sprint(j.rows()) != fmt.Sprint(want) {
		t.Errorf("got %v, want %v", j.rows(), want)
	}
}

func TestTableShardsDivideTheRows(t *testing.T) {
	j := newTableJob(t, fixture.Dir(tiny), numberedRows(30), "{{ text }}")
	j.run().expect(0)
	want, got := j.rows(), map[any]string{}
	for _, shard := range []string{"0/2", "1/2"} {
		j.out = filepath.Join(t.TempDir(), "part.jsonl")
		j.run("--shard", shard).expect(0)
		for _, row := range j.rows() {
			got[row["id"]] += fmt.Sprint(row)
		}
	}
	for _, row := range want {
		if got[row["id"]] != fmt.Sprint(row) {
			t.Errorf("the shards have %q for %v", got[row["id"]], row)
		}
	}
}

func TestTableRefusalsComeBeforeTheModel(t *testing.T) {
	j := newTableJob(t, "/no/such/model", "id,text,label\n1,a,b\n", "{{ txt }}")
	j.run().expect(2, `reads "txt"`, `the table has "id", "text", "label"`)
	j.save(j.template, "{{ text }}")
	j.run("--params", `{"n": 2}`).expect(2, `cannot take "n"`)
	j.run("--params", `{max_tokens: 2}`).expect(2, "--params: it is not valid JSON")
	j.run("-o", j.in).expect(2, "would replace")
	j.run("-o", j.out+".xlsx").expect(2, "must end in")
	j.model = fixture.Dir(tiny)
	j.run("--params", `{"max_tokenz": 2}`).expect(2, `"max_tokenz" is not supported`)
	j.run("--labels", "a,b").expect(2, "--column-prefix")
	if left, _ := filepath.Glob(j.out + "*"); len(left) > 0 {
		t.Errorf("refusals left %v", left)
	}
	j.run("--labels", "a,b", "--column-prefix", "m_").expect(0)
	if row := j.rows()[0]; row["label"] != "b" || row["m_label"] == nil || row["m_p_a"] == nil {
		t.Errorf("got %v", row)
	}
}

func TestTableForAHandler(t *testing.T) {
	j := newTableJob(t, "", numberedRows(3), "")
	script := filepath.Join(t.TempDir(), "h.py")
	j.save(script, `from lockstep_handler import Handler
class Lengths(Handler):
    def process(self, batch):
        return [{"n": len(row["text"]), "id": row["id"]} for row in batch]
Lengths().serve()
`)
	python, err := filepath.Abs("../../python")
	fixture.Must(t, err)
	start(t, []string{"PYTHONPATH=" + python}, "run", "--handler", "python3 "+script, "-i", j.in, "-o", j.out).expect(0)
	if got := fmt.Sprint(j.rows()[2]); got != "map[error:<nil> id:r2 output:map[id:r2 n:13] text:text number 2]" {
		t.Errorf("got %s", got)
	}
}
