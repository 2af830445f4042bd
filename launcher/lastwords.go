package launcher

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

const tailLines = 10

// LastWords is what a rank that failed left to explain it. Both fields are valid UTF-8, and may be empty.
type LastWords struct {
	Stderr string // the last lines; with stdout's, if the two went to one place
	Record string // its error file, as PyTorch's @record writes it
}

// String is indented lines for a report, each after a newline.
func (w LastWords) String() string {
	var b strings.Builder
	section := func(title, text string) {
		text = strings.TrimRight(text, " \r\n")
		if text != "" {
			fmt.Fprintf(&b, "\n  %s:\n    %s", title, strings.ReplaceAll(text, "\n", "\n    "))
		}
	}
	section("its last lines", w.Stderr)
	section("its error file", w.message())
	return b.String()
}

// message is the most telling part of the record, or all of one in an unknown form.
func (w LastWords) message() string {
	if !gjson.Valid(w.Record) {
		return w.Record
	}
	for _, path := range []string{"message.message", "message"} {
		if message := gjson.Get(w.Record, path); message.Type == gjson.String {
			stack := gjson.Get(w.Record, "message.extraInfo.py_callstack").Str
			if strings.Contains(stack, message.Str) {
				return stack
			}
			return stack + message.Str
		}
	}
	return w.Record
}

// WriteErrorFile records an error of Run in a launcher's own error file, as torchrun does.
// For a rank's failure that is a copy of the rank's file, if it wrote one, with its exit
// code or minus its signal.
func WriteErrorFile(path string, failure error) error {
	rank, ok := errors.AsType[*RankError](failure)
	if !ok || rank.Stopped {
		data, _ := json.Marshal(map[string]any{"message": map[string]any{ // no Marshal here can fail
			"message":   failure.Error(),
			"extraInfo": map[string]string{"py_callstack": "", "timestamp": fmt.Sprint(time.Now().Unix())},
		}})
		return os.WriteFile(path, data, 0o600)
	}
	data := []byte(rank.LastWords.Record)
	if len(data) == 0 {
		return nil
	}
	var record, message map[string]json.RawMessage
	if json.Unmarshal(data, &record) == nil && json.Unmarshal(record["message"], &message) == nil && message != nil {
		message["errorCode"], _ = json.Marshal(cmp.Or(-int(rank.Signal), rank.Code))
		record["message"], _ = json.Marshal(message)
		data, _ = json.Marshal(record)
	}
	return os.WriteFile(path, data, 0o600)
}

// controls are a terminal's escape sequences, and the control characters other than tab.
var controls = regexp.MustCompile(`\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0a-\x1f\x7f]`)

// lastLines is the last few of a stream's tail that are not blank, as a terminal would show them but without colour.
func lastLines(tail string) string {
	var lines []string
	for line := range strings.Lines(strings.ToValidUTF8(tail, "\uFFFD")) {
		line = strings.TrimRight(line, "\r\n")
		line = controls.ReplaceAllString(line[strings.LastIndexByte(line, '\r')+1:], "")
		if strings.TrimSpace(line) != "" {
			lines = append(lines, line)
		}
	}
	return strings.Join(lines[max(0, len(lines)-tailLines):], "\n")
}
