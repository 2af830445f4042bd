package model

import (
	"cmp"
	"errors"
	"fmt"
	"math/big"
	"reflect"
	"slices"

	"github.com/tidwall/gjson"

	"lockstep/device"
	"lockstep/model/identity"
)

const (
	maxNGramHeads = 256     // of all layers together
	maxNGramRows  = 1 << 30 // of a layer's table, which leaves an int32 room for the gaps between primes
	maxNGramTaps  = 16
)

// NGrams describes the embeddings of hashed n-grams that join the residual streams. It is zero in a model that has none.
type NGrams struct {
	Layers    []int `json:"ple_layer_ids"` // before which they join, in order. The file counts them from 1, and this from 0
	Width     int   `json:"ple_embed_dim"` // of all of a layer's heads
	Taps      int   `json:"ple_conv_kernel_size"`
	Longest   int   `json:"ngram_size"`
	HeadsEach int   `json:"heads_per_ngram"`                    // for each length from 2 on
	LeastRows int   `json:"ngram_vocab_size_base"`              // of a head
	RowUnit   int   `json:"make_ngram_vocab_size_divisible_by"` // to which a table is padded
	EOS       int   `json:"-"`
}

func (n NGrams) heads() int { return (n.Longest - 1) * n.HeadsEach }

// readNGrams sets c.NGrams, once c.Windows is known.
func (f *configFile) readNGrams(c *Config) error {
	n := NGrams{Width: c.Hidden, Taps: 4, Longest: 3, HeadsEach: 8, LeastRows: 20_000_000, RowUnit: 128}
	if err := f.decode(&n); err != nil || len(n.Layers) == 0 {
		return err
	}
	slices.Sort(n.Layers)
	n.Layers = slices.Compact(n.Layers)
	for i, id := range n.Layers {
		if id < 1 || id > c.Layers || c.Windows[id-1] != NoAttention {
			return fmt.Errorf("ple_layer_ids has %d, and must count layers with linear_attention from 1", id)
		}
		n.Layers[i] = id - 1
	}
	if n.Longest < 2 || n.Longest > device.MaxNGram {
		return fmt.Errorf("ngram_size is %d, and must be from 2 to %d", n.Longest, device.MaxNGram)
	}
	if err := f.checkSize("heads_per_ngram", n.HeadsEach, maxNGramHeads/(n.Longest-1)/len(n.Layers)); err != nil {
		return err
	}
	if err := cmp.Or(
		f.checkSize("ple_embed_dim", n.Width, maxDimension), f.checkSize("ple_conv_kernel_size", n.Taps, maxNGramTaps),
		f.checkSize("ngram_vocab_size_base", n.LeastRows, maxNGramRows/n.heads()), f.checkSize("make_ngram_vocab_size_divisible_by", n.RowUnit, maxDimension),
	); err != nil {
		return err
	}
	if n.Width%n.heads() != 0 {
		return fmt.Errorf("ple_embed_dim is %d, and must be a multiple of the %d heads of n-grams", n.Width, n.heads())
	}
	ids := gjson.ParseBytes(f.raw["eos_token_id"]).Array()
	if len(ids) == 0 || ids[0].Type != gjson.Number || ids[0].Int() < 0 || ids[0].Int() >= int64(c.Vocab) {
		return errors.New("a model with ple_layer_ids needs an eos_token_id of its vocabulary beside them, at which n-grams start anew")
	}
	n.EOS = int(ids[0].Int())
	c.NGrams = n
	return nil
}

// layOut gives the heads of the layer that has that turn among Layers, and the rows of its table.
// The heads of all layers have successive primes as their sizes.
func (n NGrams) layOut(turn int) (heads []device.NGramHead, rows int) {
	for size, found := n.LeastRows, 0; len(heads) < n.heads(); size++ {
		if !big.NewInt(int64(size)).ProbablyPrime(0) { // which is exact at these sizes
			continue
		}
		found++
		if found > turn*n.heads() {
			heads = append(heads, device.NGramHead{Length: int32(2 + len(heads)/n.HeadsEach), First: int32(rows), Rows: int32(size)})
			rows += size
		}
	}
	return heads, (rows + n.RowUnit - 1) / n.RowUnit * n.RowUnit
}

func (n NGrams) identityIfSet() identity.Record {
	if reflect.ValueOf(n).IsZero() {
		return nil
	}
	return identity.Record{
		identity.Always("Layers", n.Layers),
		identity.Always("Width", n.Width),
		identity.Always("Taps", n.Taps),
		identity.Always("Longest", n.Longest),
		identity.Always("HeadsEach", n.HeadsEach),
		identity.Always("LeastRows", n.LeastRows),
		identity.Always("RowUnit", n.RowUnit),
		identity.Always("EOS", n.EOS),
	}
}
