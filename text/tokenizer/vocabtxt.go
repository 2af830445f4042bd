package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
)

// bertFile is the tokenizer.json of Transformers' BertTokenizer. Stored jobs hold a digest of it, so its text is frozen.
const bertFile = `{"added_tokens":[%s],` +
	`"normalizer":{"type":"BertNormalizer","handle_chinese_chars":%t,"strip_accents":%t,"lowercase":%t},` +
	`"pre_tokenizer":{"type":"BertPreTokenizer"},"decoder":{"type":"WordPiece","prefix":"##"},` +
	`"post_processor":{"type":"BertProcessing","cls":%s,"sep":%s},` +
	`"model":{"type":"WordPiece","unk_token":%s,"continuing_subword_prefix":"##","max_input_chars_per_word":100,"vocab":{%s}}}`

// ConvertVocabTxt returns the tokenizer.json that Transformers' BertTokenizer makes of
// vocab.txt and tokenizer_config.json in dir. Load uses it where that file is missing.
func ConvertVocabTxt(dir string) ([]byte, error) {
	path := filepath.Join(dir, "vocab.txt")
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if !utf8.Valid(data) {
		return nil, fmt.Errorf("%s is not UTF-8; download it again", path)
	}
	options, err := readBertOptions(dir)
	if err != nil {
		return nil, err
	}
	config, err := ReadConfig(dir)
	if err != nil {
		return nil, err
	}
	var vocab, added []string
	ids := map[string]int{}
	for line := range strings.Lines(string(data)) {
		name := strings.TrimRight(line, "\r\n")
		ids[name] = len(vocab)
		vocab = append(vocab, fmt.Sprintf("%s:%d", quote(name), len(vocab)))
	}
	names := map[string]string{}
	for _, role := range []string{"unk", "sep", "pad", "cls", "mask"} {
		name := cmp.Or(config.SpecialTokens[role+"_token"], "["+strings.ToUpper(role)+"]")
		if _, ok := ids[name]; !ok && role != "pad" && role != "mask" {
			return nil, fmt.Errorf("%s lacks the %s_token %q; download it again", path, role, name)
		}
		names[role] = name
		added = append(added, fmt.Sprintf(`{"content":%s,"special":true}`, quote(name)))
	}
	withID := func(role string) string { return fmt.Sprintf("[%s,%d]", quote(names[role]), ids[names[role]]) }
	lower := flag(options, "do_lower_case", true)
	return fmt.Appendf(nil, bertFile, strings.Join(added, ","),
		flag(options, "tokenize_chinese_chars", true), flag(options, "strip_accents", lower), lower,
		withID("cls"), withID("sep"), quote(names["unk"]), strings.Join(vocab, ",")), nil
}

// readBertOptions returns tokenizer_config.json. It refuses the other classes that have a vocab.txt, which split text in their own ways.
func readBertOptions(dir string) (gjson.Result, error) {
	var files [2]gjson.Result
	for i, name := range []string{"tokenizer_config.json", "config.json"} {
		var err error
		if files[i], err = readObject(filepath.Join(dir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return gjson.Result{}, err
		}
	}
	class := cmp.Or(files[0].Get("tokenizer_class").Str, files[1].Get("tokenizer_class").Str, files[1].Get("model_type").Str, "bert")
	family := strings.ToLower(strings.TrimSuffix(strings.TrimSuffix(class, "Fast"), "Tokenizer"))
	if !slices.Contains([]string{"bert", "distilbert", "electra"}, family) {
		return gjson.Result{}, fmt.Errorf("%s has no tokenizer.json, and its vocab.txt is for %s, not BertTokenizer; "+
			"Transformers' tokenizer.save_pretrained writes one", dir, class)
	}
	return files[0], nil
}

// quote spells valid UTF-8 as a JSON string.
func quote(text string) []byte {
	quoted, _ := jsontext.AppendQuote(nil, text)
	return quoted
}
