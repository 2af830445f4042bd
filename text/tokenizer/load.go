package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
)

// Load reads tokenizer.json in dir, or else BERT's vocab.txt, and the added and special
// tokens that ReadConfig finds beside it. The lengths to which the file truncates and pads are
// ignored, as Transformers ignores them unless asked.
func Load(dir string) (*Tokenizer, error) {
	return loadFolder(dir, func(c *Config) { c.addEOS = false })
}

// LoadForEmbedding is Load that also heeds add_eos_token, which would spoil a prompt. With lowercase,
// a first normalizer lowercases, as sentence-transformers adds for do_lower_case.
func LoadForEmbedding(dir string, lowercase bool) (*Tokenizer, error) {
	return loadFolder(dir, func(c *Config) { c.lowercase = lowercase })
}

func loadFolder(dir string, adjust func(*Config)) (*Tokenizer, error) {
	path := filepath.Join(dir, "tokenizer.json")
	file, err := readObject(path)
	if errors.Is(err, fs.ErrNotExist) {
		converted, convertErr := ConvertVocabTxt(dir)
		if errors.Is(convertErr, fs.ErrNotExist) {
			return nil, fmt.Errorf("%w; Transformers' tokenizer.save_pretrained writes one", err)
		}
		path, file, err = filepath.Join(dir, "vocab.txt"), gjson.ParseBytes(converted), convertErr
	}
	if err != nil {
		return nil, err
	}
	config, err := ReadConfig(dir)
	if err != nil {
		return nil, err
	}
	adjust(config)
	t, err := build(file, config)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

func build(file gjson.Result, config *Config) (*Tokenizer, error) {
	parts := file.Map()
	pre, err := parsePreTokenizer(parts["pre_tokenizer"])
	if err != nil {
		return nil, err
	}
	side := cmp.Or(config.truncationSide, parts["truncation"].Get("direction").Str)
	t := &Tokenizer{splitters: pre.splitters, truncatesLeft: strings.EqualFold(side, "left")}
	if t.normalizer, err = parseNormalizer(parts["normalizer"]); err != nil {
		return nil, err
	}
	if config.lowercase {
		t.normalizer = append(normalizer{{apply: lowercase}}, t.normalizer...)
	}
	var vocab *vocabulary
	if t.model, vocab, err = parseModel(parts["model"].Map(), pre.byteLevel); err != nil {
		return nil, err
	}
	added := resolveAdded(parts["added_tokens"], config, vocab)
	t.added = added
	t.raw, t.normalized = newAddedMatchers(added, t.normalizer, config.splitSpecial)
	if t.decoding, err = parseDecoding(parts["decoder"], vocab, added, t.normalizer); err != nil {
		return nil, err
	}
	if t.post, t.pair, err = parsePostProcessor(parts["post_processor"], t.Size()); err != nil {
		return nil, err
	}
	if config.addBOS && len(t.post.before) == 0 {
		t.post.before = idOf(added, config.SpecialTokens["bos_token"])
	}
	if config.addEOS && len(t.post.after) == 0 {
		t.post.after = idOf(added, config.SpecialTokens["eos_token"])
	}
	t.bound = boundOf(t.model, t.normalizer, pre, added)
	return t, nil
}

func parseModel(fields map[string]gjson.Result, byteLevel bool) (m model, vocab *vocabulary, err error) {
	switch kind := modelKind(fields); {
	case kind == "BPE":
		if vocab, err = parseVocabulary(fields["vocab"]); err == nil {
			m, err = parseBPE(fields, vocab, byteLevel)
		}
	case kind != "WordPiece" && kind != "Unigram":
		err = unsupported("model", kind, "BPE, Unigram or WordPiece")
	case byteLevel:
		err = unsupported("model", kind+" after ByteLevel", "BPE there")
	case kind == "WordPiece":
		if vocab, err = parseVocabulary(fields["vocab"]); err == nil {
			m, err = parseWordPiece(fields, vocab)
		}
	default:
		var scores []float64
		if vocab, scores, err = parseScoredVocabulary(fields["vocab"]); err == nil {
			m, err = parseUnigram(fields, vocab, scores)
		}
	}
	return m, vocab, err
}

// idOf returns the id of the added token with that text, or none.
func idOf(added []addedToken, text string) []int32 {
	for _, a := range added {
		if a.text == text {
			return []int32{a.id}
		}
	}
	return nil
}

// modelKind infers the type that older files, GPT-2's among them, leave out.
func modelKind(fields map[string]gjson.Result) string {
	switch {
	case fields["type"].Exists():
		return fields["type"].String()
	case fields["merges"].Exists():
		return "BPE"
	case fields["max_input_chars_per_word"].Exists():
		return "WordPiece"
	case fields["vocab"].IsArray():
		return "Unigram"
	}
	return ""
}

// readObject reads a file that holds one JSON object. It uses gjson because
// encoding/json takes several times as long over a vocabulary and loses key order.
func readObject(path string) (gjson.Result, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return gjson.Result{}, err
	}
	text := string(data)
	object := gjson.Parse(text)
	// gjson's own check recurses without a limit. A vocabulary may spell half of a surrogate pair.
	valid := jsontext.Value(data).IsValid(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	if !object.IsObject() || !utf8.ValidString(text) || !valid {
		return gjson.Result{}, fmt.Errorf("%s is not a complete JSON object; download it again", path)
	}
	return object, nil
}

// steps flattens a stage, which is null, one step, or a Sequence that lists
// further stages under key.
func steps(stage gjson.Result, key string) []gjson.Result {
	if stage.Type == gjson.Null {
		return nil
	}
	if stage.Get("type").Str != "Sequence" {
		return []gjson.Result{stage}
	}
	var all []gjson.Result
	for _, inner := range stage.Get(key).Array() {
		all = append(all, steps(inner, key)...)
	}
	return all
}

// flag reads a boolean that may be missing or null.
func flag(object gjson.Result, key string, otherwise bool) bool {
	if v := object.Get(key); v.IsBool() {
		return v.Bool()
	}
	return otherwise
}

func unsupported(stage, name, supported string) error {
	return fmt.Errorf("%s %q is not supported; use a model whose tokenizer has %s", stage, name, supported)
}
