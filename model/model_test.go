package model

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/model/checkpoint"
	"lockstep/test/fixture"
)

// zeros is one layer of SmolLM2-135M's shape with a smaller vocabulary, and the size of its weights.
func zeros(t *testing.T) (*Stored, int) {
	const hidden, kv, mlp, vocab = 576, 192, 1536, 4096
	header, size := map[string]any{}, 0
	for name, shape := range map[string][2]int{
		"embed_tokens": {vocab, hidden}, "norm": {1, hidden},
		"layers.0.input_layernorm": {1, hidden}, "layers.0.post_attention_layernorm": {1, hidden},
		"layers.0.self_attn.q_proj": {hidden, hidden}, "layers.0.self_attn.o_proj": {hidden, hidden},
		"layers.0.self_attn.k_proj": {kv, hidden}, "layers.0.self_attn.v_proj": {kv, hidden},
		"layers.0.mlp.gate_proj": {mlp, hidden}, "layers.0.mlp.up_proj": {mlp, hidden}, "layers.0.mlp.down_proj": {hidden, mlp},
	} {
		end := size + 2*shape[0]*shape[1]
		header["model."+name+".weight"] = map[string]any{"dtype": "BF16", "shape": shape, "data_offsets": []int{size, end}}
		size = end
	}
	text, err := json.Marshal(header)
	fixture.Must(t, err)
	dir := t.TempDir()
	file := slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, make([]byte, size))
	fixture.Must(t, os.WriteFile(filepath.Join(dir, checkpoint.SingleFile), file, 0o600))
	ckpt, err := checkpoint.Open(dir)
	fixture.Must(t, err)
	t.Cleanup(func() { ckpt.Close() })
	s, err := Find(Config{Type: "llama", Activation: device.GatedSiLU, Windows: []int{0}, Layers: 1, Hidden: hidden, Intermediate: mlp, Heads: 9, KVHeads: 3, HeadDim: 64, Vocab: vocab, TiedHead: true}, ckpt)
	fixture.Must(t, err)
	return s, size
}

func TestEachRankHoldsOnlyItsShard(t *testing.T) {
	stored, whole := zeros(t)
	for _, split := range []Split{ByOutput, ByInput} {
		for ranks := 1; ranks <= 4; ranks++ {
			job, held := rand.Text(), make([]int, ranks)
			var all errgroup.Group
			for r := range ranks {
				all.Go(func() error {
					g, err := collective.Join(t.Context(), collective.Config{Job: job, Rank: r, Size: ranks})
					if err != nil {
						return err
					}
					defer g.Close()
					d, _ := cpu.New(cpu.Options{})
					defer d.Close()
					m, err := Load(stored, d, g, Options{MaxRows: 1, MaxDraws: 1, LogitRows: 1, Split: split})
					if err == nil {
						held[r] = m.WeightBytes()
					}
					return err
				})
			}
			fixture.Must(t, all.Wait())
			total := 0
			for _, bytes := range held {
				total += bytes
			}
			if total < whole || slices.Max(held) > whole/ranks*115/100 {
				t.Errorf("split %d: %d ranks hold %v of %d bytes", split, ranks, held, whole)
			}
		}
	}
}

func FuzzConfig(f *testing.F) {
	paths, err := filepath.Glob(fixture.Dir("families/*/config.json"))
	fixture.Must(f, err)
	for _, path := range paths {
		data, err := os.ReadFile(path)
		fixture.Must(f, err)
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		c, err := parseConfig(data)
		if err == nil && (c.Heads/c.KVHeads < 1 || c.HeadDim < 1 || c.Context < 1 || len(c.Windows) != c.Layers ||
			c.Experts.Chosen > c.Experts.Count || c.RoPE != RoPE{} && c.RoPE.Theta <= 0) {
			t.Fatalf("accepted %+v", c)
		}
	})
}

func TestEarlySpellingOfLlama(t *testing.T) {
	_, err := ReadConfig(fixture.Copy(t, "llama-f32", "config.json", map[string]any{"architectures": []string{"LLaMAForCausalLM"}}))
	fixture.Must(t, err)
}
