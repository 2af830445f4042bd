// Package sentence reads the files in which sentence-transformers says how a
// model's hidden states become an embedding, as its versions 2 to 6 write them.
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

// Recipe is how a text becomes an embedding.
type Recipe struct {
	Assumed bool // the folder has no ModulesFile

	Prompt    string // goes before every text
	Lowercase bool
	MaxTokens int // 0 leaves it to the model

	Mode       string // of pooling: mean, mean_sqrt_len_tokens, cls, lasttoken or max
	Normalize  bool
	Dimensions int // that are kept after normalising; 0 keeps all
}

// Identity is the recipe's part in a job's identity. A new field goes in with identity.IfSet.
func (r Recipe) Identity() identity.Record {
	return identity.Record{
		identity.Always("Assumed", r.Assumed),
		identity.Always("Prompt", r.Prompt),
		identity.Always("Lowercase", r.Lowercase),
		identity.Always("MaxTokens", r.MaxTokens),
		identity.Always("Mode", r.Mode),
		identity.Always("Normalize", r.Normalize),
		identity.Always("Dimensions", r.Dimensions),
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
		return nil, fmt.Errorf("%s lists %d modules, and Lockstep runs at most three", filepath.Join(dir, ModulesFile), len(modules))
	}
	for _, m := range modules {
		if !filepath.IsLocal(m.config()) || path.IsAbs(m.Path) || excerpt.Line(m.Path) != m.Path {
			return nil, fmt.Errorf("%s: the path %s leaves the model's folder, or is not a plain name", filepath.Join(dir, ModulesFile), excerpt.Quote(m.Path))
		}
	}
	return modules, nil
}

// Pools reports whether dir has a ModulesFile with a Pooling module, or one that Read would say is damaged.
func Pools(dir string) bool {
	modules, err := readModules(dir)
	return err != nil && !errors.Is(err, fs.ErrNotExist) || slices.ContainsFunc(modules, func(m module) bool { return m.class() == "Pooling" })
}

// Files lists those beside ModulesFile and the tokenizer's that Read would look for, given the ModulesFile in dir.
func Files(dir string) []string {
	modules, err := readModules(dir)
	if err != nil {
		return nil
	}
	files := append([]string{modelFile}, transformerFiles...)
	for _, m := range modules {
		if m.class() == "Pooling" || m.class() == "Normalize" {
			files = append(files, m.config())
		}
	}
	return files
}

// Read returns the recipe of the model in dir, whose hidden states have that width. With no
// ModulesFile it pools the mean, or the last token if that is the only one to have seen the whole text.
func Read(dir string, width int, causal bool) (*Recipe, error) {
	r := &Recipe{Mode: "mean"}
	modules, err := readModules(dir)
	if r.Assumed = errors.Is(err, fs.ErrNotExist); r.Assumed {
		if causal {
			r.Mode = "lasttoken"
		}
		return r, r.readTokenizerLimit(dir)
	} else if err != nil {
		return nil, err
	}
	if err := checkModules(modules); err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(dir, ModulesFile), err)
	}
	err = cmp.Or(r.readModel(dir), r.readTransformer(dir), r.readPooling(filepath.Join(dir, modules[1].config()), width))
	if r.Normalize = len(modules) > 2; r.Normalize && err == nil {
		err = checkNormalize(filepath.Join(dir, modules[2].config()))
	}
	return r, err
}

func checkModules(modules []module) error {
	const supported = "Lockstep runs a Transformer, then Pooling, then Normalize or nothing"
	order := []string{"Transformer", "Pooling", "Normalize"}
	for i, m := range modules {
		if i >= len(order) || !strings.HasPrefix(m.Type, "sentence_transformers.") || m.class() != order[i] {
			return fmt.Errorf("module %d, %.200q, is not supported; %s", i, m.Type, supported)
		}
	}
	if len(modules) < 2 {
		return errors.New("there is no Pooling module; " + supported)
	}
	if path.Clean(modules[0].Path) != "." {
		return fmt.Errorf("a Transformer in the folder %q is not supported; load and save the model with a current sentence-transformers", modules[0].Path)
	}
	return nil
}
