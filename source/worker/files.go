package worker

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"lockstep/source/staging"
	"lockstep/source/worker/workerpb"
)

const chunkBytes = 256 << 10

// sendChunks sends all that content has.
func sendChunks(content io.Reader, send func(*workerpb.Chunk) error) error {
	for {
		data := make([]byte, chunkBytes) // gRPC may keep what it is sent
		n, err := content.Read(data)
		if n > 0 {
			if err := send(&workerpb.Chunk{Data: data[:n]}); err != nil {
				return err
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// chunkReader ends with io.EOF only if the sender has sent everything.
type chunkReader struct {
	receive func() (*workerpb.Chunk, error)
	rest    []byte
}

func (r *chunkReader) Read(b []byte) (int, error) {
	for len(r.rest) == 0 {
		chunk, err := r.receive()
		if err != nil {
			return 0, err
		}
		r.rest = chunk.GetData()
	}
	n := copy(b, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// fileRefusal marks a failure as the file's, and not the session's.
func fileRefusal(err error) error {
	if err == nil {
		return nil
	}
	return status.Error(codes.FailedPrecondition, err.Error())
}

// Download implements workerpb.WorkServer.
func (s *Server) Download(file *workerpb.File, stream workerpb.Work_DownloadServer) error {
	t, err := s.durable(file.GetSession())
	if err != nil {
		return err
	}
	content, err := t.Download(stream.Context(), decodeLease(file.GetLease()), file.GetName())
	if err != nil {
		return fileRefusal(err)
	}
	defer content.Close()
	return fileRefusal(sendChunks(content, stream.Send))
}

// Upload implements workerpb.WorkServer.
func (s *Server) Upload(stream workerpb.Work_UploadServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	file := first.GetFile()
	t, err := s.durable(file.GetSession())
	if err != nil {
		return err
	}
	if err := t.Upload(stream.Context(), decodeLease(file.GetLease()), file.GetName(), &chunkReader{stream.Recv, first.GetData()}); err != nil {
		return fileRefusal(err)
	}
	return stream.SendAndClose(&workerpb.UploadResponse{})
}

// transfer is call for a file: it starts again in the next session, unless the file is at fault.
func (c *Client) transfer(ctx context.Context, f staging.File, move func(context.Context, *link, *workerpb.File) error) (fault error) {
	err := c.call(ctx, func(ctx context.Context, l *link) error {
		err := move(ctx, l, &workerpb.File{Session: l.session, Lease: encodeLease(Lease{f.ID, f.Attempt}), Name: f.Name})
		switch {
		case status.Code(err) == codes.FailedPrecondition:
			fault = remote(err)
		case errors.As(err, new(*fs.PathError)):
			fault = err
		default:
			return err
		}
		return nil
	})
	return errors.Join(err, fault)
}

// Get implements staging.Files.
func (c *Client) Get(ctx context.Context, f staging.File, path string) error {
	return c.transfer(ctx, f, func(ctx context.Context, l *link, file *workerpb.File) error {
		stream, err := l.Download(ctx, file)
		if err != nil {
			return err
		}
		local, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
		if err != nil {
			return err
		}
		_, err = io.Copy(struct{ io.Writer }{local}, &chunkReader{receive: stream.Recv}) // a File would take the stream's errors for its own
		return errors.Join(err, local.Close())
	})
}

// Put implements staging.Files.
func (c *Client) Put(ctx context.Context, f staging.File, path string) error {
	return c.transfer(ctx, f, func(ctx context.Context, l *link, file *workerpb.File) error {
		local, err := os.Open(path)
		if err != nil {
			return err
		}
		defer local.Close()
		stream, err := l.Upload(ctx)
		if err != nil {
			return err
		}
		if err = stream.Send(&workerpb.Chunk{File: file}); err == nil {
			err = sendChunks(local, stream.Send)
		}
		if err == nil || errors.Is(err, io.EOF) { // by which Send says that the answer has the cause
			_, err = stream.CloseAndRecv()
		}
		return err
	})
}
