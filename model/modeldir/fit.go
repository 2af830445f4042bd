package modeldir

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/internal/permanent"
	"lockstep/model"
)

// MemoryError says that a rank has too little memory for the model.
type MemoryError struct{ error }

// TooLarge returns a MemoryError that is marked permanent.
func TooLarge(format string, args ...any) error {
	return permanent.Mark(MemoryError{fmt.Errorf(format, args...)})
}

// IBytes spells a size for people.
func IBytes(n int) string { return humanize.IBytes(uint64(n)) }

// CheckFit refuses a model that would run out of memory half loaded, where the kernel would kill it
// without a word. Every rank calls it, to load with o and leave headroom bytes. ownMemory says
// that each rank brings memory of its own.
func (f *Folder) CheckFit(d device.Device, g collective.Group, o model.Options, headroom int, ownMemory bool) error {
	free, err := d.Available()
	if err != nil {
		return err
	}
	widened := d.WeightType(f.Stored.WeightType()) == device.F32
	fits := func(ranks int) bool {
		// A fiftieth is for padding, and some KV cache.
		return f.Stored.Shard(ranks, o, widened).Bytes(ownMemory)+headroom <= free-free/50
	}
	if fits(g.Size()) {
		// No rank takes memory until all have looked.
		return g.Exchange(0, make([]uint64, g.Size()))
	}

	wayOn := "allow more memory (under Slurm, --mem)"
	if ownMemory {
		wayOn = "no number of ranks would hold them; free that memory, or use larger GPUs"
	}
	for ranks := g.Size() + 1; ownMemory && f.Config.CheckRanks(ranks) == nil; ranks++ {
		if fits(ranks) {
			wayOn = fmt.Sprintf("%d ranks would hold them", ranks)
			break
		}
	}
	return TooLarge("the model does not fit: its weights take %s, and each of %d ranks has %s free on %s; %s",
		IBytes(f.Stored.Shard(1, o, widened).Weights+f.Stored.TableBytes()), g.Size(), IBytes(free), d.Name(), wayOn)
}

// CheckTables refuses a model whose tables do not fit in a rank's part of its host's memory.
func (f *Folder) CheckTables(ranks, hostMemory int) error {
	if f.Stored.TableBytes() == 0 {
		return nil
	}
	if tables := f.Stored.Shard(ranks, model.Options{}, false).Tables; tables > hostMemory {
		return TooLarge("the model does not fit: a rank keeps %s of its tables in the host's memory, of which each has %s; allow more memory (under Slurm, --mem)",
			IBytes(tables), IBytes(hostMemory))
	}
	return nil
}
