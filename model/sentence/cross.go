package sentence

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"

	"lockstep/model"
)

// readCrossEncoder completes the recipe of a model that gives logits. It is a classifier, with
// or without modules, or else a language model that a LogitScore module follows.
func (r *Recipe) readCrossEncoder(dir string, modules []module, c *model.Config) error {
	r.Mode, r.Activation = cmp.Or(c.Head.Pooling, "lasttoken"), c.Head.Activation
	if err := r.readInputNames(dir); err != nil {
		return err
	}
	if modules == nil {
		r.Template = true
		return cmp.Or(r.checkActivation(filepath.Join(dir, "config.json")), r.readTokenizerLimit(dir))
	}
	want, task, output := []string{"Transformer"}, "sequence-classification", "scores"
	if len(c.Head.Labels) == 0 {
		want, task, output = append(want, "LogitScore"), "text-generation", "causal_logits"
	}
	if err := checkModules(modules, want); err != nil {
		return fmt.Errorf("%s: %w", filepath.Join(dir, ModulesFile), err)
	}

	whole := open(filepath.Join(dir, modelFile))
	whole.only("model_type", `"CrossEncoder"`)
	whole.ignore("keep_in_fp32_modules")
	whole.take("activation_fn", &r.Activation)
	transformer := openTransformer(dir)
	r.takeMessages(transformer)
	err := cmp.Or(r.readModel(whole), r.checkActivation(whole.path), r.readTransformer(dir, transformer, task, "logits", output))
	if err != nil || len(modules) == 1 {
		return err
	}
	return readLogitScore(filepath.Join(dir, modules[1].config()), c)
}

// takeMessages takes the modality by which a pair goes through the chat template, and leaves the others.
func (r *Recipe) takeMessages(s *settings) {
	var modalities map[string]map[string]string
	s.take("modality_config", &modalities)
	message, found := modalities["message"]
	if r.Template = found; found && (message["format"] != "flat" || message["method"] != "forward" || message["method_output_name"] != "logits") {
		s.fail(`modality_config's message %q is not supported, only the format "flat" to the logits of forward`, message)
	}
	if delete(modalities, "message"); len(modalities) > 0 {
		s.left["modality_config"], _ = json.Marshal(modalities) // of strings
	}
}

func (r *Recipe) checkActivation(path string) error {
	known := []string{"Sigmoid", "Identity", "Tanh"}
	if r.Activation = cmp.Or(torchClass(r.Activation), known[0]); !slices.Contains(known, r.Activation) {
		return fmt.Errorf("%s: the activation %.200q is not supported; Lockstep scores with torch.nn's %q", path, r.Activation, known)
	}
	return nil
}

// readInputNames finds out whether Transformers would pass token types to the model. Its generic tokenizer does only if told to.
func (r *Recipe) readInputNames(dir string) error {
	s := open(filepath.Join(dir, "tokenizer_config.json"))
	var class string
	var names []string
	s.take("tokenizer_class", &class)
	s.take("model_input_names", &names)
	r.OneTokenType = !slices.Contains(names, "token_type_ids") && (names != nil || class == "TokenizersBackend" || class == "PreTrainedTokenizerFast")
	return s.err
}

func readLogitScore(path string, c *model.Config) error {
	s := open(path)
	if err := s.require(); err != nil {
		return err
	}
	s.only("module_input_name", `"causal_logits"`)
	for i, key := range []string{"true_token_id", "false_token_id"} {
		var id *int32
		switch s.take(key, &id); {
		case id == nil && i > 0:
		case id == nil || *id < 0 || int(*id) >= c.Vocab:
			s.fail("%s must be one of the model's %d token ids", key, c.Vocab)
		default:
			c.Head.Tokens = append(c.Head.Tokens, *id)
		}
	}
	return s.done()
}
