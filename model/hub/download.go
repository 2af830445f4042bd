package hub

import (
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"net/http"
	"os"
	"strings"

	"lockstep/model/modelfile"
)

// download brings one file into its blob, by way of a partial file.
type download struct {
	metadata
	client     *client
	snapshot   snapshot
	file, blob string
	progress   func(done, total int64)

	furthest  int64 // offset reached by any attempt
	corrupted bool  // an attempt has failed verification
}

// errOvertaken ends an attempt whose file a rival has completed.
var errOvertaken = errors.New("another process has downloaded the file")

// arrived reports whether anyone has completed the file. Where there are no symbolic links, its blob moves to the snapshot.
func (d *download) arrived() bool {
	info, err := os.Stat(d.blob)
	return err == nil && (d.size < 0 || info.Size() == d.size) || d.snapshot.has(d.file)
}

func (d *download) run(ctx context.Context) error {
	if d.arrived() {
		return nil
	}
	if err := makeParent(d.blob); err != nil {
		return err
	}
	part, err := openPartial(d.blob)
	if err != nil {
		return err
	}
	defer func() { _ = part.Close() }() // publish syncs, which reports any failed write
	if d.checksum(0) != nil {           // without one, another's bytes cannot be trusted
		if err := part.catchUp(ctx); err != nil {
			return err
		}
	}
	err = d.client.retry(ctx, d.file, func() (bool, error) {
		before := d.furthest
		err := d.attempt(ctx, part.File)
		if err != nil && d.arrived() {
			d.progress(max(d.size, d.furthest), max(d.size, d.furthest))
			return false, nil
		}
		return d.furthest > before, err
	})
	if err == nil {
		removePartials(d.blob)
	}
	return err
}

func (d *download) attempt(ctx context.Context, part *os.File) error {
	if d.arrived() {
		return errOvertaken
	}
	if err := d.receive(ctx, part); err != nil {
		return err
	}
	info, err := part.Stat()
	if err != nil {
		return err
	}
	sound, err := d.verify(ctx, part, info.Size())
	if err != nil {
		return err
	}
	if !sound {
		return d.discard(part)
	}
	if err := d.publish(part); err != nil {
		return err
	}
	d.progress(info.Size(), info.Size())
	return nil
}

// receive writes the rest of the file after what part holds.
func (d *download) receive(ctx context.Context, part *os.File) error {
	offset, err := part.Seek(0, io.SeekEnd)
	if err != nil || d.size >= 0 && offset >= d.size {
		return err
	}
	rest := ""
	if offset > 0 {
		rest = fmt.Sprintf("bytes=%d-", offset)
	}
	resp, err := d.client.request(ctx, http.MethodGet, d.commit, d.file, rest)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode == http.StatusRequestedRangeNotSatisfiable { // part may be whole already
		return nil
	}
	if offset, err = d.client.bodyStart(resp, d.commit, offset); err != nil {
		return err
	}

	total, body := d.size, io.Reader(resp.Body)
	if total >= 0 {
		body = io.LimitReader(body, total-offset)
	} else if resp.ContentLength >= 0 {
		total = offset + resp.ContentLength
	}
	d.client.log.Debug("downloading", "file", d.file, "offset", offset, "size", total)
	d.progress(offset, total)
	for buf := make([]byte, 256<<10); ; {
		n, readErr := body.Read(buf)
		if err := modelfile.CheckSize(d.file, offset+int64(n)); err != nil {
			return err
		}
		if offset/step != (offset+int64(n))/step && d.arrived() {
			return errOvertaken
		}
		if _, err := part.WriteAt(buf[:n], offset); err != nil {
			return err
		}
		offset += int64(n)
		d.furthest = max(d.furthest, offset)
		if offset != total { // the end is reported once it is verified
			d.progress(offset, total)
		}
		switch {
		case readErr == nil:
		case !errors.Is(readErr, io.EOF):
			return readErr
		case offset < total:
			return transient{error: fmt.Errorf("the download ended after %d of %d bytes; run again to resume", offset, total)}
		default:
			return nil
		}
	}
}

// checksum returns the hash that makes the etag of a file of that size, or nil if the etag is no checksum.
// On the hub it is the SHA-256 of a large file, or the git object id of a small one.
func (d *download) checksum(size int64) hash.Hash {
	switch sum, err := hex.DecodeString(d.etag); {
	case err == nil && len(sum) == sha256.Size:
		return sha256.New()
	case err == nil && len(sum) == sha1.Size:
		h := sha1.New()
		h.Write(fmt.Appendf(nil, "blob %d\x00", size))
		return h
	}
	return nil
}

// verify checks part against the size and the etag.
func (d *download) verify(ctx context.Context, part *os.File, size int64) (bool, error) {
	if d.size >= 0 && size != d.size {
		return false, nil
	}
	h := d.checksum(size)
	if h == nil {
		d.client.log.Warn("cannot verify a file's content, because its etag is not a checksum", "file", d.file, "etag", d.etag)
		return true, nil
	}
	for at := int64(0); at < size && ctx.Err() == nil; at += step {
		if _, err := io.Copy(h, io.NewSectionReader(part, at, step)); err != nil {
			return false, err
		}
	}
	return strings.EqualFold(hex.EncodeToString(h.Sum(nil)), d.etag), ctx.Err()
}

// discard allows one fresh start, since the damage may be in bytes that an
// earlier run left. A second failure is the server's, and too costly to repeat.
func (d *download) discard(part *os.File) error {
	if err := part.Truncate(0); err != nil {
		return err
	}
	err := fmt.Errorf("what arrived does not match the checksum %s; check HF_ENDPOINT and any proxy", d.etag)
	if d.corrupted {
		return err
	}
	d.corrupted, d.furthest = true, 0
	return transient{error: err}
}

// publish makes part the blob. A rival's blob stays, since a model may already be loading from it.
func (d *download) publish(part *os.File) error {
	if err := part.Sync(); err != nil {
		return err
	}
	if os.Link(part.Name(), d.blob) == nil || d.arrived() {
		return nil
	}
	// The file system has no hard links, or the blob that is there has the wrong size.
	return os.Rename(part.Name(), d.blob)
}
