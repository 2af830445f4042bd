package model_test

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/model/checkpoint"
	"lockstep/test/fixture"
)

// editWeights rewrites the weights in dir. edit may change the header's entries, and returns the new data.
func editWeights(t *testing.T, dir string, edit func(entries map[string]any, data []byte) []byte) {
	path := filepath.Join(dir, checkpoint.SingleFile)
	file, err := os.ReadFile(path)
	fixture.Must(t, err)
	end := 8 + binary.LittleEndian.Uint64(file)
	var entries map[string]any
	fixture.Must(t, json.Unmarshal(file[8:end], &entries))
	data := edit(entries, file[end:])
	header, err := json.Marshal(entries)
	fixture.Must(t, err)
	file = slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header, data)
	fixture.Must(t, os.WriteFile(path, file, 0o600))
}

// addTensor appends a tensor of one float to the weights in dir.
func addTensor(t *testing.T, dir, name string) {
	editWeights(t, dir, func(entries map[string]any, data []byte) []byte {
		entries[name] = map[string]any{"dtype": "F32", "shape": []int{1}, "data_offsets": []int{len(data), len(data) + 4}}
		return append(data, 0, 0, 0, 0)
	})
}

func TestUnreadTensorsAreRefusedUnlessHarmless(t *testing.T) {
	for _, c := range []struct {
		family, tensor string
		harmless       bool
	}{
		{"qwen3", "model.norm.bias", false},
		{"qwen3", "model.embed_tokens.weight_scale", false},
		{"qwen3", "model.embed_positions.weight", false},
		{"qwen3", "lm_head.bias", false},
		{"qwen3", "model.layers.9.mlp.up_proj.weight", false},
		{"qwen3", "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight", false},
		{"qwen3", "model.layers.0.self_attn.bias", false},
		{"bert", "embeddings.task_type_embeddings.weight", false},
		{"qwen3", "model.layers.0.self_attn.rotary_emb.inv_freq", true},
		{"qwen3", "mtp.layers.0.mlp.up_proj.weight", true},
		{"qwen3", "v_head.summary.weight", true},
		{"gemma3", "vision_tower.extra.weight", true},
		{"gemma3", "audio_tower.conv.weight", false},
		{"gemma3-text", "vision_tower.extra.weight", false},
		{"qwen3-embedder", "lm_head.weight", true},
		{"bert", "bert.embeddings.position_ids", true},
		{"bert", "cls.seq_relationship.bias", true},
	} {
		dir := changed(t, c.family, nil)
		addTensor(t, dir, c.tensor)
		if _, err := find(t, dir); c.harmless && err != nil || !c.harmless && !strings.Contains(fmt.Sprint(err), c.tensor) {
			t.Errorf("%s with %s: got %v", c.family, c.tensor, err)
		}
	}
}

func TestLayersBeyondTheConfigAreRefusedUnlessDeclaredAsDrafts(t *testing.T) {
	for family, key := range map[string]string{"llama-biases": "num_hidden_layers", "bert": "num_hidden_layers", "gpt2": "n_layer", "distilbert": "n_layers"} {
		if _, err := find(t, changed(t, family, map[string]any{key: 1})); !strings.Contains(fmt.Sprint(err), "1 layers ("+key+")") {
			t.Errorf("%s: got %v", family, err)
		}
	}
	for _, key := range []string{"num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"} {
		dir := changed(t, "llama-biases", map[string]any{"num_hidden_layers": 1, key: 1})
		if _, err := find(t, dir); err != nil {
			t.Errorf("%s: %v", key, err)
		}
		addTensor(t, dir, "model.layers.2.enorm.weight")
		if _, err := find(t, dir); err == nil {
			t.Errorf("%s: a second draft layer was accepted", key)
		}
	}
}
