package batchfile

import (
	"errors"
	"io"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"

	"lockstep/runner"
	"lockstep/source/internal/jsonline"
)

var (
	errDamaged = errors.New("not whole JSON, or not what its checksum says")
	errForeign = errors.New("not a line of Lockstep's output")
)

// record is a parsed output line, valid until its reader is used again.
type record struct {
	version              int64 // if above formatVersion, the other fields mean nothing
	id                   []byte
	success              bool
	condemned            bool // the error is codeRequestCrashed
	unfinished           bool // the error is the job's, and the request is still to run
	line, maxTokens      int64
	request, files       uint64
	response, failure    []byte // their JSON
	code                 string // of a failure
	sealed               bool   // it has a checksum
	job                  []byte
	modules              []byte // the JSON of a Modules' summary, if it has one
	stampStart, stampEnd int    // where the value of "lockstep" lies in the line
}

// recordReader parses output lines, also after a tool such as jq has rewritten them.
type recordReader struct {
	jsonline.Decoder
	id, job []byte
}

var allowDuplicates = []jsontext.Options{jsontext.AllowDuplicateNames(true)}

// parse fails with errDamaged or errForeign.
func (r *recordReader) parse(text []byte) (record, error) {
	rec := record{sealed: isSealed(text)}
	if rec.sealed && !sealHolds(text) {
		return record{}, errDamaged
	}
	var hasResponse, hasNoError, hasHash bool
	r.Reset(text, allowDuplicates...)
	err := r.Members(func(name []byte) error {
		raw, err := r.Raw()
		if err != nil {
			return err
		}
		switch string(name) {
		case "custom_id":
			if raw[0] == '"' {
				rec.id = jsonline.Unquote(&r.id, raw)
			}
		case "response":
			hasResponse, rec.response = raw[0] == '{', raw
		case "error":
			hasNoError, rec.failure = raw[0] == 'n', raw
		case "lockstep":
			rec.stampEnd = int(r.Tokens.InputOffset())
			rec.stampStart = rec.stampEnd - len(raw)
		}
		return nil
	})
	if err != nil || r.End() != nil {
		return record{}, errDamaged
	}
	rec.success = hasResponse && hasNoError && rec.id != nil
	if !rec.success {
		rec.code = r.errorCode(rec.failure)
	}
	if !hasResponse && rec.id != nil {
		rec.condemned, rec.unfinished = rec.code == codeRequestCrashed, unfinished(&runner.Failure{Code: rec.code})
	}

	r.Reset(text[rec.stampStart:rec.stampEnd], allowDuplicates...)
	err = r.Members(func(name []byte) error {
		raw, err := r.Raw()
		if err != nil {
			return err
		}
		switch {
		case string(name) == "version":
			rec.version, _ = strconv.ParseInt(string(raw), 10, 64)
		case string(name) == "line":
			rec.line, _ = strconv.ParseInt(string(raw), 10, 64)
		case string(name) == "max_tokens":
			rec.maxTokens, _ = strconv.ParseInt(string(raw), 10, 64)
		case string(name) == "request_hash" && raw[0] == '"':
			rec.request, err = strconv.ParseUint(string(jsonline.Unquote(nil, raw)), 16, 64)
			hasHash = err == nil
		case string(name) == "files_hash" && raw[0] == '"':
			rec.files, _ = strconv.ParseUint(string(jsonline.Unquote(nil, raw)), 16, 64)
		case string(name) == "modules":
			rec.modules = raw
		case string(name) == "job_hash" && raw[0] == '"':
			rec.job = jsonline.Unquote(&r.job, raw)
		}
		return nil
	})
	if err != nil || rec.version < 1 || rec.version <= formatVersion && (!hasHash || rec.job == nil) {
		return record{}, errForeign
	}
	return rec, nil
}

// eachRecord calls visit with each line of a file that is a whole result.
func eachRecord(r io.Reader, visit func(record, jsonline.Line) error) error {
	var reader recordReader
	for lines := jsonline.NewReader(r, maxRecordBytes); ; {
		l, err := lines.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if rec, err := reader.parse(l.Text); err == nil {
			if err := visit(rec, l); err != nil {
				return err
			}
		}
	}
}

// errorCode returns the code in the value of a line's "error", if it has one.
func (r *recordReader) errorCode(failure []byte) (code string) {
	r.Reset(failure, allowDuplicates...)
	_ = r.Members(func(name []byte) error {
		raw, err := r.Raw()
		if err == nil && string(name) == "code" && raw[0] == '"' {
			code = string(jsonline.Unquote(nil, raw))
		}
		return err
	})
	return code
}
