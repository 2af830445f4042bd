package workload

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/internal/permanent"
	"lockstep/job/placement"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/model/modeldir"
	"lockstep/runner/embed"
	"lockstep/runner/generate"
	"lockstep/runner/shell"
	"lockstep/source/batchfile"
)

// Models is the Engine for model folders. A folder either embeds or generates.
type Models struct {
	Hardware   Hardware
	Arithmetic []batchfile.Setting // the flags that Hardware applies and that change answers
	WeightType device.DType        // that --dtype says the weights have, or 0 for any
	Answers    generate.Options    // but for Name and Tokenizer, which are the Folder's
	Limits     generate.Limits     // with no field left to default
}

// NeedsModel implements Engine.
func (Models) NeedsModel() bool { return true }

// Check implements Engine.
func (m Models) Check(f Folder) (err error) {
	if embed.Takes(f.Dir) {
		err = embed.Check(f.Dir, m.embedOptions(f), f.Ranks)
	} else {
		err = generate.Check(f.Dir, m.generateOptions(f), f.Ranks)
	}
	// The tokenizer is slow to load, so it is tried this early only if that may save a download.
	if err == nil && len(checkpoint.Missing(f.Dir)) > 0 {
		_, err = m.Checker(f)
	}
	return err
}

// CheckTensors implements Engine.
func (m Models) CheckTensors(f Folder, headers *checkpoint.Checkpoint) error {
	_, err := m.Needs(f, headers)
	return err
}

// checkWeightType refuses weights that would have to be converted to m.WeightType. Of a
// quantised checkpoint, those count that were left as they were, such as the embedding.
func (m Models) checkWeightType(stored *model.Stored) error {
	if m.WeightType == 0 || m.WeightType == stored.WeightType() {
		return nil
	}
	whose := "the model's"
	if len(stored.Quantization.Codes()) > 0 {
		whose = "those that the model leaves unquantised"
	}
	return permanent.Usage(fmt.Errorf("--dtype %v needs weights of that type, and %s are %v; pass --dtype auto or float32", m.WeightType, whose, stored.WeightType()))
}

// weightFacts tells the log how much memory the weights take, and what is quantised.
func weightFacts(c model.Config, bytes int) []any {
	facts := []any{"weights", modeldir.IBytes(bytes)}
	if c.Precision.Weights != 0 {
		facts = append(facts, "quantization", c.Precision.Weights.String()+" at load")
	} else if len(c.Quantization.Codes()) > 0 {
		facts = append(facts, "quantization", c.Quantization.String())
	}
	if c.OwnCode {
		facts = append(facts, "auto_map", "not run; the answers are those of Transformers' own code")
	}
	if c.Precision.FP8Cache {
		facts = append(facts, "kv_cache_dtype", "fp8")
	}
	return facts
}

// Open implements Engine.
func (m Models) Open(f Folder) (Workload, error) {
	if embed.Takes(f.Dir) {
		return m.openEmbedder(f)
	}
	return m.openGenerator(f)
}

// Checker returns what checks requests against a model, and needs no weights. It uses only m.Answers.
func (m Models) Checker(f Folder) (batchfile.Checker, error) {
	if !embed.Takes(f.Dir) {
		return generate.NewChecker(f.Dir, m.generateOptions(f))
	}
	return embed.NewChecker(f.Dir, m.embedOptions(f))
}

// opened is what the workloads of both kinds of model hold.
type opened struct {
	Models
	closeFiles func() error
	backend    Backend // once it is started
}

// describe gives d.Defaults the name defaults.
func (o *opened) describe(capability string, d modeldir.Digests, defaults string, m *shell.Model, more ...batchfile.Setting) Description {
	return Description{
		Capabilities: []string{capability},
		Digests: []batchfile.Setting{
			{Name: "weights", Value: d.Weights},
			{Name: "config", Value: d.Config},
			{Name: "tokenizer", Value: d.Tokenizer, Format1: d.Format1Tokenizer, OtherFormat1: d.Format1Unparsed},
			{Name: defaults, Value: d.Defaults, Format1: d.Format1Defaults},
		},
		Settings: slices.Concat(
			[]batchfile.Setting{{Name: "max-model-len", Value: strconv.Itoa(m.MaxModelLen())}},
			more, o.Arithmetic, precisionSettings(m.Folder.Config.Precision),
		),
	}
}

// precisionSettings has only the flags that change a model's answers. One that names a checkpoint's own method does not.
func precisionSettings(p model.Precision) (settings []batchfile.Setting) {
	if p.Weights != 0 {
		settings = append(settings, batchfile.Setting{Name: "quantization", Value: p.Weights.String()})
	}
	if p.FP8Cache {
		settings = append(settings, batchfile.Setting{Name: "kv-cache-dtype", Value: "fp8"})
	}
	return settings
}

// openBackend opens this rank's, if the model can run there.
func (o *opened) openBackend(g collective.Group, part placement.Part, f *modeldir.Folder, sizes Sizes) (b Backend, err error) {
	if err := f.CheckTables(g.Size(), part.Memory); err != nil {
		return b, err
	}
	if b, err = o.Hardware.Open(g, part, sizes); err != nil {
		return b, err
	}
	o.backend = b
	if f.Config.Experts.Count > 0 {
		err = b.checkAlike()
	}
	return b, err
}

func (o *opened) Close() error {
	if o.backend.Close == nil {
		return o.closeFiles()
	}
	return errors.Join(o.closeFiles(), o.backend.Close())
}
