package modeldir

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/tidwall/gjson"

	"lockstep/model/modelfile"
	"lockstep/model/quant"
)

// AdapterFile marks a PEFT adapter, such as a LoRA, which Transformers applies on top of the weights.
const AdapterFile = "adapter_config.json"

const (
	tokenizerFile       = "tokenizer.json"
	tokenizerConfigFile = "tokenizer_config.json"
	addedTokensFile     = "added_tokens.json"
)

// readFiles are read if the model has them, beside config.json, the weights and the files of their quantisation.
var readFiles = []string{"generation_config.json", tokenizerFile, tokenizerConfigFile, "special_tokens_map.json", "chat_template.jinja"}

// refusedFiles change a model's answers in a way that Lockstep cannot follow. Each has the rest of its message.
//
// No other file that Transformers knows changes the answers of a text model: chat_template.json and
// preprocessor_config.json belong to multimodal processors, the other additional_chat_templates are
// for tools and documents, tokenizer.json supersedes vocab.json, merges.txt and tokenizer.model,
// and Python files run only if an auto_map names them.
var refusedFiles = map[string]string{
	AdapterFile: "describes an adapter, which Lockstep cannot apply; merge it into the weights with PEFT's merge_and_unload, " +
		"or if they already include it, use a copy of the folder without this file",
	"custom_generate/generate.py": "replaces the way that the model generates, and Lockstep cannot run it; " +
		"to decode in the usual way, use a copy of the folder without this file",
	"additional_chat_templates/default.jinja": "replaces the chat template, and is not read there; save it as chat_template.jinja",
}

// Files lists the files, beside config.json and the weights, of which Read must know whether the
// model has them. The list may grow once those that are on it are in dir.
func Files(dir string) []string {
	files := slices.Concat(readFiles, quant.Files(), slices.Sorted(maps.Keys(refusedFiles)))
	// A tokenizer_config.json that lists the added tokens supersedes their own file.
	if config, _ := modelfile.Read(filepath.Join(dir, tokenizerConfigFile)); !gjson.GetBytes(config, "added_tokens_decoder").Exists() {
		files = append(files, addedTokensFile)
	}
	return files
}

// refuseFiles names the first of the refusedFiles that dir has.
func refuseFiles(dir string) error {
	for _, name := range slices.Sorted(maps.Keys(refusedFiles)) {
		path := filepath.Join(dir, name)
		if _, err := os.Lstat(path); err == nil {
			return fmt.Errorf("%s %s", path, refusedFiles[name])
		}
	}
	return nil
}

// checkFiles refuses damaged files before the packages that parse them read them whole.
func checkFiles(dir string) error {
	for _, name := range Files(dir) {
		err := modelfile.Check(filepath.Join(dir, name))
		if _, refused := refusedFiles[name]; err == nil || refused {
			continue
		}
		if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if name == tokenizerFile {
			return fmt.Errorf("%s has no %s; save the tokenizer there with Transformers' save_pretrained", dir, name)
		}
	}
	return checkTokenizerConfig(filepath.Join(dir, tokenizerConfigFile))
}

// checkTokenizerConfig refuses the keys that send Transformers to something other than tokenizer.json.
func checkTokenizerConfig(path string) error {
	config, _ := modelfile.Read(path) // it may be absent, and the tokenizer reports damage
	if code := gjson.GetBytes(config, "auto_map"); code.IsArray() || code.Get("AutoTokenizer").Type != gjson.Null {
		return fmt.Errorf("%s: auto_map names the tokenizer's own Python code, which Lockstep cannot run; "+
			"if that gives the same tokens as %s, remove the key", path, tokenizerFile)
	}
	if len(gjson.GetBytes(config, "fast_tokenizer_files").Array()) > 0 {
		return fmt.Errorf("%s: fast_tokenizer_files is not supported; save the file that it names as %s, and remove the key", path, tokenizerFile)
	}
	return nil
}
