package model_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeldir"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

func TestReferencesCatchMisreadQwen4(t *testing.T) {
	for _, c := range []keyChange{
		{"qwen4-exp-text", "indexer_budget", 128}, {"qwen4-exp-text", "indexer_budget", 28}, {"qwen4-text", "indexer_budget", 28},
		{"qwen4-exp-text", "eos_token_id", 3}, {"qwen4-exp-text", "norm_topk_prob", true}, {"qwen4-text", "output_gate_type", "sigmoid"},
	} {
		c.wantOtherAnswers(t)
	}
	for _, m := range []misreading{
		{"norms of the streams that scale by w", "qwen4-moe", `hc_norm`, shift(-1)},
		{"norms of the index that scale by w", "qwen4-moe", `indexer\.k_layernorm`, shift(-1)},
		{"norms of the n-grams that scale by w", "qwen4-moe", `norm_conv`, shift(-1)},
		{"another stream's share", "qwen4-text", `block_inject_weight`, roll(0)},
		{"the convolution's taps out of turn", "qwen4-moe", `ple\.conv1d`, roll(2)},
		{"the multipliers out of turn", "qwen4-exp-text", `layer_multipliers`, roll(0)},
		{"the table's shards out of turn", "qwen4-moe", `layers\.0\..*shard_[01]\.`, exchange},
	} {
		if exact.run(t, m.apply(t, filepath.Join("..", "families", m.folders))).MatchFloat32() == nil {
			t.Errorf("%s still matches with %s", m.folders, m.name)
		}
	}
}

func TestUnsupportedQwen4ConfigsAreRefusedByName(t *testing.T) {
	for key, values := range map[string][]any{
		"hc_count": {1, 0, 1000}, "hc_lowrank": {0}, "decoder_sparse_step": {2},
		"indexer_n_heads": {33}, "indexer_kv_heads": {2}, "indexer_head_dim": {8}, "indexer_budget": {0, 22}, "indexer_compress_ratio": {2},
		"ple_layer_ids": {[]int{0}, []int{1}, []int{3}}, "ngram_size": {1, 9}, "heads_per_ngram": {0, 1 << 62}, "ple_embed_dim": {16},
		"ple_conv_kernel_size": {0}, "ngram_vocab_size_base": {0, 1 << 30}, "eos_token_id": {nil, []int{}, 67, "end"},
	} {
		for _, value := range values {
			keyChange{"qwen4-exp-text", key, value}.wantRefusal(t)
		}
	}
}

func TestNGramTablesThatDoNotFitTheConfigAreRefused(t *testing.T) {
	rewritten := func(tensors string, edit func([]storedTensor)) string {
		return misreading{tensors: tensors, edit: edit}.apply(t, "../families/qwen4-exp-text")
	}
	for want, dir := range map[string]string{
		"ngram_embedding.weight":  changed(t, "qwen4-exp-text", map[string]any{"ngram_vocab_size_base": 50}),
		"ngram_heads_vocab_sizes": rewritten(`vocab_sizes`, roll(0)),
		"ngram_heads_offsets":     rewritten(`offsets`, roll(0)),
		"layer_multipliers":       rewritten(`layer_multipliers`, eachByte(func(b byte) byte { return b | 0x80 })),
	} {
		err := exact.onRanks(t, func(d device.Device, g collective.Group) error {
			_, err := modeltest.Run(dir, d, g, modeltest.Options{})
			return err
		})
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want an error with %s", err, want)
		}
	}
}

// With Transformers' defaults, a table has the 16 primes from 20,000,003 on as its heads' rows, 320,001,536 with the padding, of 128 numbers.
func TestAGPUNeedsNoRoomForNGramTables(t *testing.T) {
	for quantization, width := range map[string]int{"null": 2, `{"quant_method": "fp8", "modules_to_convert": ["ngram_embedding"]}`: 1} {
		s := assumed(t, `{"model_type": "qwen4_moe_text", "ple_layer_ids": [2], "eos_token_id": 1, "num_hidden_layers": 4,
			"num_experts": 16, "quantization_config": `+quantization+`}`)
		want, shard := 320_001_536*128*width, s.Shard(4, model.Options{}, false)
		if got := shard.Bytes(false) - shard.Bytes(true); s.TableBytes() != want || got > want/4 || got < want/4-want/1000 {
			t.Errorf("the tables take %d bytes, want %d, and one of four CPUs holds %d more than a GPU", s.TableBytes(), want, got)
		}
		folder := modeldir.Folder{Stored: s}
		fixture.Must(t, folder.CheckTables(4, want/4))
		if err := folder.CheckTables(4, want/5); !strings.Contains(fmt.Sprint(err), "--mem") {
			t.Errorf("with too little of the host's memory: %v", err)
		}
	}
}
