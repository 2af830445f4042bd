package batchfile

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/zeebo/xxh3"

	"lockstep/runner"
	"lockstep/source/batchfile/internal/envelope"
	"lockstep/text/openai"
)

const (
	formatVersion = 2
	recordStart   = `{"id":"batch_req_`
	maxBodyBytes  = 256 << 20
	// maxRecordBytes leaves room for the longest custom_id and message beside a body.
	maxRecordBytes = 2 * maxBodyBytes
)

// recordWriter formats output lines into buf, each with its line ending.
type recordWriter struct {
	job     string
	files   *inputFiles
	params  Params
	modules []byte // the summary for the next stamp, if any
	buf     []byte
}

// success adds a line for body, or returns why body cannot be stored.
func (w *recordWriter) success(id []byte, e *entry, body []byte) error {
	if len(body) > maxBodyBytes {
		return fmt.Errorf("it is larger than the limit of %d MiB", maxBodyBytes>>20)
	}
	start := len(w.buf)
	w.begin(id, envelope.Mix(xxh3.HashString(w.job), e.request), "200")
	// Distinct tokens can decode to the same text, so logprobs may repeat a key.
	buf, err := jsontext.AppendFormat(w.buf, body, jsontext.AllowDuplicateNames(true), jsontext.PreserveRawStrings(true))
	if err != nil {
		w.buf = w.buf[:start]
		return err
	}
	w.buf = buf
	w.put(`},"error":null`)
	w.end(e)
	return nil
}

// failure adds an error line. A nil id is written as null.
func (w *recordWriter) failure(id []byte, e *entry, f *runner.Failure) {
	message := fmt.Sprintf("input line %d: %s", e.line, f.Message)
	unique := envelope.Mix(envelope.Mix(xxh3.HashString(w.job), e.request), uint64(e.line)) // bad lines can be identical
	code := cmp.Or(f.Code, "failed")
	if f.Invalid {
		code = cmp.Or(f.Code, openai.CodeInvalid)
		w.begin(id, unique, "400")
		w.put(`{"error":{"message":`)
		w.putString(message)
		w.put(`,"type":"invalid_request_error","param":`)
		if f.Param == "" {
			w.put("null")
		} else {
			w.putString(f.Param)
		}
		w.put(`,"code":`)
		w.putString(code)
		w.put("}}}")
	} else {
		w.begin(id, unique, "")
	}
	w.put(`,"error":{"code":`)
	w.putString(code)
	w.put(`,"message":`)
	w.putString(message)
	w.put("}")
	w.end(e)
}

// begin writes a line up to the response's body, or past a null response if there
// is no status.
func (w *recordWriter) begin(id []byte, unique uint64, status string) {
	w.put(recordStart)
	w.putHex(unique)
	w.put(`","custom_id":`)
	if id == nil {
		w.put("null")
	} else {
		w.buf, _ = jsontext.AppendQuote(w.buf, id) // ids are valid UTF-8
	}
	if status == "" {
		w.put(`,"response":null`)
		return
	}
	w.put(`,"response":{"status_code":`)
	w.put(status)
	w.put(`,"request_id":"req_`)
	w.putHex(unique)
	w.put(`","body":`)
}

func (w *recordWriter) end(e *entry) {
	w.put(`,"lockstep":`)
	w.stamp(e)
	w.put("}\n")
}

// stamp writes the value of the "lockstep" member.
func (w *recordWriter) stamp(e *entry) {
	w.put(`{"version":`)
	w.buf = strconv.AppendInt(w.buf, formatVersion, 10)
	w.put(`,"line":`)
	w.buf = strconv.AppendUint(w.buf, uint64(e.line), 10)
	w.put(`,"request_hash":"`)
	w.putHex(e.request)
	if files := w.files.of(e); files != 0 {
		w.put(`","files_hash":"`)
		w.putHex(files)
	}
	w.put(`","job_hash":`)
	w.putString(w.job)
	if limit := w.params.limitOf(e); limit != 0 {
		w.put(`,"max_tokens":`)
		w.buf = strconv.AppendInt(w.buf, limit, 10)
	}
	if w.modules != nil {
		w.put(`,"modules":`)
		w.buf = append(w.buf, w.modules...)
	}
	w.put("}")
}

func (w *recordWriter) put(s string) { w.buf = append(w.buf, s...) }

// putString writes U+FFFD for invalid UTF-8, which is all that AppendQuote can fail on.
func (w *recordWriter) putString(s string) { w.buf, _ = jsontext.AppendQuote(w.buf, s) }

func (w *recordWriter) putHex(n uint64) { w.buf = appendHex(w.buf, n) }

func appendHex(buf []byte, n uint64) []byte {
	var raw [8]byte
	binary.BigEndian.PutUint64(raw[:], n)
	return hex.AppendEncode(buf, raw[:])
}

func (f *File) newRecordWriter() recordWriter {
	return recordWriter{job: f.job, files: &f.files, params: f.opts.Params}
}
