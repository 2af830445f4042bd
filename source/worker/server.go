package worker

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"lockstep/internal/auth"
	"lockstep/internal/convert"
	"lockstep/source/feed"
	"lockstep/source/worker/workerpb"
)

// ServerOptions configures ServeTLS.
type ServerOptions struct {
	TLS      *tls.Config   // which must demand proof from a worker
	Patience time.Duration // with a silent worker
	// Silent is told of a worker that has lost its leases for its silence.
	Silent func(feed.Profile)
}

// Server lets workers in other processes come to a Dispatcher.
type Server struct {
	workerpb.UnimplementedWorkServer
	dispatcher Dispatcher
	patience   time.Duration
	silent     func(feed.Profile)
	health     *health.Server
	servers    []*grpc.Server

	mu       sync.Mutex
	sessions map[uint64]*serverSession
	last     uint64
}

func newServer(d Dispatcher, patience time.Duration, silent func(feed.Profile)) *Server {
	return &Server{dispatcher: d, patience: patience, silent: silent, health: health.NewServer(), sessions: map[uint64]*serverSession{}}
}

// ServeTLS answers on a listener of its own until Close, as the owner of a run does.
func ServeTLS(l net.Listener, d Dispatcher, o ServerOptions) *Server {
	s := newServer(d, o.Patience, o.Silent)
	s.serveWork(l, grpc.Creds(credentials.NewTLS(o.TLS)))
	return s
}

// Serve answers on a server's port until Close. Those without the token get the health service alone.
func Serve(l *auth.Listener, d Dispatcher, patience time.Duration) *Server {
	s := newServer(d, patience, func(feed.Profile) {})
	s.serveWork(l.Workers())
	s.start(l.Probes(), grpc.NewServer(grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error {
		return status.Error(codes.Unauthenticated, "every call but health needs proof of the token")
	}), grpc.MaxConcurrentStreams(16), grpc.MaxRecvMsgSize(4<<10), grpc.MaxHeaderListSize(16<<10))) // anyone may call it
	return s
}

func (s *Server) serveWork(l net.Listener, options ...grpc.ServerOption) {
	g := grpc.NewServer(append(options, grpc.MaxRecvMsgSize(mostBytesSent))...)
	workerpb.RegisterWorkServer(g, s)
	s.start(l, g)
}

func (s *Server) start(l net.Listener, g *grpc.Server) {
	grpc_health_v1.RegisterHealthServer(g, s.health)
	s.servers = append(s.servers, g)
	go g.Serve(l) //nolint:errcheck // workers that cannot connect say so
}

// SetHealthy sets the answer of the health service, which starts as yes.
func (s *Server) SetHealthy(healthy bool) {
	if healthy {
		s.health.Resume()
	} else {
		s.health.Shutdown()
	}
}

// Close ends all sessions.
func (s *Server) Close() {
	for _, g := range s.servers {
		g.Stop()
	}
}

// refusal gives a Dispatcher's error the code by which a client knows whether to try again.
func refusal(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrRefused):
		return status.Error(codes.PermissionDenied, err.Error())
	}
	return status.Error(codes.Aborted, err.Error())
}

func (s *Server) session(number uint64) (*serverSession, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if found := s.sessions[number]; found != nil && found.session != nil {
		return found, nil
	}
	return nil, status.Error(codes.NotFound, "the session has ended")
}

func (s *Server) durable(number uint64) (DurableSession, error) {
	w, err := s.session(number)
	if err != nil {
		return nil, err
	}
	return w.durable()
}

// Fetch implements workerpb.WorkServer.
func (s *Server) Fetch(ctx context.Context, request *workerpb.FetchRequest) (*workerpb.FetchResponse, error) {
	w, err := s.session(request.GetSession())
	if err != nil {
		return nil, err
	}
	lane, fetch := &w.lanes[ordinary], w.session.Fetch
	if request.GetUrgent() {
		t, err := w.durable()
		if err != nil {
			return nil, err
		}
		lane, fetch = &w.lanes[urgent], t.FetchUrgent
	}
	lane.Lock()
	defer lane.Unlock()
	if request.GetSequence() < lane.answers {
		return lane.answer, nil
	}
	subtasks, err := fetch(ctx, max(int(request.GetLimit()), 1))
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, refusal(err)
	}
	lane.answers++
	lane.answer = &workerpb.FetchResponse{Subtasks: convert.All(subtasks, encodeSubtask), Orders: encodeOrders(w.notifier.Orders())}
	return lane.answer, nil
}

// Report implements workerpb.WorkServer.
func (s *Server) Report(_ context.Context, request *workerpb.ReportRequest) (*workerpb.ReportResponse, error) {
	w, err := s.session(request.GetSession())
	if err != nil {
		return nil, err
	}
	w.session.Used(decodeUsage(request.GetUsage()))
	if t, ok := w.session.(DurableSession); ok && len(request.GetPartials()) > 0 {
		t.Relay(convert.All(request.GetPartials(), decodePartial))
	}
	if len(request.GetResults()) > 0 {
		err = w.session.Report(convert.All(request.GetResults(), decodeResult))
	}
	return &workerpb.ReportResponse{}, refusal(err)
}

// Leave implements workerpb.WorkServer.
func (s *Server) Leave(ctx context.Context, request *workerpb.LeaveRequest) (*workerpb.LeaveResponse, error) {
	w, err := s.session(request.GetSession())
	if err != nil {
		return nil, err
	}
	return &workerpb.LeaveResponse{}, refusal(w.session.Leave(ctx, convert.All(request.GetHeld(), decodeLease)))
}

// Command implements workerpb.WorkServer.
func (s *Server) Command(ctx context.Context, request *workerpb.CommandRequest) (*workerpb.CommandResponse, error) {
	c, ok := s.dispatcher.(Commander)
	if !ok {
		return nil, errOnlyAServer()
	}
	n, err := c.Order(ctx, request.GetWorker(), feed.Orders{Drain: !request.GetStop(), Stop: request.GetStop()})
	return &workerpb.CommandResponse{Workers: int64(n)}, refusal(err)
}

func errOnlyAServer() error {
	return status.Error(codes.Unimplemented, "this is the owner of a run, and only a server takes that call")
}
