package generate

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"path/filepath"
	"slices"

	"lockstep/model/identity"
	"lockstep/model/modeldir"
	"lockstep/text/openai"
)

// defaults is what a model's files say of a request that does not say otherwise.
type defaults struct {
	Temperature       float64 `json:"temperature"`
	TopP              float64 `json:"top_p"`
	TopK              int     `json:"top_k"`
	MinP              float64 `json:"min_p"`
	RepetitionPenalty float64 `json:"repetition_penalty"`
	MaxTokens         int     `json:"max_new_tokens"` // 0 is unset
	EOS               idList  `json:"eos_token_id"`
	Suppressed        idList  `json:"suppress_tokens"` // are never picked
}

// identity is the defaults' part in a job's identity. A new field goes in with identity.IfSet.
func (d defaults) identity() identity.Record {
	return identity.Record{
		identity.Always("temperature", d.Temperature),
		identity.Always("top_p", d.TopP),
		identity.Always("top_k", d.TopK),
		identity.Always("min_p", d.MinP),
		identity.Always("repetition_penalty", d.RepetitionPenalty),
		identity.Always("max_new_tokens", d.MaxTokens),
		identity.Always("eos_token_id", d.EOS),
		identity.IfSet("suppress_tokens", d.Suppressed),
	}
}

// idList is a token id or a list of them.
type idList []int32

// These bound lists that every request carries.
const (
	maxEOS        = 1024
	maxSuppressed = 256
)

func (l *idList) UnmarshalJSON(data []byte) error {
	if string(data) == "null" {
		return nil
	}
	if data[0] != '[' {
		data = slices.Concat([]byte("["), data, []byte("]"))
	}
	return json.Unmarshal(data, (*[]int32)(l))
}

// refusedKeys are the keys of Transformers' GenerationConfig that change its text, and that a request has no
// default for. Each is refused unless it is null, empty, or the JSON value beside it.
//
// Its other keys leave the text alone. They tune a beam search or an assistant model that is not in use, the
// cache, or what generate returns; or they bound the number and the length of answers, as a request does.
var refusedKeys = map[string]string{
	"num_beams": "1", "constraints": "null", "force_words_ids": "null", "penalty_alpha": "0", "dola_layers": "null",
	"guidance_scale": "1", "token_healing": "false", "watermarking_config": "null",
	"no_repeat_ngram_size": "0", "encoder_no_repeat_ngram_size": "0", "encoder_repetition_penalty": "1",
	"begin_suppress_tokens": "null", "bad_words_ids": "null", "sequence_bias": "null",
	"forced_bos_token_id": "null", "forced_eos_token_id": "null", "forced_decoder_ids": "null",
	"min_length": "0", "min_new_tokens": "0", "exponential_decay_length_penalty": "null", "stop_strings": "null",
}

// refusedSamplingKeys are like refusedKeys, but Transformers reads them only when it samples.
var refusedSamplingKeys = map[string]string{"typical_p": "1", "top_h": "null", "epsilon_cutoff": "0", "eta_cutoff": "0"}

const neutralAdvice = "remove it, or pass --generation-config vllm to run without the file's sampling defaults"

// readDefaults reads generation_config.json or, as Transformers does if there is none, the same keys in config.json.
// With neutral it takes only the end-of-text tokens.
//
// format1 is what jobs in output format 1 took from the same files: they did not know do_sample, suppress_tokens or config.json's keys.
func readDefaults(dir string, neutral bool) (d, format1 defaults, err error) {
	d = defaults{Temperature: 1, TopP: 1, RepetitionPenalty: 1}
	path := filepath.Join(dir, "config.json")
	if err := d.readEOS(path); err != nil {
		return d, d, err
	}
	own := filepath.Join(dir, "generation_config.json")
	if err := d.readEOS(own); err == nil {
		path = own
	} else if !errors.Is(err, fs.ErrNotExist) {
		return d, d, err
	}
	format1 = d
	if neutral {
		return d, format1, nil
	}

	greedy, err := d.readSampling(path)
	if path == own {
		format1 = d
		format1.Suppressed = nil
	}
	if greedy {
		d.Temperature = 0
	}
	return d, format1, err
}

// readEOS takes the end-of-text tokens of a file that names some. A multimodal config may name them only for its text model.
func (d *defaults) readEOS(path string) error {
	var file struct {
		EOS  idList `json:"eos_token_id"`
		Text struct {
			EOS idList `json:"eos_token_id"`
		} `json:"text_config"`
	}
	err := modeldir.ReadJSON(path, &file)
	if file.EOS != nil {
		d.EOS = file.EOS
	} else if file.Text.EOS != nil {
		d.EOS = file.Text.EOS
	}
	if len(d.EOS) > maxEOS {
		return fmt.Errorf("%s: eos_token_id lists %d tokens, and may list at most %d", path, len(d.EOS), maxEOS)
	}
	return err
}

// readSampling takes all that a file sets. greedy says that it turns sampling off, whatever its temperature.
func (d *defaults) readSampling(path string) (greedy bool, err error) {
	var keys map[string]any
	if err := modeldir.ReadJSON(path, &keys); err != nil {
		return false, err
	}
	file := struct {
		*defaults
		Sample bool `json:"do_sample"`
	}{d, true}
	if err := modeldir.ReadJSON(path, &file); err != nil {
		return false, fmt.Errorf("%w; %s", err, neutralAdvice)
	}
	refused := maps.Clone(refusedKeys)
	if file.Sample {
		maps.Copy(refused, refusedSamplingKeys)
	}
	for _, key := range slices.Sorted(maps.Keys(refused)) {
		value, _ := json.Marshal(keys[key]) // it came from JSON
		if !slices.Contains([]string{"null", "[]", "{}", refused[key]}, string(value)) {
			return false, fmt.Errorf("%s sets %s to %.80s, which is not supported; %s", path, key, value, neutralAdvice)
		}
	}
	if len(d.Suppressed) > maxSuppressed {
		return false, fmt.Errorf("%s sets suppress_tokens to %d tokens, and may list at most %d; %s", path, len(d.Suppressed), maxSuppressed, neutralAdvice)
	}
	if key := d.outOfRange(); key != "" {
		return false, fmt.Errorf("%s sets %s to %v, which is out of range; %s", path, key, keys[key], neutralAdvice)
	}
	return !file.Sample, nil
}

// outOfRange names a default that cannot be sampled with, if there is one.
func (d *defaults) outOfRange() string {
	switch {
	case d.Temperature < 0 || d.Temperature > math.MaxFloat32:
		return "temperature"
	case d.TopP <= 0 || d.TopP > 1:
		return "top_p"
	case d.MinP < 0 || d.MinP > 1:
		return "min_p"
	case d.RepetitionPenalty < openai.MinRepetitionPenalty || d.RepetitionPenalty > openai.MaxRepetitionPenalty:
		return "repetition_penalty"
	case d.MaxTokens < 0:
		return "max_new_tokens"
	}
	return ""
}

// String names the defaults as requests do.
func (d defaults) String() string {
	text := fmt.Sprintf("temperature %v, top_p %v, top_k %d, min_p %v, repetition_penalty %v", d.Temperature, d.TopP, d.TopK, d.MinP, d.RepetitionPenalty)
	if d.MaxTokens != 0 {
		text += fmt.Sprintf(", max_tokens %d", d.MaxTokens)
	}
	return text
}
