package identity

import (
	"encoding/json"
	"testing"
)

func TestALaterFieldCountsOnlyOnceItIsSet(t *testing.T) {
	record := func(n int, list []int) Record {
		return Record{IfSet("n", n), Always("z", 0), Always("a", Record{Always("s", "<"), IfSet("list", list)})}
	}
	for want, r := range map[string]Record{
		`{"z":0,"a":{"s":"\u003c"}}`:                  record(0, []int{}),
		`{"n":1,"z":0,"a":{"s":"\u003c","list":[0]}}`: record(1, []int{0}),
	} {
		if got, err := json.Marshal(r); string(got) != want {
			t.Errorf("got %s, %v, want %s", got, err, want)
		}
	}
}
