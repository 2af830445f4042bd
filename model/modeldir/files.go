package modeldir

import (
	"cmp"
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
	"lockstep/text/tokenizer"
)

// AdapterFile marks a PEFT adapter, such as a LoRA, which Transformers applies on top of the weights.
const AdapterFile = "adapter_config.json"

// TokenizerFile defines a tokenizer.
const TokenizerFile = "tokenizer.json"

// VocabFile is BERT's vocabulary, which is read only where there is no TokenizerFile.
const VocabFile = "vocab.txt"

const (
	tokenizerConfigFile = "tokenizer_config.json"
	addedTokensFile     = "added_tokens.json"
	strayTemplateFile   = "additional_chat_templates/default.jinja"
)

// refusedFiles change a model's answers in a way that Lockstep cannot follow. Each has the rest of its message.
//
// No other file that Transformers knows changes the answers of a text model: chat_template.json and
// preprocessor_config.json belong to multimodal processors, the other additional_chat_templates are
// for tools and documents, tokenizer.json supersedes vocab.json, merges.txt and tokenizer.model,
// and Transformers runs a model's Python files only if it is told to trust them.
var refusedFiles = map[string]string{
	AdapterFile: "describes an adapter, which Lockstep cannot apply; merge it into the weights with PEFT's merge_and_unload, " +
		"or if they already include it, use a copy of the folder without this file",
	"custom_generate/generate.py": "replaces the way that the model generates, and Lockstep cannot run it; " +
		"to decode in the usual way, use a copy of the folder without this file",
}

// Files lists the files, beside config.json and the weights, of which Read must know whether the
// model has them. The list may grow once those that are on it are in dir.
func Files(dir string) []string {
	return slices.Concat(modelFiles(), slices.Sorted(maps.Keys(refusedFiles)), TokenizerFiles(dir))
}

// modelFiles are read if the model has them, beside config.json, the weights and the tokenizer.
func modelFiles() []string { return append(quant.Files(), "generation_config.json") }

// TokenizerFiles is the part of Files that belongs to the tokenizer and its chat template.
func TokenizerFiles(dir string) []string {
	files := []string{TokenizerFile, tokenizerConfigFile, "special_tokens_map.json", "chat_template.jinja", strayTemplateFile}
	// A tokenizer_config.json that lists the added tokens supersedes their own file.
	if config, _ := modelfile.Read(filepath.Join(dir, tokenizerConfigFile)); !gjson.GetBytes(config, "added_tokens_decoder").Exists() {
		files = append(files, addedTokensFile)
	}
	return files
}

// refuseFiles names the first of the refusedFiles that dir has.
func refuseFiles(dir string) error {
	for _, name := range slices.Sorted(maps.Keys(refusedFiles)) {
		if has(dir, name) {
			return fmt.Errorf("%s %s", filepath.Join(dir, name), refusedFiles[name])
		}
	}
	return nil
}

// checkFiles refuses damaged files before the packages that parse them read them whole.
func checkFiles(dir string, names []string) error {
	for _, name := range names {
		if err := modelfile.Check(filepath.Join(dir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// HasTokenizer reports whether dir has a tokenizer, sound or not.
func HasTokenizer(dir string) bool { return has(dir, TokenizerFile) || has(dir, VocabFile) }

// readTokenizer returns the TokenizerFile of dir, or the one that its VocabFile stands for.
func readTokenizer(dir string) ([]byte, error) {
	if !has(dir, TokenizerFile) && has(dir, VocabFile) {
		return tokenizer.ConvertVocabTxt(dir)
	}
	return modelfile.Read(filepath.Join(dir, TokenizerFile))
}

func has(dir, name string) bool {
	_, err := os.Lstat(filepath.Join(dir, name))
	return err == nil
}

func checkTokenizer(dir string) error {
	if has(dir, strayTemplateFile) {
		return fmt.Errorf("%s replaces the chat template, and is not read there; save it as chat_template.jinja", filepath.Join(dir, strayTemplateFile))
	}
	if !HasTokenizer(dir) {
		return fmt.Errorf("%s has no %s; name a model or folder that has the same tokenizer with --tokenizer, "+
			"or save it there with Transformers' save_pretrained", dir, TokenizerFile)
	}
	files := TokenizerFiles(dir)
	if !has(dir, TokenizerFile) {
		files = append(files, VocabFile)
	}
	return cmp.Or(checkFiles(dir, files), checkTokenizerConfig(filepath.Join(dir, tokenizerConfigFile)))
}

// checkTokenizerConfig refuses the keys that send Transformers to something other than tokenizer.json.
func checkTokenizerConfig(path string) error {
	config, _ := modelfile.Read(path) // it may be absent, and the tokenizer reports damage
	if code := gjson.GetBytes(config, "auto_map"); code.IsArray() || code.Get("AutoTokenizer").Type != gjson.Null {
		return fmt.Errorf("%s: auto_map names the tokenizer's own Python code, which Lockstep cannot run; "+
			"if that gives the same tokens as %s, remove the key, or name another tokenizer with --tokenizer", path, TokenizerFile)
	}
	if len(gjson.GetBytes(config, "fast_tokenizer_files").Array()) > 0 {
		return fmt.Errorf("%s: fast_tokenizer_files is not supported; save the file that it names as %s, and remove the key", path, TokenizerFile)
	}
	return nil
}
