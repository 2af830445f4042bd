package blob

import (
	"context"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/minio/minio-go/v7"
)

// Object is one version of something in a bucket.
type Object struct {
	URL     string // s3://BUCKET/KEY
	Size    int64
	Version string
	bucket  *bucket
	key     string
}

// List returns, in the order of their keys, the objects whose URLs start with s3://BUCKET/PREFIX.
func List(ctx context.Context, prefixURL string) (objects []Object, err error) {
	name, prefix, _ := strings.Cut(strings.TrimPrefix(prefixURL, "s3://"), "/")
	folder, _ := path.Split(prefix)
	store, err := Open(ctx, "s3://"+name+"/"+folder)
	if err != nil {
		return nil, err
	}
	b, _ := store.(*bucket)
	for o := range b.client.ListObjectsIter(ctx, name, minio.ListObjectsOptions{Prefix: prefix, Recursive: true}) {
		if o.Err != nil {
			return nil, fmt.Errorf("list %s: %w", prefixURL, o.Err)
		}
		objects = append(objects, Object{URL: "s3://" + name + "/" + o.Key, Size: o.Size, Version: o.ETag, bucket: b, key: o.Key})
	}
	return objects, ctx.Err()
}

// ReadAt fills p with one request, from that version only.
func (o Object) ReadAt(ctx context.Context, p []byte, offset int64) error {
	var options minio.GetObjectOptions
	if err := options.SetRange(offset, offset+int64(len(p))-1); err != nil {
		return err
	}
	if err := options.SetMatchETag(o.Version); err != nil {
		return err
	}
	object, err := o.bucket.client.GetObject(ctx, o.bucket.name, o.key, options)
	if err == nil {
		defer func() { _ = object.Close() }()
		_, err = io.ReadFull(object, p)
	}
	if err != nil {
		return fmt.Errorf("read %s: %w", o.URL, err)
	}
	return nil
}
