package quant

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"lockstep/device"
	"lockstep/internal/excerpt"
	"lockstep/model/checkpoint"
)

// Class is a module's class in Transformers, by which a config may pick it.
type Class string

// The classes.
const (
	Linear    Class = "Linear"
	Embedding Class = "Embedding"
	// Conv1D is GPT-2's linear layer, whose plain weight has a row for each input.
	Conv1D Class = "Conv1D"
	// Experts is one projection of all of a layer's experts, in one tensor that has the module's own name.
	Experts Class = "Experts"
)

// Module is a matrix that a model needs.
type Module struct {
	Name       string
	Aliases    []string // what other versions of Transformers call it, and so a config may
	Class      Class
	Rows, Cols int  // outputs and inputs
	Bias       bool // the model reads the module's bias
	// Spared says that libraries may leave it plain without saying so, as they do a head or a router.
	Spared bool
	// Transposed says that fused experts in FP8 are stored with a row for each input, as are their scales.
	Transposed bool
}

// Finder finds the quantised matrices of a checkpoint. It needs only the headers, and may be used concurrently.
type Finder struct {
	scheme Scheme
	ckpt   *checkpoint.Checkpoint

	mu      sync.Mutex
	matcher *matcher
	layouts map[string]layout // of the modules found so far, since a model is built several times
}

// NewFinder is for a checkpoint whose config files give that scheme, which may be zero.
func NewFinder(s Scheme, ckpt *checkpoint.Checkpoint) *Finder {
	return &Finder{scheme: s, ckpt: ckpt, matcher: newMatcher(s.rules), layouts: map[string]layout{}}
}

// codeLeaves end the names of the tensors that may hold a module's weights.
var codeLeaves = []string{"weight_packed", "qweight", "blocks", "weight"}

// tensorName is the name of one of a module's tensors. Fused experts have no module of their own to hold them.
func (m Module) tensorName(leaf string) string {
	if m.Class != Experts {
		return m.Name + "." + leaf
	}
	if rest, ok := strings.CutPrefix(leaf, "weight"); ok {
		return m.Name + rest
	}
	return m.Name + "_" + leaf
}

// weights is the tensor that holds a module's numbers or codes.
func (f *Finder) weights(m Module) (t checkpoint.Raw, plain, ok bool) {
	for _, leaf := range codeLeaves {
		if t, ok = f.ckpt.Raw(m.tensorName(leaf)); ok {
			return t, leaf == "weight" && (slices.Contains(floatTypes, t.Type) || t.Type == "F64"), true
		}
	}
	return t, true, false
}

// Has reports whether the checkpoint has a module's weights, in any form.
func (f *Finder) Has(name string, class Class) bool {
	if f.ckpt.Assumed() {
		return class == Experts && f.scheme.Method == "mxfp4" // which has no other layout
	}
	_, _, ok := f.weights(Module{Name: name, Class: class})
	return ok
}

// Find gives a module's matrix, or the zero Matrix if it is not stored quantised.
func (f *Finder) Find(m Module) (device.Matrix, error) {
	if f.ckpt.Assumed() {
		return f.assume(m)
	}
	l, err := f.layout(m)
	if err != nil || l.code == 0 {
		return device.Matrix{}, err
	}
	t := f.tensors(m, l, 0, 0)
	return t.matrix(), t.err
}

// FindExperts is Find for fused experts, each of which has m's shape. It gives each expert's matrix,
// or if they are gated, its gate and then its up. It gives none if they are not stored quantised.
func (f *Finder) FindExperts(m Module, count int, gated bool) (parts []device.Matrix, err error) {
	if f.ckpt.Assumed() {
		return f.assumeExperts(m, count, gated)
	}
	l, err := f.layout(m)
	if err != nil || l.code == 0 {
		return nil, err
	}
	for e := range count {
		t := f.tensors(m, l, e, count)
		switch whole := t.matrix(); {
		case t.err != nil:
			return nil, t.err
		case !gated:
			parts = append(parts, whole)
		case t.alternating:
			parts = append(parts, everyOtherRow(whole, 0), everyOtherRow(whole, 1))
		default:
			parts = append(parts, whole.RowRange(0, m.Rows/2), whole.RowRange(m.Rows/2, m.Rows))
		}
	}
	return parts, nil
}

func (f *Finder) tensors(m Module, l layout, expert, experts int) *tensors {
	t := &tensors{Module: m, ckpt: f.ckpt, scheme: f.scheme.Method, expert: expert, experts: experts, layout: l, source: newSource()}
	dialects[f.scheme.Method].find(t, l)
	return t
}

func (f *Finder) layout(m Module) (layout, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	l, known := f.layouts[m.Name]
	if known {
		return l, nil
	}
	l, err := f.agree(m)
	if err == nil {
		f.layouts[m.Name] = l
	}
	return l, err
}

// agree gives the layout on which the config and the tensors agree.
func (f *Finder) agree(m Module) (layout, error) {
	stored, plain, ok := f.weights(m)
	if !ok || plain && f.mayBePlain(m) {
		return layout{}, nil
	}
	for _, name := range append([]string{m.Name}, m.Aliases...) {
		l, err := f.matcher.layout(name, m.Class)
		if err != nil || plain && l.code == 0 {
			return layout{}, err
		}
		if !plain && l.code != 0 {
			return l, f.checkClass(m, stored)
		}
	}
	if plain {
		if f.mentions(m) {
			return layout{}, nil
		}
		return layout{}, fmt.Errorf("the config says that %s is quantised by %q, but tensor %s has type %s; "+
			"if it was never quantised, list the module among those that the config leaves out", m.Name, f.scheme.Method, stored.Name, stored.Type)
	}
	return layout{}, fmt.Errorf("tensor %s, of type %s, is quantised, but no quantization_config says that %s is, or how; "+
		"download or copy the model's config files again", stored.Name, stored.Type, m.Name)
}

// mayBePlain reports whether a module may be plain whatever the rules say.
func (f *Finder) mayBePlain(m Module) bool {
	ends := func(ending string) bool { return strings.HasSuffix(m.Name, ending) }
	return m.Spared || m.Class != Linear || len(f.scheme.endings) > 0 && !slices.ContainsFunc(f.scheme.endings, ends)
}

// mentions reports whether some library would take a module to be excluded.
func (f *Finder) mentions(m Module) bool {
	return slices.ContainsFunc(f.scheme.mentioned, func(text string) bool { return strings.Contains(m.Name, text) })
}

// checkClass refuses what a dialect has no agreed way to store, for its rows could be taken for its columns.
func (f *Finder) checkClass(m Module, stored checkpoint.Raw) error {
	method := f.scheme.Method
	if m.Class == Experts && method != "fp8" && method != "mxfp4" {
		return fmt.Errorf("tensor %s holds fused experts quantised by %q, which is not supported; use a release with a tensor for each expert", stored.Name, method)
	}
	if m.Class == Conv1D && method != "gptq" && method != "awq" {
		return fmt.Errorf("tensor %s holds a Conv1D quantised by %q, which is not supported; use the unquantised model with --quantization", stored.Name, method)
	}
	return nil
}

// activationLeaves end the names of the tensors that only say how to round activations or a KV cache.
var activationLeaves = []string{
	".input_scale", ".input_global_scale", ".input_zero_point", ".input_scale_ub", ".activation_scale", "_proj_activation_scale",
	".output_scale", ".output_zero_point", ".prob_scale", ".q_scale",
	".q_zero_point", ".k_zero_point", ".v_zero_point", ".k_global_scale", ".v_global_scale", ".k_proj.k_bias", ".v_proj.v_bias",
}

// cacheLeaves are those that plain weights may come with too.
var cacheLeaves = []string{".kv_scale", ".k_scale", ".v_scale"}

// Aside reports whether a tensor may go unread, because it is not about the weights.
func (s Scheme) Aside(name string) bool {
	ends := func(leaf string) bool { return strings.HasSuffix(name, leaf) }
	return slices.ContainsFunc(cacheLeaves, ends) || !s.IsZero() && slices.ContainsFunc(activationLeaves, ends)
}

// Unread explains a tensor that nothing has read, if it looks like a part of a quantised weight. Otherwise it gives nil.
func (s Scheme) Unread(name string) error {
	leaf := name[strings.LastIndex(name, ".")+1:]
	has := func(part string) bool { return strings.Contains(leaf, part) }
	if s.IsZero() || !slices.ContainsFunc([]string{"scale", "zero", "g_idx", "packed", "qweight"}, has) {
		return nil
	}
	return fmt.Errorf("tensor %s has no place in the %q scheme as the config describes it, and to ignore it could change the answers; "+
		"check that the config belongs to these weights, or %s", excerpt.Quote(name), s.Method, useAnother)
}
