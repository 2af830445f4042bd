package server

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"mime"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	"golang.org/x/text/encoding/unicode"

	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/test/fixture"
)

func TestFiles(t *testing.T) {
	s := newSite(t, nil)
	ids := []string{s.upload("zero"), s.upload("one"), s.post("purpose", "task", "file", "two").get("id")}
	page := s.ok("GET /v1/files?limit=2", "")
	expect(t, page.get("[data.#.id,has_more]"), asJSON([]any{[]string{ids[2], ids[1]}, true}))
	expect(t, s.ok("GET /v1/files?limit=1&after="+page.get("last_id"), "").get("[data.#.id,has_more]"), asJSON([]any{ids[:1], false}))
	expect(t, s.ok("GET /v1/files?purpose=batch&order=asc", "").get("data.#.id"), asJSON(ids[:2]))
	expect(t, s.ok("GET /v1/files/"+ids[0], "").get("[object,bytes,filename,purpose]"), `["file",4,"in.jsonl","batch"]`)
	expect(t, s.call("GET /v1/files/"+ids[0]+"/content", "", "Range", "bytes=1-2").body, "er")
	expect(t, s.ok("DELETE /v1/files/"+ids[0], "").get("deleted"), "true")
	s.refused(s.call("GET /v1/files/"+ids[0]+"/content", ""), 404, "not_found")
	expect(t, s.ok("GET /v1/files?order=asc&after="+ids[0], "").get("data.#.id"), asJSON(ids[1:]))

	const name = "a\r\nSet-Cookie: b\".html"
	body, contentType := form("f", "purpose", "batch", "file", "<p>")
	body = strings.Replace(body, `filename="f"`, "filename*=utf-8''"+strings.ReplaceAll(url.QueryEscape(name), "+", "%20"), 1)
	id := s.ok("POST /v1/files", body, "Content-Type", contentType, "Idempotency-Key", "k").get("id")
	expect(t, s.ok("POST /v1/files", body, "Content-Type", contentType, "Idempotency-Key", "k").get("id"), id)
	header := s.ok("GET /v1/files/"+id+"/content", "").header
	_, params, err := mime.ParseMediaType(header.Get("Content-Disposition"))
	fixture.Must(t, err)
	expect(t, params["filename"]+header.Get("Set-Cookie")+header.Get("Content-Type"), name+"application/octet-stream")
}

func TestAKeyBelongsToOneFile(t *testing.T) {
	state := t.TempDir()
	s := newSite(t, func(o *Options) { o.State = state })
	upload := func(name, purpose, content string) <-chan reply {
		body, contentType := form(name, "purpose", purpose, "file", content)
		return sendAside(s.request("POST /v1/files", strings.NewReader(body), "Content-Type", contentType, "Idempotency-Key", "k"))
	}
	rivals := map[string]<-chan reply{}
	for i := range 8 {
		rivals[fmt.Sprint("text ", i)] = upload("a", "batch", fmt.Sprint("text ", i))
	}
	var id, winner string
	for content, replied := range rivals {
		if r := <-replied; r.status == 200 && id == "" {
			id, winner = r.get("id"), content
		} else {
			s.refused(r, 409, "conflict")
		}
	}
	s.refused(<-upload("a", "batch", winner+" and more"), 409, "conflict")
	s.refused(<-upload("a", "task", winner), 409, "conflict")
	expect(t, (<-upload("renamed", "batch", winner)).get("id"), id)
	expect(t, s.ok("GET /v1/files/"+id+"/content", "").body, winner)
	if kept, _ := os.ReadDir(filepath.Join(state, "data", "files")); len(kept) != 1 {
		t.Errorf("the data folder holds %v", kept)
	}
}

func TestBatchKeepsInputOrder(t *testing.T) {
	s := newSite(t, nil)
	w := s.join(feed.Profile{Model: "m"})
	id := s.createBatch(lines(4) + "\n" + `{"prompt":"bare"}`)
	held := s.fetch(w, 5)
	input := s.ok("GET /v1/batches/"+id, "").get("input_file_id")
	s.refused(s.call("DELETE /v1/files/"+input, ""), 409, "conflict")
	lost := &runner.Failure{Code: "broken", Message: "no"}
	for _, subtask := range slices.Backward(held) {
		s.answer(w, subtask, map[string]*runner.Failure{
			"r1": {Code: "too_long", Param: "prompt", Message: "no", Invalid: true}, "r3": lost,
		}[gjson.GetBytes(subtask.Payload, "custom_id").Str])
	}
	for range 2 { // its retries
		s.answer(w, s.fetch(w, 1)[0], lost)
	}
	b := s.awaitBatch(id)
	expect(t, b.get("[status,request_counts.total,request_counts.completed,request_counts.failed]"), `["completed",5,3,2]`)
	expect(t, s.column(b.get("output_file_id"), "[custom_id,response.status_code,response.body.custom_id,error]"),
		`[["r0",200,"r0",null],["r2",200,"r2",null],["6",200,"6",null]]`)
	expect(t, s.column(b.get("error_file_id"), "[custom_id,response.status_code,response.body.error.param,error.code]"), `[["r1",400,"prompt"],["r3","broken"]]`)
	s.refused(s.call("POST /v1/batches/"+id+"/cancel", ""), 409, "conflict")
	s.ok("DELETE /v1/files/"+input, "")
}

func TestCancelledBatchKeepsWhatIsDone(t *testing.T) {
	s := newSite(t, nil)
	w := s.join(feed.Profile{Model: "m"})
	id := s.createBatch(lines(4))
	held := s.fetch(w, 2)
	s.answer(w, held[1], nil)
	s.ok("POST /v1/batches/"+id+"/cancel", "")
	expect(t, <-w.Cancels(), held[0].ID)
	b := s.awaitBatch(id)
	expect(t, b.get("status"), "cancelled")
	expect(t, s.column(b.get("output_file_id"), "custom_id"), `["r1"]`)
	expect(t, s.column(b.get("error_file_id"), "[custom_id,error.code]"), `[["r0","batch_cancelled"],["r2","batch_cancelled"],["r3","batch_cancelled"]]`)
	s.eventually("the metrics count each line", func() bool {
		return strings.Contains(s.ok("GET /metrics", "").body, `lockstep_requests_total{status="cancelled"} 3
lockstep_requests_total{status="failed"} 0
lockstep_requests_total{status="succeeded"} 1
`)
	})
}

func TestBadInputFailsItsBatch(t *testing.T) {
	s := newSite(t, func(o *Options) { o.MaxFileBytes = 10_000 })
	for input, want := range map[string]string{
		"":                               `[["invalid_file",null,null]]`,
		"a,b\n1,2":                       `[["invalid_file",null,null],["invalid_json",1,null],["invalid_json",2,null]]`,
		lines(2) + lines(1):              `[["duplicate_custom_id",3,"custom_id"]]`,
		lines(1) + "\n{oops":             `[["invalid_json",3,null]]`,
		`{"messages":[]}`:                `[["mismatched_url",1,"url"]]`,
		`{"prompt":"a","model":"gpt-4"}`: `[["model_not_found",1,"model"]]`,
		zipped(lines(1000)):              `[["file_too_large",null,null]]`,
		zipped(lines(1) + strings.Repeat("\n", 40_000)): `[["file_too_large",null,null]]`,
		zipped(lines(50))[:99]:                          `[["invalid_file",null,null]]`,
	} {
		b := s.awaitBatch(s.createBatch(input))
		expect(t, b.get("[status,errors.object,output_file_id]")+b.get("errors.data.#.[code,line,param]"), `["failed","list",null]`+want)
	}
	expect(t, s.ok("GET /v1/status", "").get("queues"), "[]")
}

func TestAServersOnlyModelDoesNotAnswerForAnother(t *testing.T) {
	s := newSite(t, func(o *Options) { o.Models = []string{"m"} })
	b := s.awaitBatch(s.createBatch(`{"prompt":"a","model":"gpt-4"}`))
	expect(t, b.get("[status,errors.data.#.code]"), `["failed",["model_not_found"]]`)
}

func TestBatchInAzuresWords(t *testing.T) {
	s := newSite(t, nil)
	w := s.join(feed.Profile{Model: "m"})
	file := s.upload(`{"custom_id":7,"method":"POST","url":"/chat/completions","body":` + hello + "}")
	for _, more := range []string{
		`"endpoint":"/chat/completions"`,
		`"endpoint":"/v1/chat/completions","completion_window":"7d","metadata":null,"output_expires_after":null`,
	} {
		id := s.ok("POST /v1/batches", fmt.Sprintf(`{"input_file_id":%q,%s}`, file, more)).get("id")
		s.answer(w, s.fetch(w, 1)[0], nil)
		b := s.awaitBatch(id)
		expect(t, b.get("endpoint")+s.column(b.get("output_file_id"), "custom_id"), chat+`["7"]`)
	}
}

func zipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	fmt.Fprint(w, text)
	w.Close()
	return packed.String()
}

func TestBatchAcceptsFilesAsTheyAreSaved(t *testing.T) {
	s := newSite(t, nil)
	w := s.join(feed.Profile{Model: "m"})
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(lines(2))
	fixture.Must(t, err)
	var ids []string
	for _, input := range []string{"\ufeff" + strings.ReplaceAll(lines(2), "\n", "\r\n\r\n"), wide, zipped(lines(2))} {
		id := s.createBatch(input)
		for _, subtask := range s.fetch(w, 2) {
			s.answer(w, subtask, nil)
		}
		expect(t, s.column(s.awaitBatch(id).get("output_file_id"), "[custom_id,response.body.body.prompt]"), `[["r0","é"],["r1","é"]]`)
		ids = append(ids, id)
	}
	expect(t, s.ok("GET /v1/batches?limit=1&after="+ids[2], "").get("[first_id,has_more]"), asJSON([]any{ids[1], true}))
}

func TestBatchWithAKeyIsCreatedOnce(t *testing.T) {
	s := newSite(t, nil)
	body := fmt.Sprintf(`{"input_file_id":%q,"endpoint":%q,"metadata":{"a":"b"}}`, s.upload(lines(1)), complete)
	first := s.ok("POST /v1/batches", body, "Idempotency-Key", "k")
	expect(t, first.get("[status,metadata]"), `["validating",{"a":"b"}]`)
	expect(t, s.ok("POST /v1/batches", body, "Idempotency-Key", "k").get("id"), first.get("id"))
	s.refused(s.call("POST /v1/batches", strings.Replace(body, complete, chat, 1), "Idempotency-Key", "k"), 409, "conflict")
	s.refused(s.call("POST /v1/batches", strings.Replace(body, `"b"`, `"c"`, 1), "Idempotency-Key", "k"), 409, "conflict")
	s.refused(s.call("POST /v1/batches", strings.Replace(body, "file-", "file-0", 1), "Idempotency-Key", "k"), 409, "conflict")
}
