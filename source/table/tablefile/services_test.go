//go:build services

package tablefile

import (
	"bytes"
	"os"
	"testing"

	"lockstep/internal/blob"
	"lockstep/test/fixture"
	"lockstep/test/fixture/services"
)

func TestServicesTablesInS3(t *testing.T) {
	bucket := services.Bucket(t)
	store, err := blob.Open(t.Context(), bucket)
	fixture.Must(t, err)
	for name, rows := range map[string]string{"t/k=1/a.parquet": "a,b\n1,2\n", "t/k=2/a.parquet": "a,b\n3,4\n", "t2/a.csv.gz": "a,b\n5,6\n"} {
		data, err := os.ReadFile(convert(t, one(t, "a.csv", rows), name).Paths[0])
		fixture.Must(t, err)
		_, err = store.Put(t.Context(), name, bytes.NewReader(data), int64(len(data)))
		fixture.Must(t, err)
	}
	want(t, Source{Paths: []string{bucket + "/t"}}, `{"a":"1","b":"2","k":"1"}`, `{"a":"3","b":"4","k":"2"}`)
	want(t, Source{Paths: []string{bucket + "/t/*2/*.parquet"}}, `{"a":"3","b":"4","k":"2"}`)
	want(t, Source{Paths: []string{bucket + "/t2/a.csv.gz"}}, `{"a":"5","b":"6"}`)
	wantRefusal(t, Source{Paths: []string{bucket + "/none"}}, "has no file")
}
