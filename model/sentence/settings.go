package sentence

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"path/filepath"
	"slices"

	"lockstep/device"
	"lockstep/internal/excerpt"
	"lockstep/model/modeldir"
)

// settings reads a file's object key by key, and keeps the first error. A missing file has no keys.
type settings struct {
	path string
	left map[string]json.RawMessage
	err  error
}

func open(path string) *settings {
	s := &settings{path: path}
	if err := modeldir.ReadJSON(path, &s.left); !errors.Is(err, fs.ErrNotExist) {
		s.err = err
	}
	return s
}

// require refuses a missing file.
func (s *settings) require() error {
	if s.left == nil && s.err == nil {
		return fmt.Errorf("%s is missing, and %s names it; copy the model's whole folder", s.path, ModulesFile)
	}
	return nil
}

func (s *settings) fail(format string, args ...any) {
	s.err = cmp.Or(s.err, fmt.Errorf("%s: %.500s", s.path, excerpt.Line(fmt.Sprintf(format, args...))))
}

// take leaves v as it is if the key is missing or null.
func (s *settings) take(key string, v any) {
	if raw := s.left[key]; raw != nil && json.Unmarshal(raw, v) != nil {
		s.fail("%s cannot be %.80s", key, raw)
	}
	delete(s.left, key)
}

func (s *settings) count(key string, v *int) {
	var n *int
	if s.take(key, &n); n != nil {
		if *v = *n; *n < 1 {
			s.fail("%s is %d, and must be at least 1", key, *n)
		}
	}
}

// ignore takes keys that do not bear on an embedding.
func (s *settings) ignore(keys ...string) {
	for _, key := range keys {
		delete(s.left, key)
	}
}

// only refuses a key unless it is null, {} or neutral, which is compact JSON with sorted keys.
func (s *settings) only(key, neutral string) {
	var value any
	s.take(key, &value)
	if text, _ := json.Marshal(value); !slices.Contains([]string{"null", "{}", neutral}, string(text)) {
		s.fail("%s %.200s is not supported", key, text)
	}
}

// done refuses the keys that nothing has taken.
func (s *settings) done() error {
	for _, key := range slices.Sorted(maps.Keys(s.left)) {
		s.only(key, "null")
	}
	return s.err
}

// readModel takes the keys of the modelFile that every type of model has, and refuses any that are left.
func (r *Recipe) readModel(s *settings) error {
	s.ignore("__version__", "requirements", "similarity_fn_name")
	var name string
	s.take("prompts", &r.Prompts)
	s.take("default_prompt_name", &name)
	if name != "" {
		var found bool
		if r.Prompt, found = r.Prompts[name]; !found {
			s.fail("default_prompt_name %q is not among the prompts", name)
		}
	}
	return s.done()
}

func openTransformer(dir string) (s *settings) {
	for _, name := range transformerFiles {
		if s = open(filepath.Join(dir, name)); len(s.left) > 0 || s.err != nil {
			break
		}
	}
	return s
}

// readTransformer reads the settings of a Transformer that must run a task, and hand on the model's result under the name output.
func (r *Recipe) readTransformer(dir string, s *settings, task, result, output string) error {
	s.ignore("unpad_inputs")
	s.only("transformer_task", `"`+task+`"`)
	s.only("modality_config", `{"text":{"method":"forward","method_output_name":"`+result+`"}}`)
	s.only("module_output_name", `"`+output+`"`)
	s.take("do_lower_case", &r.Lowercase)
	s.count("max_seq_length", &r.MaxTokens)
	if err := s.done(); err != nil || r.MaxTokens > 0 {
		return err
	}
	return r.readTokenizerLimit(dir)
}

// readTokenizerLimit finds max_seq_length where current versions keep it.
func (r *Recipe) readTokenizerLimit(dir string) error {
	s := open(filepath.Join(dir, "tokenizer_config.json"))
	var most float64 // 1e30 stands for no limit
	s.take("model_max_length", &most)
	r.MaxTokens = int(min(max(most, 0), math.MaxInt32))
	return s.err
}

func poolings() map[string]device.Pooling {
	return map[string]device.Pooling{
		"mean": device.PoolMean, "mean_sqrt_len_tokens": device.PoolMean, "cls": device.PoolFirst, "lasttoken": device.PoolLast, "max": device.PoolMax,
	}
}

func (r *Recipe) readPooling(path string, width int) error {
	s := open(path)
	if err := s.require(); err != nil {
		return err
	}
	modes := takeModes(s)
	if len(modes) > 0 {
		r.Mode = modes[0]
	}
	if _, known := poolings()[r.Mode]; !known || len(modes) > 1 {
		s.fail("pooling_mode %q is not supported; Lockstep pools by one of %q", modes, slices.Sorted(maps.Keys(poolings())))
	}
	for _, key := range []string{"embedding_dimension", "word_embedding_dimension"} {
		stated := width
		if s.take(key, &stated); stated != width {
			s.fail("%s is %d, but the model's hidden size is %d", key, stated, width)
		}
	}
	includePrompt := true
	s.take("include_prompt", &includePrompt)
	if r.SkipPrompt = !includePrompt; r.SkipPrompt && r.Prompt != "" {
		s.fail("include_prompt false is not supported with a default prompt")
	}
	return s.done()
}

// takeModes reads pooling_mode, which is a name or a list of them, or else the flags of older versions.
func takeModes(s *settings) (modes []string) {
	for _, flag := range [][2]string{
		{"cls_token", "cls"}, {"max_tokens", "max"}, {"mean_tokens", "mean"}, {"mean_sqrt_len_tokens", "mean_sqrt_len_tokens"},
		{"weightedmean_tokens", "weightedmean"}, {"lasttoken", "lasttoken"},
	} {
		var on bool
		if s.take("pooling_mode_"+flag[0], &on); on {
			modes = append(modes, flag[1])
		}
	}
	const key = "pooling_mode"
	switch raw := s.left[key]; {
	case raw == nil || raw[0] == 'n':
	case raw[0] == '"':
		modes = make([]string, 1)
		s.take(key, &modes[0])
	default:
		s.take(key, &modes)
	}
	return modes
}

func checkNormalize(path string) error {
	s := open(path)
	s.only("module_input_name", `"sentence_embedding"`)
	s.only("module_output_name", `"sentence_embedding"`)
	return s.done()
}
