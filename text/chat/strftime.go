package chat

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"lockstep/text/jinja"
)

const clockFunction = "strftime_now"

// maxFormatBytes bounds the text that one call of strftime_now makes.
const maxFormatBytes = 1 << 16

func strftimeNow(now func() time.Time) jinja.Func {
	return func(format string) (string, error) {
		if len(format) > maxFormatBytes || strings.Contains(format, "\x00") {
			return "", fmt.Errorf("the format of strftime_now must have at most %d bytes, and no NUL", maxFormatBytes)
		}
		return strftime(now(), format)
	}
}

// layouts gives the Go layout of each directive in the C locale. Python's
// datetime.now has no zone, so %z and %Z are empty.
var layouts = map[byte]string{
	'a': "Mon", 'A': "Monday", 'b': "Jan", 'B': "January", 'c': time.ANSIC, 'd': "02", 'D': "01/02/06",
	'e': "_2", 'F': time.DateOnly, 'H': "15", 'I': "03", 'j': "002", 'm': "01", 'M': "04", 'p': "PM",
	'R': "15:04", 'S': "05", 'T': time.TimeOnly, 'x': "01/02/06", 'X': time.TimeOnly, 'y': "06",
	'Y': "2006", 'z': "", 'Z': "", '%': "%",
}

func strftime(t time.Time, format string) (string, error) {
	var out strings.Builder
	for {
		literal, rest, found := strings.Cut(format, "%")
		out.WriteString(literal)
		if !found {
			return out.String(), nil
		}
		rest, unpadded := strings.CutPrefix(rest, "-")
		if rest == "" {
			return "", errors.New("the format of strftime_now ends inside a directive")
		}
		layout, ok := layouts[rest[0]]
		if !ok {
			return "", fmt.Errorf("strftime_now does not support %.2q", "%"+rest)
		}
		// The flag does nothing to a directive of several numbers, such as %D.
		unpadded = unpadded && strings.Contains("deHIjmMSy", rest[:1])
		field := t.Format(layout)
		for unpadded && len(field) > 1 && (field[0] == '0' || field[0] == ' ') {
			field = field[1:]
		}
		out.WriteString(field)
		format = rest[1:]
	}
}
