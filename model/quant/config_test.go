package quant

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"lockstep/device"
	"lockstep/test/fixture"
)

// parse reads the value of config.json's quantization_config.
func parse(settings string) (Scheme, error) {
	return parseScheme("", map[string][]byte{"config.json": []byte(`{"quantization_config":` + settings + `}`)})
}

func mustParse(t testing.TB, settings string) Scheme {
	t.Helper()
	s, err := parse(settings)
	fixture.Must(t, err)
	return s
}

// compressed is the settings of compressed-tensors with one group, for every Linear. Each of more ends in a comma.
func compressed(weights string, more ...string) string {
	return `{"quant_method":"compressed-tensors",` + strings.Join(more, "") + `"config_groups":{"g":{"targets":["Linear"],"weights":` + weights + `}}}`
}

func layoutOf(t testing.TB, s Scheme, name string) layout {
	t.Helper()
	l, err := newMatcher(s.rules).layout(name, Linear)
	fixture.Must(t, err)
	return l
}

// refusals are settings, each with what its error must hold.
var refusals = [][2]string{
	{`{"quant_method":"bitsandbytes"}`, `"bitsandbytes" is not supported; in place`},
	{`{"load_in_4bit":true}`, "bitsandbytes"},
	{`{"quant_method":"gguf"}`, "W4A16"},
	{`{"quant_method":"auto-round"}`, "auto_gptq"},
	{`{"quant_method":"hqq\u001b"}`, `quantization_config.quant_method "hqq\x1b" is not supported; use`},
	{`{"bits":4}`, "quant_method is missing"},
	{`{"quant_method":7}`, "quant_method is 7, and must be a string"},
	{`"fp8"`, "must be an object"},

	{`{"quant_method":"fp8","fmt":"e5m2"}`, `fmt "e5m2"`},
	{`{"quant_method":"fp8","fmt":"e4m3fnuz"}`, "--quantization fp8"},
	{`{"quant_method":"fp8","expert_dtype":"fp4"}`, "expert_dtype"},
	{`{"quant_method":"fp8","scale_fmt":"ue5m3"}`, "scale_fmt"},
	{`{"quant_method":"fp8","activation_scheme":"other"}`, "activation_scheme"},
	{`{"quant_method":"fp8","weight_block_size":[128]}`, "weight_block_size"},
	{`{"quant_method":"fp8","weight_block_size":[0,1e99]}`, "weight_block_size"},
	{`{"quant_method":"fp8","modules_to_not_convert":"lm_head"}`, "list of names"},
	{`{"quant_method":"fp8","modules_to_not_convert":["a("]}`, `pattern "a("`},

	{`{"quant_method":"awq","bits":3}`, "bits 3"},
	{`{"quant_method":"awq","w_bit":8}`, "w_bit 8"},
	{`{"quant_method":"awq","version":"GEMV"}`, `version "GEMV"`},
	{`{"quant_method":"awq","format":"gemv_fast"}`, "gemm"},
	{`{"quant_method":"awq","backend":"llm-awq"}`, "backend"},
	{`{"quant_method":"awq","zero_point":false}`, "zero_point"},
	{`{"quant_method":"awq","group_size":0}`, "group_size"},

	{`{"quant_method":"gptq"}`, "bits is missing"},
	{`{"quant_method":"gptq","bits":3}`, "bits 3"},
	{`{"quant_method":"gptq","bits":8,"sym":false}`, "sym false"},
	{`{"quant_method":"gptq","bits":4,"desc_act":true}`, "desc_act true is not supported; use a release without act-order"},
	{`{"quant_method":"gptq","bits":4,"dynamic":{"+:.*up":{"desc_act":true}}}`, `dynamic."+:.*up".desc_act`},
	{`{"quant_method":"gptq","bits":4,"dynamic":{"up":{"bits":2}}}`, "bits 2"},
	{`{"quant_method":"gptq","bits":4,"checkpoint_format":"marlin"}`, `"marlin"`},
	{`{"quant_method":"gptq","bits":4,"is_marlin_format":true}`, "is_marlin_format"},
	{`{"quant_method":"gptq","bits":4,"pack_dtype":"int16"}`, "pack_dtype"},
	{`{"quant_method":"gptq","bits":4,"rotation":"hadamard"}`, "rotation"},
	{`{"quant_method":"gptq","bits":4,"adapter":{"name":"lora"}}`, "adapter"},

	{compressed(`{"num_bits":4,"group_size":128,"actorder":"group"}`), "act-order"},
	{compressed(`{"num_bits":4,"group_size":128,"actorder":"dynamic"}`), "act-order"},
	{compressed(`{"num_bits":4,"group_size":128,"actorder":true}`), "act-order"},
	{compressed(`{"num_bits":3}`), "config_groups.g.weights.num_bits 3"},
	{compressed(`{"type":"codebook"}`), `"codebook"`},
	{compressed(`{"symmetric":false}`), "symmetric"},
	{compressed(`{"dynamic":true}`), "dynamic"},
	{compressed(`{"strategy":"attn_head"}`), "strategy"},
	{compressed(`{"strategy":"group"}`), "group_size"},
	{compressed(`{"strategy":"block"}`), "block_structure"},
	{compressed(`{"type":"float","num_bits":4,"group_size":64}`), "NVFP4"},
	{compressed(`{"type":"float","group_size":32,"scale_dtype":"torch.uint8"}`), "scale_dtype"},
	{compressed(`{}`, `"format":"marlin-24",`), `"marlin-24"`},
	{compressed(`{}`, `"sparsity_config":{"format":"sparse-24-bitmask"},`), "sparsity_config.format"},
	{compressed(`{}`, `"transform_config":{"config_groups":{"u":{}}},`), "rotations"},
	{compressed(`{}`, `"ignore":["re:a{,3}"],`), "a{,3}"},

	{`{"quant_algo":"W4A16_AWQ"}`, `quant_algo "W4A16_AWQ"`},
	{`{"quant_method":"modelopt"}`, "quant_algo is missing"},
	{`{"quant_algo":"NVFP4","pre_quant_scale":true}`, "pre_quant_scale"},
	{`{"quant_algo":"MIXED_PRECISION"}`, "quantized_layers"},
	{`{"quant_algo":"MIXED_PRECISION","quantized_layers":{"a.b":{"quant_algo":"MXFP8"}}}`, `"a.b".quant_algo "MXFP8"`},
}

func TestUnsupportedSettingsAreRefusedByName(t *testing.T) {
	for _, c := range refusals {
		if _, err := parse(c[0]); err == nil || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%s: got %v, want %q", c[0], err, c[1])
		}
	}
}

func TestRefusalsNameTheFileThatHoldsTheKey(t *testing.T) {
	const gptq = `{"quantization_config":{"quant_method":"gptq","bits":4}}`
	for _, c := range []struct{ config, side, want string }{
		{gptq, `{"desc_act":true}`, "quantize_config.json: desc_act true"},
		{gptq, `{"dynamic":{"up":{"bits":2}}}`, "quantize_config.json: dynamic.up.bits 2"},
		{`{"quantization_config":{"quant_method":"gptq","bits":3,"dynamic":{"up":{}}}}`, `{"bits":4}`, "config.json: quantization_config.bits 3"},
		{`{"quantization":{"bits":4},"quantization_config":{"bits":4}}`, `{}`, `config.json: quantization {"bits":4} is not supported; in place of MLX's weights, use`},
		{`{"text_config":{"quantization":{"bits":4}}}`, `{}`, "config.json: text_config.quantization "},
	} {
		_, err := parseScheme("", map[string][]byte{"config.json": []byte(c.config), "quantize_config.json": []byte(c.side)})
		if err == nil || !strings.HasPrefix(err.Error(), c.want) {
			t.Errorf("%s and %s: got %v, want %q", c.config, c.side, err, c.want)
		}
	}
}

func TestSettingsThatChangeNothingAreAccepted(t *testing.T) {
	int4 := layout{code: device.Int4, blockRows: 1, blockCols: 128}
	for settings, want := range map[string]layout{
		`null`: {}, `{ }`: {},
		`{"quant_method":"modelopt","quant_algo":null}`:                                                         {},
		`{"quant_method":"modelopt","kv_cache_scheme":"FP8"}`:                                                   {},
		`{"quant_method":"gptq","bits":4,"format":"gptq_v2","desc_act":true,"static_groups":true,"damp":0.1}`:   int4,
		`{"quant_method":"gptq","bits":4,"desc_act":true,"group_size":-1,"rotation":null}`:                      {code: device.Int4, blockRows: 1, zeroOffset: 1},
		compressed(`{"num_bits":4,"group_size":128,"actorder":"static"}`, `"transform_config":{},`):             int4,
		compressed(`{"num_bits":4,"group_size":128,"actorder":false}`, `"sparsity_config":{"format":"dense"},`): int4,
		compressed(`{"type":"float","strategy":"block","block_structure":"64x32"}`):                             {code: device.FP8, blockRows: 64, blockCols: 32},
	} {
		if got := layoutOf(t, mustParse(t, settings), "up"); got != want {
			t.Errorf("%s: got %+v, want %+v", settings, got, want)
		}
	}
}

func TestSettingsAreFoundWhereverLibrariesWriteThem(t *testing.T) {
	const gptq = `{"quant_method":"gptq","bits":4,"group_size":32}`
	type files = map[string]string
	for _, c := range []struct {
		files         files
		want          string
		group, offset int
	}{
		{files{"config.json": `{"text_config":{"quantization_config":` + gptq + `}}`}, "gptq (int4)", 32, 1},
		{files{"config.json": `{"compression_config":` + compressed(`{}`) + `}`}, "compressed-tensors (int8)", 0, 0},
		{files{"quantize_config.json": `{"bits":4,"group_size":64}`}, "gptq (int4)", 64, 1},
		{files{"quant_config.json": `{"w_bit":4,"q_group_size":64,"version":"GEMM"}`}, "awq (int4)", 64, 0},
		{files{"quantization_config.json": `{"quant_method":"fp8"}`}, "fp8", 0, 0},
		{files{"hf_quant_config.json": `{"quantization":{"quant_algo":"NVFP4"}}`}, "modelopt (fp4)", 16, 0},
		{files{"hf_quant_config.json": `{"quantization":{"quant_algo":null,"kv_cache_quant_algo":null}}`}, "modelopt", 0, 0},
		{files{"config.json": `{"quantization_config":` + gptq + `}`, "quantize_config.json": `{"group_size":64,"format":"gptq_v2"}`}, "gptq (int4)", 32, 0},
		{files{"config.json": `{"quantization_config":` + gptq + `}`, "quant_config.json": `{"format":"gemv"}`}, "gptq (int4)", 32, 1},
	} {
		dir, config := t.TempDir(), `{}`
		for name, text := range c.files {
			fixture.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
			if name == "config.json" {
				config = text
			}
		}
		s, err := ReadScheme(dir, []byte(config))
		fixture.Must(t, err)
		if l := layoutOf(t, s, "up"); s.String() != c.want || l.blockCols != c.group || l.zeroOffset != c.offset {
			t.Errorf("%v: got %s, %+v", c.files, s, l)
		}
	}
	for _, name := range Files() {
		_, err := parseScheme("dir", map[string][]byte{"config.json": []byte(`{}`), name: []byte(`{"bits":`)})
		if err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("a damaged %s: got %v", name, err)
		}
	}
}

// scripts/reference/quantized_rules.py records the libraries' answers.
func TestRulesPickTheModulesThatTheLibrariesDo(t *testing.T) {
	var recorded struct {
		Names []string
		Cases []struct {
			Config json.RawMessage
			Groups []int // -1 for a plain module
		}
	}
	readJSON(t, "testdata/rules.json", &recorded)
	for _, c := range recorded.Cases {
		m := newMatcher(mustParse(t, string(c.Config)).rules)
		for i, name := range recorded.Names {
			class := Linear
			if strings.HasSuffix(name, "embed_tokens") {
				class = Embedding
			}
			l, err := m.layout(name, class)
			fixture.Must(t, err)
			if (l.code == 0) != (c.Groups[i] < 0) || l.blockCols != max(c.Groups[i], 0) {
				t.Errorf("%s: %s has %+v, want groups of %d", c.Config, name, l, c.Groups[i])
			}
		}
	}
}

func readJSON(t *testing.T, path string, v any) {
	t.Helper()
	data, err := os.ReadFile(path)
	fixture.Must(t, err)
	fixture.Must(t, json.Unmarshal(data, v))
}

// hurry shortens the time that a pattern may take.
func hurry(t testing.TB) {
	usual := maxMatchTime
	maxMatchTime = 10 * time.Millisecond
	t.Cleanup(func() { maxMatchTime = usual })
}

func TestSlowPatternsAreRefused(t *testing.T) {
	hurry(t)
	m := newMatcher(mustParse(t, compressed(`{}`, `"ignore":["re:(.*.*(?=.))*\\d{9}"],`)).rules)
	if _, err := m.layout(strings.Repeat("model.layers.0.mlp.", 5), Linear); err == nil || !strings.Contains(err.Error(), "too long") {
		t.Errorf("one pattern: got %v", err)
	}
	m = newMatcher(mustParse(t, compressed(`{}`, `"ignore":["re:a"],`)).rules)
	m.spent = 2 * maxTotalTime
	if _, err := m.layout("up", Linear); err == nil || !strings.Contains(err.Error(), "too long") {
		t.Errorf("all patterns: got %v", err)
	}
}

func TestIdentityHoldsWhatDecidesTheAnswers(t *testing.T) {
	// Stored jobs hold a digest of this text.
	const want = `{"Method":"gptq","Rules":[{"Code":3,"Block":[1,128],"Zeros":true,"ZeroOffset":1}]}`
	text, err := json.Marshal(mustParse(t, `{"quant_method":"gptq","bits":4,"sym":false,"damp_percent":0.1,"dynamic":{"-:a":{}}}`).Identity())
	if err != nil || string(text) != want {
		t.Errorf("got %s, %v", text, err)
	}

	seen := map[string]bool{}
	for i, change := range []func(s *Scheme, r *rule){
		func(*Scheme, *rule) {},
		func(s *Scheme, _ *rule) { s.Method = "awq" },
		func(s *Scheme, _ *rule) { s.cache = otherCache },
		func(_ *Scheme, r *rule) { r.text = "up" },
		func(_ *Scheme, r *rule) { r.code = device.Int8 },
		func(_ *Scheme, r *rule) { r.blockRows++ },
		func(_ *Scheme, r *rule) { r.blockCols++ },
		func(_ *Scheme, r *rule) { r.scale++ },
		func(_ *Scheme, r *rule) { r.zeros = true },
		func(_ *Scheme, r *rule) { r.zeroOffset++ },
		func(_ *Scheme, r *rule) { r.inputs = 0 },
		func(_ *Scheme, r *rule) { r.static = true },
	} {
		s := mustParse(t, `{"quant_method":"fp8"}`)
		change(&s, &s.rules[0])
		digest := s.Identity().Digest()
		if seen[digest] {
			t.Errorf("change %d is not in the identity", i)
		}
		seen[digest] = true
	}
}

func FuzzScheme(f *testing.F) {
	hurry(f)
	for i, c := range refusals {
		f.Add([]byte(`{"quantization_config":`+c[0]+`}`), []byte(`{}`), uint8(0))
		f.Add([]byte(`{}`), []byte(c[0]), uint8(i))
	}
	configs, err := filepath.Glob(fixture.Dir("quantized/*/config.json"))
	fixture.Must(f, err)
	for _, path := range configs {
		config, err := os.ReadFile(path)
		fixture.Must(f, err)
		side, _ := os.ReadFile(filepath.Join(filepath.Dir(path), "hf_quant_config.json")) // which most lack
		f.Add(config, side, uint8(0))
	}
	f.Fuzz(func(t *testing.T, config, side []byte, which uint8) {
		files := map[string][]byte{"config.json": config}
		if len(side) > 2 {
			files[sideFiles[int(which)%len(sideFiles)].name] = side
		}
		s, err := parseScheme("", files)
		if err != nil {
			if strings.ContainsAny(err.Error(), "\n\x1b") || len(err.Error()) > 2000 {
				t.Fatalf("the error is no short line: %q", err)
			}
			return
		}
		for _, r := range s.rules {
			if r.blockRows < 0 || r.blockCols < 0 || r.zeros && r.code != device.Int4 || r.code == device.FP4 && r.blockCols == 0 {
				t.Fatalf("accepted %+v", r)
			}
			_, _ = r.matches("model.layers.0.mlp.experts.1.up_proj", Linear) // which may run out of time, but not panic
		}
	})
}
