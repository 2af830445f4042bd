package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// Config is what Transformers takes from the files beside tokenizer.json.
type Config struct {
	// SpecialTokens gives the text of each named token, such as bos_token.
	SpecialTokens map[string]string
	// ChatTemplates holds the templates of tokenizer_config.json by name. A lone
	// template is named "default".
	ChatTemplates map[string]string

	added          []addedToken // added_tokens_decoder: these override tokenizer.json's
	fallback       []addedToken // these count only where no token has their text
	splitSpecial   bool         // the text of a special token is ordinary text
	truncationSide string
	lowercase      bool // before the normalizer

	// Transformers 4 wrote these, and for Llama's class obeyed them over the post-processor. Models made with it,
	// such as e5-mistral, which pools its EOS, depend on that. Transformers 5 neither reads nor writes them.
	addBOS, addEOS bool
}

// ReadConfig reads tokenizer_config.json in dir and, if that predates
// added_tokens_decoder, special_tokens_map.json and added_tokens.json. Any of
// them may be missing.
func ReadConfig(dir string) (*Config, error) {
	var files [3]gjson.Result
	for i, name := range []string{"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"} {
		var err error
		if files[i], err = readObject(filepath.Join(dir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		if files[0].Get("added_tokens_decoder").Exists() {
			break
		}
	}
	return parseConfig(files[0], files[1], files[2]), nil
}

// Fingerprint spells out the settings that change the ids of a text. Stored jobs hold a digest of it, so
// its text is frozen: a new setting may only be appended, and only when it is not at its default.
func (c *Config) Fingerprint() string {
	added := "(nil)"
	if c.added != nil {
		each := make([]string, len(c.added))
		for i, a := range c.added {
			each[i] = fmt.Sprintf("tokenizer.addedToken{text:%q, id:%d, special:%t, normalized:%t, singleWord:%t, lstrip:%t, rstrip:%t}",
				a.text, a.id, a.special, a.normalized, a.singleWord, a.lstrip, a.rstrip)
		}
		added = "{" + strings.Join(each, ", ") + "}"
	}
	var special []string
	for _, name := range slices.Sorted(maps.Keys(c.SpecialTokens)) {
		special = append(special, fmt.Sprintf("%q:%q", name, c.SpecialTokens[name]))
	}
	return fmt.Sprintf("[]interface {}{map[string]string{%s}, []tokenizer.addedToken%s, %t, %q, %t, %t}",
		strings.Join(special, ", "), added, c.splitSpecial, c.truncationSide, c.addBOS, c.addEOS)
}

// ExtraTokens spells out what Fingerprint leaves out: the tokens that only added_tokens.json or a list of special
// tokens adds, and that file, the text of tokenizer.json, does not. Most models have none. Its text is frozen too.
func (c *Config) ExtraTokens(file []byte) string {
	known := map[string]bool{}
	for _, object := range gjson.GetBytes(file, "added_tokens").Array() {
		known[parseAdded(object).text] = true
	}
	for _, a := range c.added {
		known[a.text] = true
	}
	var text []byte
	for _, a := range c.fallback {
		if !known[a.text] {
			known[a.text] = true
			text = fmt.Appendf(text, "%q %t %t %t %t %t\n", a.text, a.special, a.normalized, a.singleWord, a.lstrip, a.rstrip)
		}
	}
	return string(text)
}

func parseConfig(config, specialMap, addedIDs gjson.Result) *Config {
	c := &Config{
		SpecialTokens:  classDefaults(config.Get("tokenizer_class").Str),
		ChatTemplates:  parseChatTemplates(config.Get("chat_template")),
		splitSpecial:   flag(config, "split_special_tokens", false),
		truncationSide: config.Get("truncation_side").Str,
	}
	if strings.HasPrefix(config.Get("tokenizer_class").Str, "LlamaTokenizer") {
		c.addBOS, c.addEOS = flag(config, "add_bos_token", false), flag(config, "add_eos_token", false)
	}
	special := c.parseSpecialTokens(config, specialMap)
	for id, token := range config.Get("added_tokens_decoder").ForEach {
		a := parseAdded(token)
		a.id = int32(id.Int())
		c.added = append(c.added, a)
	}
	for text, id := range addedIDs.ForEach {
		isSpecial := slices.ContainsFunc(special, func(a addedToken) bool { return a.text == text.Str })
		c.fallback = append(c.fallback, addedToken{text: text.Str, id: int32(id.Int()), special: isSpecial, normalized: !isSpecial})
	}
	byID := func(a, b addedToken) int { return cmp.Compare(a.id, b.id) }
	slices.SortStableFunc(c.added, byID)
	slices.SortStableFunc(c.fallback, byID)
	c.fallback = append(c.fallback, special...)
	return c
}

// parseSpecialTokens fills c.SpecialTokens from the files, the later winning. It
// returns the special tokens, named or not, in the order in which Transformers
// gives ids to new ones.
func (c *Config) parseSpecialTokens(files ...gjson.Result) []addedToken {
	names := []string{"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}
	values := map[string]gjson.Result{}
	set := func(name string, value gjson.Result) {
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
		values[name] = value
	}
	var unnamed []gjson.Result
	for _, file := range files {
		for key, value := range file.ForEach {
			isList := key.Str == "additional_special_tokens" || key.Str == "extra_special_tokens"
			switch {
			case strings.HasSuffix(key.Str, "_token"):
				set(key.Str, value)
			case isList && value.IsArray():
				unnamed = append(unnamed, value.Array()...)
			case isList && value.IsObject():
				for name, token := range value.ForEach {
					set(name.Str, token)
				}
			}
		}
	}
	var tokens []addedToken
	for _, name := range names {
		value, ok := values[name]
		if !ok {
			continue
		}
		delete(c.SpecialTokens, name) // null cancels the class's default
		if value.Type == gjson.String || value.IsObject() {
			token := parseSpecial(value)
			c.SpecialTokens[name] = token.text
			tokens = append(tokens, token)
		}
	}
	for _, value := range unnamed {
		tokens = append(tokens, parseSpecial(value))
	}
	return tokens
}

// parseSpecial reads a special token given as a string or an AddedToken object.
func parseSpecial(value gjson.Result) addedToken {
	token := addedToken{text: value.Str}
	if value.IsObject() {
		token = parseAdded(value)
		token.normalized = flag(value, "normalized", false)
	}
	token.special = true
	return token
}

// classDefaults returns the named tokens that a Transformers class assumes.
func classDefaults(class string) map[string]string {
	const end = "<|endoftext|>"
	switch strings.TrimSuffix(class, "Fast") {
	case "GPT2Tokenizer":
		return map[string]string{"bos_token": end, "eos_token": end, "unk_token": end}
	case "Qwen2Tokenizer":
		return map[string]string{"eos_token": end, "unk_token": end, "pad_token": end}
	case "LlamaTokenizer":
		return map[string]string{"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
	}
	return map[string]string{}
}

func parseChatTemplates(value gjson.Result) map[string]string {
	templates := map[string]string{}
	switch {
	case value.Type == gjson.String:
		templates["default"] = value.Str
	case value.IsArray():
		for _, entry := range value.Array() {
			templates[entry.Get("name").Str] = entry.Get("template").Str
		}
	case value.IsObject():
		for name, source := range value.ForEach {
			templates[name.Str] = source.Str
		}
	}
	return templates
}
