package model

import (
	"cmp"

	"lockstep/model/quant"
)

// families has a line for each model_type that Lockstep runs. Each comes from a family_*.go file.
func families() map[string]family {
	return map[string]family{
		"bert":                bert(),
		"deepseek_v3":         deepSeekV3(),
		"distilbert":          distilBERT(),
		"gemma2":              gemma2(),
		"gemma3":              gemma3(),
		"gemma3_text":         gemma3Text(),
		"gemma4":              multimodalGemma4(gemma4Text(), "Gemma4"),
		"gemma4_text":         gemma4Text(),
		"gemma4_unified":      multimodalGemma4(gemma4UnifiedText(), "Gemma4Unified"),
		"gemma4_unified_text": gemma4UnifiedText(),
		"glm4_moe":            glm4MoE(),
		"glm4_moe_lite":       glm4MoELite(),
		"gpt2":                gpt2(),
		"gpt_oss":             gptOSS(),
		"granite":             granite(),
		"granitemoehybrid":    granite4(),
		"kimi_k2":             deepSeekV3(),
		"llama":               llama(),
		"ministral":           mistral("Ministral"),
		"mistral":             mistral("Mistral"),
		"mixtral":             mixtral(),
		"modernbert":          modernBERT(),
		"mpnet":               mpNet(),
		"olmo2":               olmo2(),
		"olmo3":               olmo3(),
		"phi3":                phi3(),
		"qwen2":               qwen2(),
		"qwen3":               qwen3(),
		"qwen3_5":             withQwenVision(qwen35Text(), "Qwen3_5"),
		"qwen3_5_moe":         withQwenVision(qwen35MoEText(), "Qwen3_5Moe"),
		"qwen3_5_moe_text":    qwen35MoEText(),
		"qwen3_5_text":        qwen35Text(),
		"qwen3_moe":           qwen3MoE(),
		"qwen3_next":          qwen3Next(),
		"qwen3_vl":            qwen3VL(),
		"qwen3_vl_moe":        qwen3VLMoE(),
		"qwen4":               withQwenVision(qwen4Text(), "Qwen4"),
		"qwen4_exp":           withQwenVision(qwen4MoEText("Qwen4Exp"), "Qwen4Exp"),
		"qwen4_exp_text":      qwen4MoEText("Qwen4Exp"),
		"qwen4_moe":           withQwenVision(qwen4MoEText("Qwen4Moe"), "Qwen4Moe"),
		"qwen4_moe_text":      qwen4MoEText("Qwen4Moe"),
		"qwen4_text":          qwen4Text(),
		"roberta":             roberta("Roberta"),
		"smollm3":             smolLM3(),
		"xlm-roberta":         roberta("XLMRoberta"),
	}
}

// family is how Transformers reads and runs one model_type.
type family struct {
	classes  []string          // that config.json's architectures may name; the first is the one without a head
	defaults string            // JSON, for the keys that config.json may leave out
	keys     map[string]string // its own spellings of configFile's keys
	mlpRatio int               // intermediate_size over hidden_size, if the file may leave the former out
	nested   bool              // the keys of the text model are under text_config
	modules  modules

	classifier classifier // the head of its ForSequenceClassification class

	needsBOS    bool     // see Config.NeedsBOS
	wideRange   bool     // see device.CacheSpec
	partialRoPE bool     // partial_rotary_factor is followed: only that share of each head is rotated
	follows     []string // keys that other families refuse, and that configure reads

	// configure completes a Config whose sizes are read and checked, and refuses what build cannot compute.
	configure func(f *configFile, c *Config) error
	// build puts the blocks together.
	build func(b *builder) stack
}

// spelling is the family's name for one of configFile's keys.
func (f *family) spelling(key string) string { return cmp.Or(f.keys[key], key) }

// modules is where a family's checkpoints keep things. The names inside a layer are given to its blocks.
type modules struct {
	// roots are what every name but the head's may start with, the usual one first.
	// A model that was saved without a head may have no root at all.
	roots      []string
	headRoot   string // what the head's name may start with
	embedding  string
	layers     string   // followed by a number and a dot
	transposed bool     // the layers' matrices have a row for each input
	skipped    []string // the starts of the names of tensors that text does not need
}

// rootIn is the root under which a checkpoint has the embedding, or else the usual one.
func (m modules) rootIn(weights *quant.Finder) string {
	for _, root := range append([]string{""}, m.roots...) {
		if weights.Has(root+m.embedding, quant.Embedding) {
			return root
		}
	}
	return m.roots[0]
}
