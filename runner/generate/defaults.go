package generate

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"lockstep/internal/identity"
	"lockstep/internal/modeldir"
	"lockstep/internal/openai"
)

// defaults is what a model's files say of a request that does not say otherwise.
// It follows vLLM, which takes these fields of generation_config.json and no others.
type defaults struct {
	Temperature       float64 `json:"temperature"`
	TopP              float64 `json:"top_p"`
	TopK              int     `json:"top_k"`
	MinP              float64 `json:"min_p"`
	RepetitionPenalty float64 `json:"repetition_penalty"`
	MaxTokens         int     `json:"max_new_tokens"` // 0 is unset
	EOS               idList  `json:"eos_token_id"`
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
	}
}

// idList is a token id or a list of them.
type idList []int32

func (l *idList) UnmarshalJSON(data []byte) error {
	if string(data) == "null" {
		return nil
	}
	if data[0] != '[' {
		data = slices.Concat([]byte("["), data, []byte("]"))
	}
	return json.Unmarshal(data, (*[]int32)(l))
}

func readDefaults(dir string, neutral bool) (defaults, error) {
	d := defaults{Temperature: 1, TopP: 1, RepetitionPenalty: 1}
	var config struct {
		EOS idList `json:"eos_token_id"`
	}
	if err := modeldir.ReadJSON(filepath.Join(dir, "config.json"), &config); err != nil {
		return d, err
	}
	d.EOS = config.EOS

	file := d
	path := filepath.Join(dir, "generation_config.json")
	if err := modeldir.ReadJSON(path, &file); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return d, err
	}
	switch {
	case neutral:
		d.EOS = file.EOS
		return d, nil
	case file.Temperature < 0 || file.TopP <= 0 || file.TopP > 1 || file.MinP < 0 || file.MinP > 1 || file.MaxTokens < 0,
		file.RepetitionPenalty < openai.MinRepetitionPenalty || file.RepetitionPenalty > openai.MaxRepetitionPenalty:
		return d, fmt.Errorf("%s sets %v, of which one is out of range; pass --generation-config vllm to run without the file's sampling defaults", path, file)
	}
	return file, nil
}

// String names the defaults as requests do.
func (d defaults) String() string {
	text := fmt.Sprintf("temperature %v, top_p %v, top_k %d, min_p %v, repetition_penalty %v", d.Temperature, d.TopP, d.TopK, d.MinP, d.RepetitionPenalty)
	if d.MaxTokens != 0 {
		text += fmt.Sprintf(", max_tokens %d", d.MaxTokens)
	}
	return text
}
