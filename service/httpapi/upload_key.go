package httpapi

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"

	"lockstep/service/store"
)

// repeatedUpload gives the file that has sent's key, if sent is the same. Its name is only a label.
func (a *api) repeatedUpload(ctx context.Context, sent store.File) (store.File, error) {
	first, err := a.Store.KeyedFile(ctx, sent.Key)
	if err != nil {
		return first, err
	}
	if first.Purpose != sent.Purpose || first.Size != sent.Size {
		return first, keyTaken(first.ID, "file")
	}
	want, err := a.digest(ctx, first)
	if err != nil {
		return first, err
	}
	got, err := a.digest(ctx, sent)
	if err == nil && !bytes.Equal(got, want) {
		err = keyTaken(first.ID, "file")
	}
	return first, err
}

func (a *api) digest(ctx context.Context, f store.File) ([]byte, error) {
	data, _, err := a.Data.Get(ctx, f.Blob())
	if err != nil {
		return nil, err
	}
	defer data.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, data)
	return sum.Sum(nil), err
}
