package collective

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// DefaultJoinTimeout is how long Join waits for the other ranks unless told otherwise.
const DefaultJoinTimeout = time.Minute

// DefaultStallTimeout is how long a rank may be frozen unless told otherwise.
const DefaultStallTimeout = time.Minute

// Store is where ranks on several hosts leave word for each other while they join.
type Store interface {
	// Put sets a key.
	Put(ctx context.Context, key string, value []byte) error
	// Get waits until the key is set.
	Get(ctx context.Context, key string) ([]byte, error)
}

// Config says which group to join, and as whom.
type Config struct {
	// Job names the group. Without a Store, no other group of this user may be
	// forming under the same name on this host.
	Job        string
	Rank, Size int
	// Timeout bounds the wait for the other ranks. Zero means DefaultJoinTimeout.
	Timeout time.Duration
	// Cores is how many cores the ranks have between them, if a quota makes that
	// fewer than their affinity masks show. Ranks that outnumber cores do not spin.
	Cores int
	// StallTimeout is how long a rank may be frozen before the group fails with
	// ErrFrozen. Zero means DefaultStallTimeout.
	StallTimeout time.Duration

	// Store lets the group span hosts. Its keys start with Job, which must
	// therefore differ between all the groups that ever use one Store. Without a
	// Store the ranks must be on one host, and the fields below are not used.
	Store Store
	// Host is an address of this host, without a port, that the other ranks reach.
	// Nothing listens on it unless the group spans hosts.
	Host string
	// ServerTLS and ClientTLS prove to each end of a connection that the other
	// belongs to the job. ServerTLS must demand a certificate.
	ServerTLS, ClientTLS *tls.Config
	// Plaintext sends tensors and messages between hosts outside TLS, which is
	// faster, and lets whoever can tap the network read and alter them. All ranks must agree.
	Plaintext bool
	// Machine keeps ranks apart that could share memory: those that differ in it
	// count as on different hosts. It is for tests and benchmarks.
	Machine string
}

// Join forms a group, and returns once all its ranks have come. They may be
// processes or goroutines, need inherit nothing, and leave no file. Consecutive
// ranks share memory if they are on one host, in one network namespace and of
// one user. Without a Store, all must be.
//
// ctx covers only the joining. If it is cancelled, the error is ErrInterrupted
// here and on the ranks that this one has met.
func Join(ctx context.Context, cfg Config) (Group, error) {
	switch {
	case cfg.Rank < 0 || cfg.Rank >= cfg.Size:
		return nil, fmt.Errorf("join: there is no rank %d in a group of %d", cfg.Rank, cfg.Size)
	case cfg.Size == 1:
		return Single(), nil
	case cfg.Job == "":
		return nil, errors.New("join: the job has no name, so its ranks cannot find each other")
	case cfg.StallTimeout < 0:
		return nil, fmt.Errorf("join: the stall timeout is %v; give a positive one", cfg.StallTimeout)
	}
	cfg.StallTimeout = cmp.Or(cfg.StallTimeout, DefaultStallTimeout)
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(cfg.Timeout, DefaultJoinTimeout))
	defer cancel()
	g, err := joiner{Config: cfg, start: time.Now(), whole: cfg.Size}.join(ctx)
	if err != nil {
		return nil, fmt.Errorf("join job %q as rank %d of %d: %w", cfg.Job, cfg.Rank, cfg.Size, err)
	}
	g.Watch().start()
	return g, nil
}

type joiner struct {
	Config
	start time.Time
	// Config may describe an island, which starts at rank first in a group of whole ranks.
	first, whole int
}

func (j joiner) join(ctx context.Context) (Group, error) {
	if j.Store == nil {
		return j.joinMemory(ctx)
	}
	l, err := j.survey(ctx)
	if err != nil {
		return nil, err
	}
	if len(l.islands) > 1 {
		if err := j.canSpan(); err != nil {
			return nil, err
		}
	}
	home, inner := l.islands[l.islandOf[j.Rank]], j
	inner.Job, inner.first = fmt.Sprintf("%x/%d", l.nonce, home.first), home.first
	inner.Rank, inner.Size = j.Rank-home.first, home.size
	local, err := inner.joinMemory(ctx)
	if err != nil || len(l.islands) == 1 {
		return local, err
	}
	return j.joinSpan(ctx, l, local)
}

func (c Config) canSpan() error {
	switch {
	case c.Size > maxSpan:
		return fmt.Errorf("a group on several hosts has at most %d ranks", maxSpan)
	case c.Host == "":
		return errors.New("the ranks are on several hosts, and this one has no address")
	case c.ClientTLS == nil || c.ServerTLS == nil || c.ServerTLS.ClientAuth < tls.RequireAnyClientCert || c.ServerTLS.ClientAuth == tls.VerifyClientCertIfGiven:
		return errors.New("the ranks are on several hosts, and have no key that each must prove")
	}
	return nil
}

func (j joiner) joinMemory(ctx context.Context) (*shm, error) {
	if j.Rank == j.Size-1 {
		return j.asLead(ctx)
	}
	return j.asFollower(ctx)
}

func (j joiner) asLead(ctx context.Context) (*shm, error) {
	l, err := listen(j.Job)
	if err != nil {
		return nil, err
	}
	defer l.Close()
	fd, err := unix.MemfdCreate("lockstep", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create shared memory: %w", err)
	}
	if err := errors.Join(unix.Fchmod(fd, 0o600), grow(fd, int64(controlBytes(j.Size)))); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	g, err := j.attach(fd)
	if err != nil {
		return nil, err
	}
	return j.gather(ctx, g, func() { g.admit(l) })
}

func (j joiner) asFollower(ctx context.Context) (*shm, error) {
	conn, fd, err := knock(ctx, j.Config, j.first)
	if err != nil {
		if ctx.Err() != nil {
			return nil, j.gaveUp(ctx, []int{j.Size - 1})
		}
		return nil, err
	}
	g, err := j.attach(fd)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return j.gather(ctx, g, func() { g.keep(conn, g.lead()) })
}

// attach takes over fd, and fills in this rank's status there.
func (j joiner) attach(fd int) (*shm, error) {
	mem, err := mapMemory(fd, 0, controlBytes(j.Size))
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	g := &shm{
		rank: j.Rank, size: j.Size, first: j.first, fd: fd, ctl: viewControl(mem, j.Size), end: int64(len(mem)),
		firstFailure: firstFailure{done: make(chan struct{})},
	}
	g.watch = newWatch(g, j.whole, j.StallTimeout)
	own := &g.ctl.statuses[g.rank]
	if unix.SchedGetaffinity(0, &own.cores) != nil {
		own.cores.Fill() // the host has more cores than the mask has bits
	}
	own.pid.Store(int64(os.Getpid()))
	g.watchers.Go(g.watchFailure)
	return g, nil
}

// gather runs connect and waits for the other ranks. The first rank to give up
// fails the group, so that all tell the same story.
func (j joiner) gather(ctx context.Context, g *shm, connect func()) (*shm, error) {
	joined := make(chan struct{})
	g.watchers.Go(func() {
		select {
		case <-joined:
		case <-ctx.Done():
			if absent := g.absent(); len(absent) > 0 {
				g.blame(j.gaveUp(ctx, absent))
			}
		}
	})
	connect()
	err := g.barrier(&g.busy)
	close(joined)
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	g.busy = newWaiter(g.ctl.statuses, j.Cores)
	g.idle = g.busy
	g.idle.state = idling
	return g, nil
}

// absent lists the ranks that keep the group from forming. The lead arrives
// last, so it counts only when all the others have come.
func (g *shm) absent() []int {
	var ranks []int
	for r := range g.ctl.statuses {
		if g.ctl.gates[r].arrived.Load() == 0 && (r != g.lead() || len(ranks) == 0) {
			ranks = append(ranks, r)
		}
	}
	return ranks
}

// gaveUp is the failure when ctx ends with some ranks absent.
func (j joiner) gaveUp(ctx context.Context, absent []int) *Error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return &Error{Rank: j.first + j.Rank, Cause: fmt.Errorf("%w while joining: %w", ErrInterrupted, context.Cause(ctx))}
	}
	names := make([]string, len(absent))
	for i, r := range absent {
		names[i] = strconv.Itoa(j.first + r)
	}
	advice := "on this host and as this user"
	if j.Store != nil {
		advice = "and that the hosts reach each other on any TCP port"
	}
	return &Error{Rank: j.first + absent[0], Cause: fmt.Errorf("did not join within %v (missing ranks: %s); check that they started, %s",
		time.Since(j.start).Round(100*time.Millisecond), strings.Join(names, ", "), advice)}
}

// explain is the error of a step that failed with some ranks absent, perhaps only because ctx ended.
func (j joiner) explain(ctx context.Context, err error, absent []int) error {
	if deadline, _ := ctx.Deadline(); len(absent) > 0 && (ctx.Err() != nil || time.Now().After(deadline)) {
		return j.gaveUp(ctx, absent)
	}
	return err
}

// keep holds the connection to a rank until Close, and watches it.
func (g *shm) keep(conn *net.UnixConn, rank int) {
	g.conns = append(g.conns, conn)
	g.watchers.Go(func() { g.watchPeer(conn, rank) })
}
