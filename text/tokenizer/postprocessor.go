package tokenizer

import (
	"fmt"

	"github.com/tidwall/gjson"
)

// A postProcessor holds the special tokens that surround a single text.
type postProcessor struct{ before, after []int32 }

// EnsureBOS has the post-processor put bos first, if it puts nothing there. Call it before any text is encoded.
func (t *Tokenizer) EnsureBOS(bos int32) {
	if len(t.post.before) == 0 {
		t.post.before = []int32{bos}
	}
}

// parsePostProcessor returns the layouts of one text and of a pair. It checks that every id is below size.
func parsePostProcessor(stage gjson.Result, size int) (postProcessor, pairTemplate, error) {
	var templates []gjson.Result
	for _, step := range steps(stage, "processors") {
		switch kind := step.Get("type").Str; kind {
		case "ByteLevel": // adjusts offsets only
		case "TemplateProcessing", "BertProcessing", "RobertaProcessing":
			templates = append(templates, step)
		default:
			return postProcessor{}, pairTemplate{}, unsupported("post-processor", kind, "ByteLevel, TemplateProcessing, BertProcessing or RobertaProcessing")
		}
	}
	switch {
	case len(templates) == 0:
		return postProcessor{}, concatenation, nil
	case len(templates) > 1:
		return postProcessor{}, pairTemplate{}, unsupported("post-processor", "a second "+templates[1].Get("type").Str, "only one that adds tokens")
	case templates[0].Get("type").Str == "TemplateProcessing":
		single, err := parseTemplateProcessing(templates[0], size)
		return single, parsePairTemplate(templates[0], size), err
	}
	single, err := parseBertProcessing(templates[0], size)
	return single, bertPair(templates[0].Get("type").Str, single), err
}

// parseBertProcessing serves RoBERTa too, which differs only for pairs of texts.
func parseBertProcessing(step gjson.Result, size int) (postProcessor, error) {
	first, firstOK := parseID(step.Get("cls.1"), size)
	last, lastOK := parseID(step.Get("sep.1"), size)
	if !firstOK || !lastOK {
		return postProcessor{}, fmt.Errorf("%s needs cls and sep tokens with ids below %d", step.Get("type").Str, size)
	}
	return postProcessor{[]int32{first}, []int32{last}}, nil
}

func parseTemplateProcessing(step gjson.Result, size int) (postProcessor, error) {
	var post postProcessor
	tokens := step.Get("special_tokens").Map()
	side, texts := &post.before, 0
	for _, item := range step.Get("single").Array() {
		if item.Get("Sequence").Exists() {
			side = &post.after
			texts++
			continue
		}
		ids, err := specialIDs(item, tokens, size)
		if err != nil {
			return post, err
		}
		*side = append(*side, ids...)
	}
	if texts != 1 {
		return post, unsupported("post-processor template", step.Get("single").Raw, "one that holds the text once")
	}
	return post, nil
}

// specialIDs returns the ids that an item of a template stands for.
func specialIDs(item gjson.Result, tokens map[string]gjson.Result, size int) ([]int32, error) {
	name := item.Get("SpecialToken.id").Str
	token, ok := tokens[name]
	if !ok {
		return nil, fmt.Errorf("the post-processor uses %q without defining it; add it to special_tokens", name)
	}
	var ids []int32
	for _, value := range token.Get("ids").Array() {
		id, ok := parseID(value, size)
		if !ok {
			return nil, fmt.Errorf("the post-processor gives %q the id %s; it must be below %d", name, value.Raw, size)
		}
		ids = append(ids, id)
	}
	return ids, nil
}
