package workload

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"lockstep/device"
	"lockstep/internal/permanent"
	"lockstep/source/batchfile"
	"lockstep/test/fixture"
)

const (
	decoder = "llama-bf16"
	encoder = "embedders/bert-mean"
)

// wantRefusal wants an error that ends the job and names a cause. The folder's own name does not count.
func wantRefusal(t *testing.T, err error, dir, cause string) {
	t.Helper()
	if e, ok := errors.AsType[*permanent.Error](err); !ok || !e.Usage || !strings.Contains(strings.ReplaceAll(err.Error(), dir, ""), cause) {
		t.Errorf("got %v, want a refusal that names %s", err, cause)
	}
}

func check(dir string) error { return Models{}.Check(Folder{Dir: dir, Ranks: 1}) }

func write(t *testing.T, dir, name, content string) {
	path := filepath.Join(dir, name)
	fixture.Must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	fixture.Must(t, os.WriteFile(path, []byte(content), 0o600))
}

func TestFilesThatChangeTheModelAreRefusedByName(t *testing.T) {
	for _, model := range []string{decoder, encoder} {
		for _, name := range []string{
			"adapter_config.json", "custom_generate/generate.py", "additional_chat_templates/default.jinja",
		} {
			dir := withTokenizer(t, model)
			write(t, dir, name, "{}")
			wantRefusal(t, check(dir), dir, name)
			if filepath.Ext(name) != ".jinja" { // such folders are often published without a config
				fixture.Must(t, os.Remove(filepath.Join(dir, "config.json")))
				wantRefusal(t, check(dir), dir, name)
			}
		}
	}
}

func TestAQuantizationFileThatTheWeightsBelieIsRefused(t *testing.T) {
	for name, content := range map[string]string{
		"hf_quant_config.json": `{"quantization": {"quant_algo": "FP8"}}`, "quantize_config.json": `{"bits": 4}`,
		"quant_config.json": `{"w_bit": 4}`, "quantization_config.json": `{"quant_method": "fp8"}`,
	} {
		dir := withTokenizer(t, decoder)
		write(t, dir, name, content)
		_, err := Models{}.Open(Folder{Dir: dir, Ranks: 1})
		wantRefusal(t, err, dir, "is quantised by")
	}
}

func TestHarmlessFilesLeaveTheJobAlone(t *testing.T) {
	dir := withTokenizer(t, decoder)
	want := settingsOf(t, Models{}, dir)
	for _, name := range []string{"chat_template.json", "additional_chat_templates/tool_use.jinja", "modeling_llama.py", "training_args.bin", "vocab.json"} {
		write(t, dir, name, "{}")
	}
	if got := settingsOf(t, Models{}, dir); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestUnsupportedKeysAreRefusedByName(t *testing.T) {
	type object = map[string]any
	for _, c := range []struct {
		file, key string
		value     any
		want      string
	}{
		{"tokenizer_config.json", "auto_map", object{"AutoTokenizer": []any{"own.Tokenizer", nil}}, "auto_map"},
		{"tokenizer_config.json", "auto_map", []any{"own.Tokenizer", nil}, "auto_map"},
		{"tokenizer_config.json", "fast_tokenizer_files", []string{"tokenizer.4.0.json"}, "fast_tokenizer_files"},
		{"config.json", "configuration_files", []string{"config.4.0.json"}, "configuration_files"},
		{"config.json", "transformers_weights", "other.safetensors", "transformers_weights"},
		{"config.json", "quantization_config", "fp8", "quantization_config"},
		{"generation_config.json", "eos_token_id", make([]int, 2000), "eos_token_id"},
		{"config.json", "compression_config", object{"format": "sparse-bitmask"}, "compression_config"},
		{"config.json", "quantization_config", object{"quant_algo": "W4A8_AWQ", "producer": object{"name": "modelopt"}}, "W4A8_AWQ"},
	} {
		dir := fixture.Copy(t, decoder, c.file, object{c.key: c.value})
		wantRefusal(t, check(dir), dir, c.want)
	}
}

func TestDamagedFilesAreRefusedUnread(t *testing.T) {
	for cause, damage := range map[string]func(path string) error{
		"which does not exist":  func(path string) error { return os.Symlink("../../blobs/gone", path) },
		"is not a regular file": func(path string) error { return syscall.Mkfifo(path, 0o600) },
		"reads at most": func(path string) error {
			return errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, 129<<20))
		},
	} {
		for _, name := range []string{"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "modules.json"} {
			dir := withTokenizer(t, decoder)
			fixture.Must(t, os.RemoveAll(filepath.Join(dir, name)))
			fixture.Must(t, damage(filepath.Join(dir, name)))
			err := check(dir)
			wantRefusal(t, err, dir, name)
			wantRefusal(t, err, dir, cause)
		}
	}
}

func TestAnUnsupportedTokenizerIsRefusedBeforeTheWeightsArrive(t *testing.T) {
	for _, model := range []string{decoder, encoder} {
		dir := fixture.Copy(t, model, "tokenizer.json", map[string]any{"model": map[string]any{"type": "Unigram", "vocab": []any{}}})
		fixture.Must(t, os.Remove(filepath.Join(dir, "model.safetensors")))
		wantRefusal(t, check(dir), dir, "Unigram")
	}
}

func TestAWeightTypeMustBeTheStoredOne(t *testing.T) {
	settingsOf(t, Models{WeightType: device.BF16}, fixture.Dir(decoder))
	for _, model := range []string{decoder, encoder} {
		_, err := Models{WeightType: device.F16}.Open(Folder{Dir: fixture.Dir(model), Ranks: 1})
		wantRefusal(t, err, fixture.Dir(model), "--dtype float16")
	}
}

func settingOf(t *testing.T, dir, name string) batchfile.Setting {
	settings := settingsOf(t, Models{}, dir)
	return settings[slices.IndexFunc(settings, func(s batchfile.Setting) bool { return s.Name == name })]
}

// 0.1.0 gave all these folders one digest.
func TestTokensThatOtherFilesAddAreInTheJobHash(t *testing.T) {
	plain := settingOf(t, fixture.Dir(decoder), "tokenizer")
	with := func(file, content string) batchfile.Setting {
		dir := withTokenizer(t, decoder)
		write(t, dir, file, content)
		return settingOf(t, dir, "tokenizer")
	}
	seen := map[string]bool{plain.Value: true}
	for _, s := range []batchfile.Setting{
		with("added_tokens.json", `{"he": 1}`),
		with("added_tokens.json", `{"in": 1}`),
		with("special_tokens_map.json", `{"additional_special_tokens": ["he"]}`),
	} {
		if seen[s.Value] || s.Format1 != plain.Value {
			t.Errorf("got %+v, want a new value that was %s", s, plain.Value)
		}
		seen[s.Value] = true
	}
	if s := with("added_tokens.json", `{"<|im_end|>": 2}`); s != plain {
		t.Errorf("a token that tokenizer.json has too: got %+v, want %+v", s, plain)
	}
}

// The digests are those that 0.1.0 wrote for the same folders.
func TestDefaultsThatAreNowHonouredKeepTheirOldDigest(t *testing.T) {
	greedy := fixture.Copy(t, decoder, "generation_config.json", map[string]any{"do_sample": false, "temperature": 0.5})
	legacy := fixture.Copy(t, decoder, "config.json", map[string]any{"temperature": 0.5})
	fixture.Must(t, os.Remove(filepath.Join(legacy, "generation_config.json")))
	for dir, was := range map[string]string{greedy: "1a45cb5d", legacy: "1ef78e9c", fixture.Dir(decoder): ""} {
		if s := settingOf(t, dir, "generation-config"); s.Format1 != was || s.Value == was {
			t.Errorf("got %+v, want one that was %q", s, was)
		}
	}
}
