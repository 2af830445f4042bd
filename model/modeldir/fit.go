package modeldir

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/internal/limits"
	"lockstep/internal/permanent"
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
// without a word. Every rank calls it, and needs that many bytes beside its weights. ownMemory says
// that each rank brings memory of its own.
func (f *Folder) CheckFit(d device.Device, g collective.Group, beside int, ownMemory bool) error {
	free, err := d.Available()
	if err != nil {
		return err
	}
	weights, ranks := f.Stored.Bytes(d), g.Size()
	if !ownMemory {
		weights += f.Stored.TableBytes()
	} else if err := checkHostFit(f.Stored.TableBytes() / ranks); err != nil {
		return err
	}
	// A twentieth is for uneven shards and some KV cache.
	room := max(free-free/20-beside, 1)
	if need := (weights + room - 1) / room; need > ranks {
		wayOn := "allow more memory (under Slurm, --mem)"
		if ownMemory && f.Config.CheckRanks(need) == nil {
			wayOn = fmt.Sprintf("%d ranks would hold them", need)
		} else if ownMemory {
			wayOn = "no number of ranks would hold them; free that memory, or use larger GPUs"
		}
		return TooLarge("the model does not fit: its weights take %s, and each of %d ranks has %s free on %s; %s",
			IBytes(weights), ranks, IBytes(free), d.Name(), wayOn)
	}
	// No rank takes memory until all have looked.
	return g.Exchange(0, make([]uint64, ranks))
}

// checkHostFit refuses a GPU's share of the tables that its host has no room for.
func checkHostFit(tables int) error {
	if tables == 0 {
		return nil
	}
	free, err := limits.Memory()
	if err == nil && tables > int(free) {
		return TooLarge("the model does not fit: each rank keeps %s of its tables in the host's memory, which has %s free; allow more memory (under Slurm, --mem)",
			IBytes(tables), IBytes(int(free)))
	}
	return err
}
