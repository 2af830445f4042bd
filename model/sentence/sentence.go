// Package sentence reads the files in which sentence-transformers says how a
// model's hidden states become an embedding or a score, as its versions 2 to 6 write them.
// A module or setting that would change an embedding in any other way than a
// Recipe can is refused by name.
package sentence

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"lockstep/device"
	"lockstep/internal/excerpt"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/model/identity"
	"lockstep/model/modeldir"
)

// ModulesFile lists a model's modules. Without it no other file of sentence-transformers counts.
const ModulesFile = "modules.json"

const modelFile = "config_sentence_transformers.json"

// maxModules keeps a hostile ModulesFile from naming files without end.
const maxModules = 16

// transformerFiles are the names that the Transformer module's settings have had. The first one present counts.
var transformerFiles = []string{
	"sentence_bert_config.json", "sentence_roberta_config.json", "sentence_distilbert_config.json", "sentence_xlm-roberta_config.json",
}

// Recipe is how a text becomes an embedding, or a pair a score, apart from the weights of a model.Head.
type Recipe struct {
	Assumed bool // the folder has no ModulesFile

	Prompt    string // goes before every text
	Lowercase bool
	MaxTokens int // 0 leaves it to the model

	Mode       string // of pooling: mean, mean_sqrt_len_tokens, cls, lasttoken or max
	Normalize  bool
	Dimensions int // that are kept after normalising; 0 keeps all

	Prompts    map[string]string // by name, for a request to choose in place of Prompt
	SkipPrompt bool              // pooling must leave a prompt out, which Lockstep cannot do

	// Only a model that gives logits has these.
	Activation   string // of a pair's score: Sigmoid, Identity or Tanh
	Template     bool   // a pair goes through the chat template, if there is one
	OneTokenType bool   // the second text of a pair has the type of the first
}

// Identity is the recipe's part in a job's identity. A new field goes in with identity.IfSet.
// Prompts and SkipPrompt stay out, since stored jobs of models that have them were identified without.
func (r Recipe) Identity() identity.Record {
	return identity.Record{
		identity.Always("Assumed", r.Assumed),
		identity.Always("Prompt", r.Prompt),
		identity.Always("Lowercase", r.Lowercase),
		identity.Always("MaxTokens", r.MaxTokens),
		identity.Always("Mode", r.Mode),
		identity.Always("Normalize", r.Normalize),
		identity.Always("Dimensions", r.Dimensions),
		identity.IfSet("Activation", r.Activation),
		identity.IfSet("Template", r.Template),
		identity.IfSet("OneTokenType", r.OneTokenType),
	}
}

// Pooling is the device's part of r.Mode.
func (r *Recipe) Pooling() device.Pooling { return poolings()[r.Mode] }

// RootLength reports whether the pooled vector is then multiplied by the square root of the number of tokens.
func (r *Recipe) RootLength() bool { return r.Mode == "mean_sqrt_len_tokens" }

func (r *Recipe) String() string {
	text := r.Mode + " pooling, not normalised"
	if r.Normalize {
		text = r.Mode + " pooling, normalised"
	}
	if r.Activation != "" {
		text = r.Mode + " pooling, then a head"
	}
	if r.Lowercase {
		text += ", lowercased"
	}
	if r.Prompt != "" {
		text += fmt.Sprintf(", after the prompt %q", r.Prompt)
	}
	if r.Assumed {
		text += " (assumed, since the model has no " + ModulesFile + ")"
	}
	return text
}

type module struct{ Path, Type string }

// class is the name of one of the library's own modules, wherever a version keeps it, and otherwise the whole type.
func (m module) class() string {
	if !strings.HasPrefix(m.Type, "sentence_transformers.") {
		return m.Type
	}
	return m.Type[strings.LastIndex(m.Type, ".")+1:]
}

func (m module) config() string { return path.Join(m.Path, "config.json") }

func readModules(dir string) (modules []module, err error) {
	if err := modeldir.ReadJSON(filepath.Join(dir, ModulesFile), &modules); err != nil {
		return nil, err
	}
	if len(modules) > maxModules {
		return nil, fmt.Errorf("%s lists %d modules, and Lockstep runs at most %d", filepath.Join(dir, ModulesFile), len(modules), maxModules)
	}
	for _, m := range modules {
		if !filepath.IsLocal(m.config()) || path.IsAbs(m.Path) || excerpt.Line(m.Path) != m.Path {
			return nil, fmt.Errorf("%s: the path %s leaves the model's folder, or is not a plain name", filepath.Join(dir, ModulesFile), excerpt.Quote(m.Path))
		}
	}
	return modules, nil
}

// Pools reports whether dir has a ModulesFile with a Pooling or LogitScore module, or one that Read would say is damaged.
func Pools(dir string) bool {
	modules, err := readModules(dir)
	return err != nil && !errors.Is(err, fs.ErrNotExist) || has(modules, "Pooling") || has(modules, "LogitScore")
}

func has(modules []module, class string) bool {
	return slices.ContainsFunc(modules, func(m module) bool { return m.class() == class })
}

// Files lists those beside ModulesFile and the tokenizer's that Read would look for, given the ModulesFile in dir.
func Files(dir string) []string {
	modules, err := readModules(dir)
	if err != nil {
		return nil
	}
	files := append([]string{modelFile}, transformerFiles...)
	for _, m := range modules {
		switch m.class() {
		case "Pooling", "Normalize", "LogitScore":
			files = append(files, m.config())
		case "Dense":
			files = append(files, m.config(), path.Join(m.Path, checkpoint.SingleFile))
		}
	}
	return files
}

// Read returns the recipe of the model in dir, and adds to c.Head what the modules compute. With no ModulesFile
// and no head it pools the mean, or the last token if that is the only one to have seen the whole text.
func Read(dir string, c *model.Config) (*Recipe, error) {
	r := &Recipe{Mode: "mean"}
	c.Head.Tokens, c.Head.Dense = nil, nil
	modules, err := readModules(dir)
	absent := errors.Is(err, fs.ErrNotExist)
	switch {
	case err != nil && !absent:
		return nil, err
	case has(modules, "Pooling"):
		c.Head = model.Head{} // as in sentence-transformers, which then loads the base model
	case c.Head.Scores() || has(modules, "LogitScore"):
		return r, r.readCrossEncoder(dir, modules, c)
	case absent:
		if r.Assumed = true; !c.Bidirectional {
			r.Mode = "lasttoken"
		}
		return r, r.readTokenizerLimit(dir)
	}
	return r, r.readEmbedder(dir, modules, c)
}

func (r *Recipe) readEmbedder(dir string, modules []module, c *model.Config) error {
	want := []string{"Transformer", "Pooling"}
	for len(want) < len(modules) && modules[len(want)].class() == "Dense" {
		want = append(want, "Dense")
	}
	dense := len(want) - 2
	if r.Normalize = len(want) < len(modules); r.Normalize {
		want = append(want, "Normalize")
	}
	if err := checkModules(modules, want); err != nil {
		return fmt.Errorf("%s: %w", filepath.Join(dir, ModulesFile), err)
	}
	whole := open(filepath.Join(dir, modelFile))
	whole.only("model_type", `"SentenceTransformer"`)
	whole.count("truncate_dim", &r.Dimensions)
	if err := cmp.Or(
		r.readModel(whole), r.readTransformer(dir, openTransformer(dir), "feature-extraction", "last_hidden_state", "token_embeddings"),
		r.readPooling(filepath.Join(dir, modules[1].config()), c.Hidden),
	); err != nil {
		return err
	}
	if dense > 0 && r.RootLength() {
		return fmt.Errorf("%s: a Dense module after %s pooling is not supported", filepath.Join(dir, ModulesFile), r.Mode)
	}
	for _, m := range modules[2:][:dense] {
		layer, err := readDense(filepath.Join(dir, m.Path), c.OutputWidth())
		if err != nil {
			return err
		}
		c.Head.Dense = append(c.Head.Dense, layer)
	}
	if r.Normalize {
		return checkNormalize(filepath.Join(dir, modules[len(modules)-1].config()))
	}
	return nil
}

// checkModules refuses modules unless they are of the wanted classes, in order.
func checkModules(modules []module, want []string) error {
	const supported = "Lockstep runs a Transformer, Pooling, any Dense modules, then Normalize or nothing; " +
		"a classifier's Transformer alone; or a language model's Transformer, then LogitScore"
	for i, m := range modules {
		if i >= len(want) || !strings.HasPrefix(m.Type, "sentence_transformers.") || m.class() != want[i] {
			return fmt.Errorf("module %d, %.200q, is not supported; %s", i, m.Type, supported)
		}
	}
	if len(modules) < len(want) {
		return fmt.Errorf("there is no %s module; %s", want[len(modules)], supported)
	}
	if path.Clean(modules[0].Path) != "." {
		return fmt.Errorf("a Transformer in the folder %q is not supported; load and save the model with a current sentence-transformers", modules[0].Path)
	}
	return nil
}
