package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

func (j *job) matches(ref fixture.Reference) {
	j.t.Helper()
	_, err := ref.MatchFloat32(j.answers())
	fixture.Must(j.t, err)
}

func without(t *testing.T, dir string, files ...string) string {
	for _, file := range files {
		fixture.Must(t, os.Remove(filepath.Join(dir, file)))
	}
	return dir
}

func TestTokenizerFromAnotherFolderOrModel(t *testing.T) {
	const model = "llama-f32"
	ref := fixture.Of(t, model)
	bare := without(t, fixture.Copy(t, model, "config.json", nil), "tokenizer.json", "tokenizer_config.json")
	donor := without(t, fixture.Copy(t, model, "config.json", nil), "config.json", "model.safetensors")

	j := newJob(t, bare, referenceLines(ref)...)
	j.start(1).expect(2, "--tokenizer")
	j.start(1, "--dry-run").expect(2, "--tokenizer")
	j.start(1, "--tokenizer", bare).expect(2, "has no tokenizer.json")
	j.start(2, "--tokenizer", donor, "--dtype=float32").expect(0)
	j.matches(ref)

	env, _ := startHub(t, donor)
	for _, offline := range []string{"HF_HUB_OFFLINE=", "HF_HUB_OFFLINE=1"} {
		j = newJob(t, bare, referenceLines(ref)...)
		start(t, append(env, offline), append([]string{"run", "--nproc-per-node=2"}, j.flags("--tokenizer=acme/tiny", "--dtype=float32")...)...).expect(0)
		j.matches(ref)
	}
	start(t, env, append([]string{"run"}, j.flags("--tokenizer=acme/absent")...)...).expect(1, "--tokenizer acme/absent")
}

func TestChatTemplateFromAFile(t *testing.T) {
	const model = "llama-f32"
	var config struct {
		Template string `json:"chat_template"`
	}
	data, err := os.ReadFile(filepath.Join(fixture.Dir(model), "tokenizer_config.json"))
	fixture.Must(t, err)
	fixture.Must(t, json.Unmarshal(data, &config))
	save := func(text string) string {
		path := filepath.Join(t.TempDir(), "template.jinja")
		fixture.Must(t, os.WriteFile(path, []byte(text), 0o600))
		return path
	}

	ref := fixture.Of(t, model)
	j := newJob(t, fixture.Copy(t, model, "tokenizer_config.json", map[string]any{"chat_template": "{{ messages[0].content }}"}), referenceLines(ref)...)
	asNotepadSavesIt := "\uFEFF" + strings.ReplaceAll(config.Template+"\n", "\n", "\r\n")
	j.start(2, "--chat-template", save(asNotepadSavesIt), "--dtype=float32").expect(0)
	j.matches(ref)
	j.start(1, "--dtype=float32").expect(2, "tokenizer") // answers of two templates are not mixed

	for text, cause := range map[string]string{
		"{% for m in messages %}":                "cannot parse",
		"":                                       "never reads messages",
		"\xff\xfe{\x00":                          "UTF-8",
		`{"chat_template": "{{ messages[0] }}"}`: "is JSON",
	} {
		j.start(1, "--chat-template", save(text)).expect(2, cause)
	}
	j.start(1, "--chat-template", config.Template).expect(2, "takes a file")
}

// The sizes are Llama-3.1-70B's, whose 70,553,706,496 weights take 131 GiB.
func TestADryRunSizesAModelFromItsConfigAlone(t *testing.T) {
	dir := t.TempDir()
	fixture.Must(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{"model_type": "llama", "torch_dtype": "bfloat16",
		"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
		"vocab_size": 128256, "max_position_embeddings": 8192, "auto_map": {"AutoModelForCausalLM": "own.Model"}}`), 0o600))
	j := newJob(t, dir, fixture.Line("a", map[string]any{"prompt": "a"}))
	printed := j.start(1, "--dry-run").expect(0, "no tokenizer", "auto_map").stdout.String()
	for _, want := range []string{"1 good", "weights: 131 GiB", "3 of 80 GB, or 2 of 141 GB"} {
		if !strings.Contains(printed, want) {
			t.Errorf("%q is not in:\n%s", want, printed)
		}
	}
}
