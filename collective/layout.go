package collective

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
)

// card is what each rank puts in the Store, in little-endian order.
type card struct {
	Version, Size int32
	Host          [16]byte // equal for ranks that can share memory
	Process       [16]byte
	Nonce         [16]byte // the lead's tells this group from all others
	Plaintext     bool
}

func randomID() (id [16]byte) {
	_, _ = rand.Read(id[:]) // it never fails
	return id
}

var processID = sync.OnceValue(randomID)

// hostID covers all that the handshake of shared memory depends on: the kernel,
// the network namespace and the user. The name tells clones of a running machine apart.
func hostID(machine string) ([16]byte, error) {
	boot, err1 := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, err2 := os.Readlink("/proc/self/ns/net")
	name, err3 := os.Hostname()
	if err := errors.Join(err1, err2, err3); err != nil {
		return [16]byte{}, fmt.Errorf("identify this host: %w", err)
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %d %q", boot, namespace, name, os.Geteuid(), machine))
	return [16]byte(sum[:]), nil
}

// island is a run of consecutive ranks on one host. They share memory, and the
// last of them, the gateway, talks to the other islands for all.
type island struct{ first, size int }

func (i island) gateway() int { return i.first + i.size - 1 }

// layout is where a group's ranks are.
type layout struct {
	nonce     [16]byte
	hosts     []int // of each rank, numbered in order of appearance
	islands   []island
	islandOf  []int // each rank
	inProcess int   // ranks that are goroutines of this process
}

func newLayout(cards []card) layout {
	l := layout{nonce: cards[len(cards)-1].Nonce}
	var ids [][16]byte
	for r, c := range cards {
		if !slices.Contains(ids, c.Host) {
			ids = append(ids, c.Host)
		}
		if r == 0 || c.Host != cards[r-1].Host {
			l.islands = append(l.islands, island{first: r})
		}
		l.islands[len(l.islands)-1].size++
		l.hosts, l.islandOf = append(l.hosts, slices.Index(ids, c.Host)), append(l.islandOf, len(l.islands)-1)
		if c.Process == processID() {
			l.inProcess++
		}
	}
	return l
}

func (j joiner) key(kind string, rank int) string { return fmt.Sprintf("%s/%s/%d", j.Job, kind, rank) }

// survey trades cards with every rank.
func (j joiner) survey(ctx context.Context) (layout, error) {
	host, err := hostID(j.Machine)
	if err != nil {
		return layout{}, err
	}
	mine, _ := binary.Append(nil, binary.LittleEndian, card{layoutVersion, int32(j.Size), host, processID(), randomID(), j.Plaintext}) // its size is fixed
	if err := j.Store.Put(ctx, j.key("card", j.Rank), mine); err != nil {
		return layout{}, j.explain(ctx, err, []int{j.Rank})
	}
	cards := make([]card, j.Size)
	readers, reading := errgroup.WithContext(ctx)
	for r := range cards {
		readers.Go(func() error {
			data, err := j.Store.Get(reading, j.key("card", r))
			if err != nil {
				return err
			}
			if _, err := binary.Decode(data, binary.LittleEndian, &cards[r]); err != nil || cards[r].Version != layoutVersion {
				return &Error{Rank: r, Cause: errVersion}
			}
			if int(cards[r].Size) != j.Size {
				return &Error{Rank: r, Cause: fmt.Errorf("its group has %d ranks, not %d; give all ranks the same flags", cards[r].Size, j.Size)}
			}
			if cards[r].Plaintext != j.Plaintext {
				return &Error{Rank: r, Cause: fmt.Errorf("it and rank %d differ in whether to encrypt; give all ranks the same flags", j.Rank)}
			}
			return nil
		})
	}
	if err := readers.Wait(); err != nil {
		var absent []int
		for r, c := range cards {
			if c.Version == 0 {
				absent = append(absent, r)
			}
		}
		return layout{}, j.explain(ctx, err, absent)
	}
	return newLayout(cards), nil
}
