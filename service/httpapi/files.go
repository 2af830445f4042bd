package httpapi

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"mime"
	"mime/multipart"
	"net/http"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"lockstep/internal/excerpt"
	"lockstep/service/batches"
	"lockstep/service/store"
)

const (
	purposeBatch = "batch"
	formOverhead = 1 << 20 // what an upload's body may hold besides the file
)

// File is OpenAI's file object.
type File struct {
	ID        string `json:"id"`
	Object    string `json:"object"`
	Bytes     int64  `json:"bytes"`
	CreatedAt int64  `json:"created_at"`
	Filename  string `json:"filename"`
	Purpose   string `json:"purpose"`
	Status    string `json:"status"`
}

func showFile(f store.File) File {
	return File{ID: f.ID, Object: "file", Bytes: f.Size, CreatedAt: f.Created.Unix(), Filename: f.Name, Purpose: f.Purpose, Status: "processed"}
}

func (a *api) upload(w http.ResponseWriter, r *http.Request) (any, error) {
	if r.ContentLength > a.MaxFileBytes+formOverhead {
		return nil, a.uploadFailure(&http.MaxBytesError{})
	}
	r.Body = http.MaxBytesReader(w, r.Body, a.MaxFileBytes+formOverhead)
	form, err := r.MultipartReader()
	if err != nil {
		return nil, invalid("", "an upload must be multipart/form-data with the fields file and purpose")
	}
	// Each upload has an id of its own, so that two under one key cannot overwrite each other's bytes.
	f := store.File{ID: randomID("file-"), Key: keyedID(r, "file-")}
	if err := a.Store.ExpectFile(r.Context(), f.ID); err != nil {
		return nil, err
	}
	whatever := context.WithoutCancel(r.Context())              // so that a client that leaves now strands no data
	discard := func() { _ = a.Data.Delete(whatever, f.Blob()) } // else a prune does
	if err := a.readForm(r.Context(), form, &f); err != nil {
		discard()
		return nil, err
	}
	added, err := a.Store.AddFile(whatever, f)
	if errors.Is(err, store.ErrConflict) {
		added, err = a.repeatedUpload(r.Context(), f)
		discard()
	}
	return showFile(added), err
}

// readForm streams the file to the data store, and fills in f. The fields may come in either order.
func (a *api) readForm(ctx context.Context, form *multipart.Reader, f *store.File) error {
	for stored := false; ; {
		part, err := form.NextPart()
		switch {
		case err == io.EOF && !stored: //nolint:errorlint // a form that is cut short gives a wrapped EOF
			return invalid("file", "the form has no field named file")
		case err == io.EOF: //nolint:errorlint // likewise
			return checkPurpose(f.Purpose)
		case err != nil:
			return a.uploadFailure(err)
		case part.FormName() == "purpose":
			purpose, err := io.ReadAll(io.LimitReader(part, 100))
			if err != nil {
				return a.uploadFailure(err)
			}
			f.Purpose = string(purpose)
			if err := checkPurpose(f.Purpose); err != nil {
				return err
			}
		case part.FormName() == "file" && !stored:
			f.Name, stored = strings.ToValidUTF8(part.FileName()[:min(len(part.FileName()), 255)], "\uFFFD"), true
			sent := &blamed{Reader: http.MaxBytesReader(nil, part, a.MaxFileBytes)}
			if f.Size, err = a.Data.Put(ctx, f.Blob(), sent, -1); sent.err != nil {
				return a.uploadFailure(sent.err)
			} else if err != nil {
				return err
			}
		case strings.HasPrefix(part.FormName(), "expires_after"):
			return noExpiry("expires_after")
		default:
			return refuse(http.StatusBadRequest, "unsupported_parameter", part.FormName(),
				"an upload has one file and a purpose; remove the field %s", excerpt.Quote(part.FormName()))
		}
	}
}

func noExpiry(param string) error {
	return refuse(http.StatusBadRequest, "unsupported_parameter", param, "no file of a batch expires here; remove %s, and delete the file when you are done", param)
}

func checkPurpose(purpose string) error {
	if purpose != purposeBatch && purpose != store.PurposeTask {
		return invalid("purpose", "purpose must be %q, or %q for a task's input", purposeBatch, store.PurposeTask)
	}
	return nil
}

// blamed keeps a reader's failure, to tell it from one of the data store.
type blamed struct {
	io.Reader
	err error
}

func (b *blamed) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if err != nil && err != io.EOF {
		b.err = err
	}
	return n, err
}

func (a *api) uploadFailure(err error) error {
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return refuse(http.StatusRequestEntityTooLarge, "file_too_large", "file",
			"the file is larger than the server's --max-file-size of %s; split it", humanize.IBytes(uint64(a.MaxFileBytes)))
	}
	return unreadable(err)
}

func (a *api) listFiles(_ http.ResponseWriter, r *http.Request) (any, error) {
	page, limit, err := readPage(r, 10_000, 10_000)
	if err != nil {
		return nil, err
	}
	var files []store.File
	if purpose := r.URL.Query().Get("purpose"); purpose == "" || purpose == batches.PurposeOutput || checkPurpose(purpose) == nil {
		files, err = a.Store.Files(r.Context(), purpose, page)
	}
	return listOf(files, limit, showFile).withIDs(func(f File) string { return f.ID }), err
}

func (a *api) file(ctx context.Context, id string) (store.File, error) {
	if err := checkID("file", id); err != nil {
		return store.File{}, err
	}
	return a.Store.File(ctx, id)
}

func (a *api) getFile(_ http.ResponseWriter, r *http.Request) (any, error) {
	f, err := a.file(r.Context(), r.PathValue("id"))
	return showFile(f), err
}

func (a *api) deleteFile(_ http.ResponseWriter, r *http.Request) (any, error) {
	id := r.PathValue("id")
	if err := checkID("file", id); err != nil {
		return nil, err
	}
	return map[string]any{"id": id, "object": "file", "deleted": true}, a.Store.DeleteFile(r.Context(), id, a.Data)
}

func (a *api) fileContent(w http.ResponseWriter, r *http.Request) (any, error) {
	f, err := a.file(r.Context(), r.PathValue("id"))
	if err != nil {
		return nil, err
	}
	return nil, a.send(w, r, f.Blob(), f.Name)
}

// send gives data, or the range of it that was asked for, as a download that no browser will render.
func (a *api) send(w http.ResponseWriter, r *http.Request, blob, filename string) error {
	data, _, err := a.Data.Get(r.Context(), blob)
	if errors.Is(err, fs.ErrNotExist) {
		return refuse(http.StatusNotFound, "not_found", "", "the file's bytes are not in this server's data store; all servers of a database need the same --data")
	} else if err != nil {
		return err
	}
	defer data.Close()
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": filename}))
	http.ServeContent(w, r, "", time.Time{}, data)
	return nil
}
