package collective

import (
	"fmt"
	"slices"
)

func (g *shm) Exchange(mine uint64, all []uint64) error {
	if err := g.unusable(); err != nil {
		return err
	}
	turn := g.turn()
	g.ctl.gates[g.rank].word[turn] = mine
	if err := g.barrier(&g.busy); err != nil {
		return err
	}
	for r := range g.ctl.statuses {
		all[r] = g.ctl.gates[r].word[turn]
	}
	return nil
}

func (g *shm) Announce(msg []byte, root int) ([]byte, error) {
	checkRoot(root, g.size)
	if g.rank == root {
		return msg, g.send(msg)
	}
	total, piece, err := g.receive(&g.idle)
	if err != nil {
		return msg[:0], err
	}
	msg = slices.Grow(msg[:0], total)[:total]
	return msg, g.receiveRest(msg, piece)
}

func (g *shm) BroadcastBytes(buf []byte, root int) error {
	checkRoot(root, g.size)
	if g.rank == root {
		return g.send(buf)
	}
	total, piece, err := g.receive(&g.busy)
	if err != nil {
		return err
	}
	if total != len(buf) {
		g.Abort(wrongLength(len(buf), g.first+root, total))
		return g.unusable()
	}
	return g.receiveRest(buf, piece)
}

// turn is the half of the mail, and of each gate's words, that the next barrier carries.
func (g *shm) turn() int { return int((g.barriers + 1) % 2) }

// send passes msg in pieces, a barrier for each. It fills one half of the mail
// while the other ranks empty the other.
func (g *shm) send(msg []byte) error {
	for rest := msg; ; {
		if err := g.unusable(); err != nil {
			return err
		}
		mail := &g.ctl.mail[g.turn()]
		mail.total = uint64(len(msg))
		rest = rest[copy(mail.data[:], rest):]
		if err := g.barrier(&g.busy); err != nil || len(rest) == 0 {
			return err
		}
	}
}

// receive waits for the next piece, which is valid until the next barrier.
func (g *shm) receive(w *waiter) (total int, piece []byte, err error) {
	turn := g.turn()
	if err := g.barrier(w); err != nil {
		return 0, nil, err
	}
	mail := &g.ctl.mail[turn]
	return int(mail.total), mail.data[:], nil
}

// receiveRest fills buf from the first piece and those that follow.
func (g *shm) receiveRest(buf, piece []byte) (err error) {
	for {
		buf = buf[copy(buf, piece):]
		if len(buf) == 0 {
			return nil
		}
		if _, piece, err = g.receive(&g.busy); err != nil {
			return err
		}
	}
}

func wrongLength(want, root, got int) error {
	return fmt.Errorf("expected a broadcast of %d bytes, but rank %d sent %d", want, root, got)
}

func checkRoot(root, size int) {
	if root < 0 || root >= size {
		panic(fmt.Sprintf("collective: root %d in a group of %d", root, size))
	}
}
