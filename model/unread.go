package model

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"lockstep/internal/excerpt"
)

// otherHeads are modules that only read the last hidden states, for a task that is not being run.
var otherHeads = []string{
	"pooler", "cls", "vocab_transform", "vocab_layer_norm", "vocab_projector", // pretraining
	"score", "classifier", "pre_classifier", "qa_outputs", "multiple_choice_head", "v_head", // fine-tuning
	"mtp", "mtp_layers", "medusa_head", // drafts for speculative decoding
}

// constants end the names of buffers that older Transformers saved, and that follow from the config.
var constants = []string{"rotary_emb.inv_freq", "attn.bias", "attn.masked_bias", "embeddings.position_ids", "embeddings.token_type_ids"}

// checkUnread refuses a tensor that the model may have been trained with, but that the config has no place for.
func (b *builder) checkUnread() error {
	for _, name := range b.ckpt.Names() {
		if b.used[name] || b.harmless(name) || b.Quantization.Aside(name) {
			continue
		}
		if layer, ok := b.layerOf(name); ok && layer >= b.Layers {
			return fmt.Errorf("config.json gives the model %d layers (%s), but the weights have more, such as tensor %s; correct it, or save the model with fewer layers",
				b.Layers, b.family.spelling("num_hidden_layers"), excerpt.Quote(name))
		}
		if err := b.Quantization.Unread(name); err != nil {
			return err
		}
		return fmt.Errorf("tensor %s has no place in the %s model that config.json describes, and to ignore it could change the answers; "+
			"if it is not needed, load the model in Transformers and save it again", excerpt.Quote(name), b.Type)
	}
	return nil
}

// ignore says that the model makes no use of any tensors whose names start with these.
func (b *builder) ignore(prefixes ...string) { b.ignored = append(b.ignored, prefixes...) }

// harmless reports whether the answers are the same without a tensor.
func (b *builder) harmless(name string) bool {
	if layer, ok := b.layerOf(name); ok && layer >= b.Layers {
		return layer < b.Layers+b.DraftLayers
	}
	modules := &b.family.modules
	starts := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
	if slices.ContainsFunc(modules.skipped, starts) || slices.ContainsFunc(b.ignored, starts) {
		return true
	}
	module, _, _ := strings.Cut(strings.TrimPrefix(name, modules.roots[0]), ".")
	if module == lmHead || strings.HasPrefix(name, b.headName()+".") {
		return b.embeds // an Embedder has no use for the head
	}
	isConstant := func(ending string) bool { return strings.HasSuffix("."+name, "."+ending) }
	return slices.Contains(otherHeads, module) || slices.ContainsFunc(constants, isConstant)
}

// layerOf is the number of the layer that a tensor belongs to.
func (b *builder) layerOf(name string) (layer int, ok bool) {
	rest, ok := strings.CutPrefix(name, b.root+b.family.modules.layers)
	number, _, _ := strings.Cut(rest, ".")
	layer, err := strconv.Atoi(number)
	return layer, ok && err == nil
}
