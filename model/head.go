package model

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"lockstep/device"
	"lockstep/model/identity"
)

const maxLabels = 1 << 16

// Head is what an Embedder makes of a pooled row. The zero Head leaves the row as it is.
type Head struct {
	// These come from the config.json of a ForSequenceClassification class.
	Labels     []string // one for each logit
	Problem    string   // problem_type, or empty
	Activation string   // the class that sentence-transformers applies to a score, or empty
	Pooling    string   // cls, mean or lasttoken
	Padding    []int32  // the token, if any, that lasttoken passes over
	Unbiased   bool     // the layer before the last has no bias

	// These come from the modules of sentence-transformers.
	Tokens []int32 // whose logits are the result
	Dense  []Dense
}

// Dense is a layer whose weights lie outside the model's checkpoint.
type Dense struct {
	Weight, Bias device.Tensor // on the host; Bias may be the zero Tensor
	Activation   HeadActivation
	Digest       string // of the weights
}

// HeadActivation follows a layer of a head.
type HeadActivation string

// The activations, under the names of their classes in torch.nn.
const (
	HeadIdentity HeadActivation = "Identity"
	HeadTanh     HeadActivation = "Tanh"
	HeadReLU     HeadActivation = "ReLU"
	HeadGELU     HeadActivation = "GELU"
)

// Scores reports whether the result is logits, and not an embedding.
func (h Head) Scores() bool { return len(h.Labels)+len(h.Tokens) > 0 }

func (h Head) identityIfSet() identity.Record {
	var dense []string
	for _, d := range h.Dense {
		dense = append(dense, string(d.Activation), d.Digest)
	}
	r := identity.Record{
		identity.IfSet("Labels", h.Labels),
		identity.IfSet("Problem", h.Problem),
		identity.IfSet("Activation", h.Activation),
		identity.IfSet("Pooling", h.Pooling),
		identity.IfSet("Padding", h.Padding),
		identity.IfSet("Unbiased", h.Unbiased),
		identity.IfSet("Tokens", h.Tokens),
		identity.IfSet("Dense", dense),
	}
	if !slices.ContainsFunc(r, identity.Field.Present) {
		return nil
	}
	return r
}

// OutputWidth is the length of the row that an Embedder gives for a sequence.
func (c Config) OutputWidth() int {
	if n := len(c.Head.Dense); n > 0 {
		return c.Head.Dense[n-1].Weight.Rows
	}
	if c.Head.Scores() {
		return len(c.Head.Labels) + len(c.Head.Tokens)
	}
	return c.Hidden
}

// ReadsTokenTypes reports whether the second text of a pair needs MarkSecond.
func (c Config) ReadsTokenTypes() bool { return c.Head.Scores() && c.TokenTypes > 1 }

// classifier is a family's ForSequenceClassification head. The zero value is a decoder's: one layer, on the last token.
type classifier struct {
	dense      string // the layer before the last
	rooted     bool   // it is part of the base model
	activation HeadActivation
	norm       func(b *builder) device.Norm // follows that; may be nil
	out        string

	configure func(f *configFile, h *Head) error // may be nil
}

// classifierClass is empty for a family whose classifiers are not supported.
func (f *family) classifierClass() string {
	if f.nested {
		return ""
	}
	return strings.TrimSuffix(f.classes[0], "Model") + "ForSequenceClassification"
}

func (f *configFile) classifies() bool { return !f.nested && f.is(f.classifierClass()) }

// readHead fills in c.Head if the model is a classifier.
func (f *configFile) readHead(c *Config) (err error) {
	if !f.classifies() {
		return nil
	}
	var keys struct {
		Names   map[string]string `json:"id2label"`
		Count   *int              `json:"num_labels"`
		Problem string            `json:"problem_type"`
		Padding *int32            `json:"pad_token_id"`
		Legacy  string            `json:"sbert_ce_default_activation_function"`
		Library struct {
			Activation string `json:"activation_fn"`
		} `json:"sentence_transformers"`
	}
	if err := f.decode(&keys); err != nil {
		return err
	}
	if !slices.Contains([]string{"", "regression", "single_label_classification", "multi_label_classification"}, keys.Problem) {
		return fmt.Errorf("problem_type %.80q is not supported", keys.Problem)
	}
	h := &c.Head
	*h = Head{Problem: keys.Problem, Activation: cmp.Or(keys.Library.Activation, keys.Legacy), Pooling: "cls"}
	if h.Labels, err = f.labels(keys.Names, keys.Count); err != nil {
		return err
	}
	if f.classifier.dense == "" {
		if h.Pooling = "lasttoken"; keys.Padding != nil {
			h.Padding = []int32{*keys.Padding}
		}
	}
	if f.classifier.configure != nil {
		return f.classifier.configure(f, h)
	}
	return nil
}

// labels puts id2label in order. As in Transformers, a num_labels that disagrees with it wins, and there are two by default.
func (f *configFile) labels(names map[string]string, stated *int) ([]string, error) {
	count := cmp.Or(len(names), 2)
	if stated != nil {
		count = *stated
	}
	if err := f.checkSize("num_labels", count, maxLabels); err != nil {
		return nil, err
	}
	labels := make([]string, count)
	for i := range labels {
		name, named := names[strconv.Itoa(i)]
		if len(names) != count {
			name = "LABEL_" + strconv.Itoa(i)
		} else if !named {
			return nil, fmt.Errorf("id2label has %d labels, but none for id %d", count, i)
		}
		labels[i] = name
	}
	return labels, nil
}

// headLayer is a layer of a head. It meets only a row for each sequence, so every rank holds it whole.
type headLayer struct {
	weight     device.Weight
	activation HeadActivation
	norm       device.Norm // follows the activation, if it has a gain
	in, out    device.Tensor
	spare      device.Tensor
}

// headLayers loads b.Head. e is the model's embedding, which a language-model head may share.
func (b *builder) headLayers(e *embedding) (layers []headLayer) {
	if len(b.Head.Labels) > 0 {
		return b.classifierLayers()
	}
	if len(b.Head.Tokens) > 0 {
		return []headLayer{b.tokenLayer(e)}
	}
	for _, d := range b.Head.Dense {
		layers = append(layers, b.headLayer(d.Activation, linear{matrix: device.DenseMatrix(d.Weight), bias: d.Bias}))
	}
	return layers
}

func (b *builder) classifierLayers() []headLayer {
	names, labels := b.family.classifier, len(b.Head.Labels)
	if names.dense == "" {
		if b.Multipliers.Logits != 0 {
			b.refuse(errors.New("logits_scaling is not supported in a classifier"))
		}
		return []headLayer{b.headLayer(HeadIdentity, b.findSpared("score", labels, b.Hidden, false))}
	}
	if names.rooted {
		names.dense = b.root + names.dense
	}
	first := b.headLayer(names.activation, b.findSpared(names.dense, b.Hidden, b.Hidden, !b.Head.Unbiased))
	if names.norm != nil {
		first.norm = names.norm(b)
	}
	return []headLayer{first, b.headLayer(HeadIdentity, b.findSpared(names.out, labels, b.Hidden, true))}
}

// tokenLayer is the rows of the language-model head for b.Head.Tokens.
func (b *builder) tokenLayer(e *embedding) headLayer {
	if b.LogitCap != 0 || b.Multipliers.Logits != 0 {
		b.refuse(errors.New("LogitScore is not supported for a model that caps or scales its logits"))
	}
	whole := e.whole
	if !b.TiedHead || b.hasLinear(b.headName()) && e.module != b.headName() {
		whole = b.findModule(b.headModule())
	}
	var rows []linear
	for _, id := range b.Head.Tokens {
		rows = append(rows, whole.outputs(int(id), int(id)+1))
	}
	return b.headLayer(HeadIdentity, rows...)
}

func (b *builder) headLayer(a HeadActivation, parts ...linear) headLayer {
	if b.err != nil {
		return headLayer{}
	}
	fused, input := device.Identity, b.input
	if a == HeadGELU {
		fused = device.GELU
	}
	if b.loading() && !parts[0].quantized() {
		input = b.d.InputType(parts[0].matrix.Data.Type)
	}
	outputs := len(parts) * parts[0].outputCount()
	return headLayer{
		weight: b.load(fused, parts...), activation: a, in: b.buffer(input, b.MaxDraws, parts[0].inputCount()),
		out: b.buffer(device.F32, b.MaxDraws, outputs), spare: b.buffer(device.F32, b.MaxDraws, outputs),
	}
}

func (l *headLayer) forward(d device.Device, x device.Tensor) device.Tensor {
	var none device.Tensor
	in, out, spare := l.in.RowRange(0, x.Rows), l.out.RowRange(0, x.Rows), l.spare.RowRange(0, x.Rows)
	d.Elementwise(in, x, none, device.Scaled, 1)
	d.MatMul(out, in, l.weight)
	switch l.activation {
	case HeadTanh:
		d.Elementwise(out, out, none, device.SoftCap, 1)
	case HeadReLU: // a gate this steep is a step, to within 1e-9
		d.Elementwise(spare, out, none, device.Scaled, 0x1p30)
		d.Elementwise(out, out, spare, device.SigmoidGate, 1)
	default:
	}
	if l.norm.Gain.Mem == nil {
		return out
	}
	d.AddNorm(spare, out, none, l.norm)
	return spare
}
