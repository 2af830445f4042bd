package chat

import (
	"strings"
	"testing"
	"time"
)

func parseKwargs(t *testing.T, data string) Kwargs {
	t.Helper()
	kwargs, err := ParseKwargs([]byte(data))
	if err != nil {
		t.Fatal(err)
	}
	return kwargs
}

func TestKwargsRefused(t *testing.T) {
	for data, want := range map[string]string{
		`[]`:                              "object",
		`{"messages":[]}`:                 "messages",
		`{"continue_final_message":true}`: "continue_final_message",
		`{"a":18446744073709551616}`:      "64 bits",
		`{"a":` + strings.Repeat("[", 32) + strings.Repeat("]", 32) + `}`: "32 deep",
		`{"a":[` + strings.Repeat("{},", 200_000) + `0]}`:                 "200000 values",
	} {
		if _, err := ParseKwargs([]byte(data)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40s: got %v, want an error naming %s", data, err, want)
		}
	}
}

func TestMapStrings(t *testing.T) {
	source := "{{ documents }} {{ bos_token }} {{ strftime_now('%Y') }}"
	template := load(t, writeFiles(t, map[string]string{"chat_template.jinja": source}))
	kwargs := parseKwargs(t, `{"documents":[{"b":"c","a":[1.0,"d"]}],"bos_token":"<s>","continue_final_message":false}`).
		At(time.Date(2031, 3, 4, 0, 0, 0, 0, time.UTC))
	for want, kwargs := range map[string]Kwargs{
		"[{'B': 'C', 'A': [1.0, 'D']}] <s> 2031": kwargs.MapStrings(strings.ToUpper),
		"[{'b': 'c', 'a': [1.0, 'd']}] <s> 2031": kwargs,
	} {
		if got, err := template.Render(t.Context(), hello, true, kwargs); got != want {
			t.Errorf("got %q, %v, want %q", got, err, want)
		}
	}
	if got := Kwargs(nil).MapStrings(strings.ToUpper); got != nil {
		t.Errorf("got %v from no kwargs", got)
	}
}
