package blob

import (
	"bytes"
	"context"
	"io"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
)

const abortTimeout = 10 * time.Second

// putParts stores an object in parts. A bucket keeps the parts of an unfinished upload, unlisted and
// billed, until that is aborted. The client's own PutObject cannot abort one once ctx has ended.
func (b *bucket) putParts(ctx context.Context, key string, r io.Reader, size int64) error {
	core := minio.Core{Client: b.client}
	upload, err := core.NewMultipartUpload(ctx, b.name, key, minio.PutObjectOptions{})
	if err != nil {
		return err
	}
	parts, err := b.sendParts(ctx, key, upload, r, size)
	if err == nil {
		_, err = core.CompleteMultipartUpload(ctx, b.name, key, upload, parts, minio.PutObjectOptions{})
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
		defer cancel()
		_ = core.AbortMultipartUpload(ctx, b.name, key, upload) // else Delete of the name does it
	}
	return err
}

func (b *bucket) sendParts(ctx context.Context, key, upload string, r io.Reader, size int64) (parts []minio.CompletePart, err error) {
	buffer := bytes.NewBuffer(make([]byte, 0, size+bytes.MinRead))
	for number := 1; ; number++ {
		buffer.Reset()
		n, err := buffer.ReadFrom(io.LimitReader(r, size))
		if err != nil || n == 0 {
			return parts, err
		}
		part, err := minio.Core{Client: b.client}.PutObjectPart(ctx, b.name, key, upload, number, bytes.NewReader(buffer.Bytes()), n, minio.PutObjectPartOptions{})
		if err != nil {
			return nil, err
		}
		parts = append(parts, minio.CompletePart{PartNumber: number, ETag: part.ETag})
	}
}

// abortUploads ends the uploads that a crash left unfinished, at a key and under it. It gives up
// in silence, since not every store lists uploads, and not every role may.
func (b *bucket) abortUploads(ctx context.Context, key string) {
	for upload := range b.client.ListIncompleteUploads(ctx, b.name, key, true) {
		if upload.Err == nil && strings.HasPrefix(upload.Key+"/", key+"/") {
			_ = minio.Core{Client: b.client}.AbortMultipartUpload(ctx, b.name, upload.Key, upload.UploadID)
		}
	}
}
