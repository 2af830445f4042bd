package blob

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

const (
	partSize    = 16 << 20 // and S3 takes 10,000 parts, so data of unknown size may reach 160 GiB
	maxParts    = 9000
	openTimeout = 30 * time.Second
)

// S3 says how to reach a bucket.
type S3 struct {
	Bucket, Prefix                     string
	Endpoint                           string // a URL; empty for AWS
	Region                             string // may be empty or wrong, since the bucket tells its own
	AccessKey, SecretKey, SessionToken string
	Role                               *credentials.Credentials // if set, it gives keys in place of those, and renews them
	CABundle                           string                   // a file of certificates to trust in place of the system's
	Addressing                         string                   // "path", "virtual", or empty or "auto" to choose by the endpoint
	Create                             bool                     // make the bucket if it is missing
}

type bucket struct {
	client       *minio.Client
	name, prefix string
}

// OpenS3 checks that the bucket can be reached with these settings.
func OpenS3(ctx context.Context, s S3) (Store, error) {
	endpoint, err := url.Parse(cmp.Or(s.Endpoint, "https://s3.amazonaws.com"))
	if err != nil || endpoint.Scheme != "http" && endpoint.Scheme != "https" || endpoint.Host == "" ||
		endpoint.User != nil || strings.Trim(endpoint.Path, "/") != "" {
		return nil, errors.New("the S3 endpoint must be of the form https://HOST[:PORT]")
	}
	lookup, ok := map[string]minio.BucketLookupType{
		"": minio.BucketLookupAuto, "auto": minio.BucketLookupAuto, "path": minio.BucketLookupPath, "virtual": minio.BucketLookupDNS,
	}[s.Addressing]
	if !ok {
		return nil, fmt.Errorf("the S3 addressing style is %q; it must be auto, path or virtual", s.Addressing)
	}
	b := &bucket{name: s.Bucket, prefix: strings.Trim(s.Prefix, "/")}
	if b.prefix != "" && !fs.ValidPath(b.prefix) {
		return nil, fmt.Errorf("the S3 prefix %q has an empty part, . or ..; name the folder plainly", s.Prefix)
	}
	options := &minio.Options{Secure: endpoint.Scheme == "https", Region: s.Region, BucketLookup: lookup}
	if options.Transport, err = newTransport(s.CABundle); err != nil {
		return nil, err
	}
	options.Creds = cmp.Or(s.Role, credentials.NewStaticV4(s.AccessKey, s.SecretKey, s.SessionToken))
	err = b.connect(ctx, endpoint.Host, options, s.Create)
	// A bucket that is asked in the wrong region names its own.
	if region := minio.ToErrorResponse(err).Region; region != "" && region != options.Region {
		options.Region = region
		err = b.connect(ctx, endpoint.Host, options, s.Create)
	}
	if err != nil {
		return nil, fmt.Errorf("open %s at %s: %w", b, endpoint.Host, err)
	}
	return b, nil
}

// newTransport trusts the certificates in a bundle in place of the system's, if there is one.
func newTransport(bundle string) (*http.Transport, error) {
	transport, err := minio.DefaultTransport(true)
	if err != nil || bundle == "" {
		return transport, err
	}
	certificates, err := os.ReadFile(bundle)
	if err != nil {
		return nil, fmt.Errorf("read AWS_CA_BUNDLE: %w", err)
	}
	transport.TLSClientConfig.RootCAs = x509.NewCertPool()
	if !transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(certificates) {
		return nil, fmt.Errorf("the AWS_CA_BUNDLE %s holds no PEM certificate", bundle)
	}
	return transport, nil
}

// connect makes the client, and lists under the prefix, which may be all that the credentials allow.
func (b *bucket) connect(ctx context.Context, host string, options *minio.Options, create bool) (err error) {
	if b.client, err = minio.New(host, options); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	for object := range b.client.ListObjectsIter(ctx, b.name, minio.ListObjectsOptions{Prefix: b.key(drafts), MaxKeys: 1}) {
		err = object.Err
		break
	}
	if create && minio.ToErrorResponse(err).Code == minio.NoSuchBucket {
		err = b.client.MakeBucket(ctx, b.name, minio.MakeBucketOptions{Region: options.Region})
		if code := minio.ToErrorResponse(err).Code; code == minio.BucketAlreadyOwnedByYou || code == minio.BucketAlreadyExists {
			return nil // another process was first
		}
	}
	return cmp.Or(err, ctx.Err())
}

func (b *bucket) String() string         { return "s3://" + path.Join(b.name, b.prefix) }
func (*bucket) Ping() error              { return nil }
func (*bucket) Tidy()                    {}
func (b *bucket) key(name string) string { return path.Join(b.prefix, name) }

func (b *bucket) Put(ctx context.Context, name string, r io.Reader, size int64) (int64, error) {
	if err := checkName(name); err != nil {
		return 0, err
	}
	// Each request goes from memory, so that it can be retried, and r is read to its end before the last.
	source := &measured{ctx: ctx, r: r, size: size}
	head, err := io.ReadAll(io.LimitReader(source, partSize))
	if err == nil && len(head) < partSize {
		_, err = b.client.PutObject(ctx, b.name, b.key(name), bytes.NewReader(head), int64(len(head)), minio.PutObjectOptions{})
	} else if err == nil {
		err = b.putParts(ctx, b.key(name), io.MultiReader(bytes.NewReader(head), source), max(partSize, size/maxParts))
	}
	if err != nil {
		return 0, fmt.Errorf("store %s in %s: %w", name, b, err)
	}
	return source.read, nil
}

func (b *bucket) Get(ctx context.Context, name string) (io.ReadSeekCloser, int64, error) {
	if err := checkName(name); err != nil {
		return nil, 0, err
	}
	object, err := b.client.GetObject(ctx, b.name, b.key(name), minio.GetObjectOptions{})
	if err == nil {
		var info minio.ObjectInfo
		if info, err = object.Stat(); err == nil {
			return object, info.Size, nil
		}
		object.Close()
	}
	if minio.ToErrorResponse(err).Code == minio.NoSuchKey {
		err = fs.ErrNotExist
	}
	return nil, 0, fmt.Errorf("read %s from %s: %w", name, b, err)
}

func (b *bucket) Delete(ctx context.Context, name string) error {
	if err := checkName(name); err != nil {
		return err
	}
	if err := b.remove(ctx, b.key(name)); err != nil {
		return fmt.Errorf("delete %s from %s: %w", name, b, err)
	}
	return nil
}

func (b *bucket) remove(ctx context.Context, key string) error {
	for object := range b.client.ListObjectsIter(ctx, b.name, minio.ListObjectsOptions{Prefix: key + "/", Recursive: true}) {
		if object.Err != nil {
			return object.Err
		}
		if err := b.client.RemoveObject(ctx, b.name, object.Key, minio.RemoveObjectOptions{}); err != nil {
			return err
		}
	}
	if err := b.client.RemoveObject(ctx, b.name, key, minio.RemoveObjectOptions{}); err != nil {
		return err
	}
	b.abortUploads(ctx, key)
	return nil
}
