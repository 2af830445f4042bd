package quant

import (
	"maps"
	"slices"
	"strings"

	"lockstep/device"
)

// compressedFormats are those whose packing the tensors' names and types show.
var compressedFormats = []string{
	"dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized",
	"nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision",
}

// parseCompressed reads the dialect of compressed-tensors, which llm-compressor writes.
func parseCompressed(s *Scheme, in settings) {
	in.oneOf("format", useAnother, compressedFormats...)
	// Sparse weights that are stored with their zeros need nothing.
	in.object("sparsity_config").oneOf("format", "use a release without sparse compression", "dense")
	if transforms := in.object("transform_config"); transforms.says("config_groups") || in.says("transform_config") && !transforms.has("config_groups") {
		in.refuse("transform_config", "use a release without rotations")
	}
	in.refuseAny("save the model again with a recent compressed-tensors", "quantization_config")
	s.cache = cacheOf(in, "kv_cache_scheme")

	ignored := map[string]layout{}
	for _, target := range in.texts("ignore") {
		ignored[target] = layout{}
	}
	s.addTargets(in, "ignore", ignored)

	targets := map[string]layout{} // the last group to name one has it
	groups := in.object("config_groups")
	for _, name := range groups.keys {
		group := groups.object(name)
		group.oneOf("format", useAnother, compressedFormats...)
		l := compressedLayout(group)
		for _, target := range group.texts("targets") {
			targets[target] = l
		}
	}
	s.addTargets(in, "config_groups", targets)
}

// addTargets adds rules in the library's order: names, then patterns in sorted order, then classes.
func (s *Scheme) addTargets(in settings, key string, targets map[string]layout) {
	var patterns, classes []rule
	for _, text := range slices.Sorted(maps.Keys(targets)) {
		if expr, ok := strings.CutPrefix(text, "re:"); ok {
			patterns = append(patterns, rule{in.regexPattern(key, text, expr), targets[text]})
		} else if class := Class(text); class == Linear || class == Embedding {
			classes = append(classes, rule{pattern{kind: byClass, text: text}, targets[text]})
		} else {
			s.add(pattern{kind: byName, text: text}, targets[text])
		}
	}
	s.rules = slices.Concat(s.rules, patterns, classes)
}

// cacheOf reads a KV cache's scheme: the arguments of compressed-tensors, or one of ModelOpt's names.
func cacheOf(in settings, key string) cacheKind {
	if !in.says(key) {
		return unsaidCache
	}
	if !in.values[key].IsObject() {
		if in.word(key, "") == "fp8" {
			return fp8Cache
		}
		return otherCache
	}
	if args := in.object(key); codeOf(args) == device.FP8 && args.flag("symmetric", true) {
		return fp8Cache
	}
	return otherCache
}

// codeOf is the code that quantisation arguments describe, or 0 if it is none of Lockstep's.
func codeOf(args settings) device.Code {
	type number struct {
		kind string
		bits int
	}
	codes := map[number]device.Code{{"int", 8}: device.Int8, {"float", 8}: device.FP8, {"int", 4}: device.Int4, {"float", 4}: device.FP4}
	return codes[number{args.word("type", "int"), args.size("num_bits", 8)}]
}

// compressedLayout reads one of config_groups. Its output_activations are never rounded.
func compressedLayout(group settings) layout {
	if !group.has("weights") {
		return layout{}
	}
	args := group.object("weights")
	args.oneOf("type", useAnother, "int", "float")
	l := layout{code: codeOf(args), zeros: !args.flag("symmetric", true)}
	if l.code == 0 {
		args.refuse("num_bits", useOtherWidths)
	}
	if l.zeros && l.code != device.Int4 {
		args.refuse("symmetric", useSymmetric)
	}
	if args.values["actorder"].IsBool() {
		args.refuseAny(useUnshuffled, "actorder")
	} else {
		args.oneOf("actorder", useUnshuffled, "weight", "static")
	}
	args.refuseAny(useAnother, "dynamic", "sub_block_structure", "scale_block_structure")
	readStrategy(&l, args)

	// Inputs are rounded only to the kind of number that the weights are.
	if group.has("input_activations") {
		inputs := group.object("input_activations")
		if code := codeOf(inputs); code == l.code && code != device.Int4 || code == device.Int8 && l.code == device.Int4 {
			l.inputs = code
			l.static = code != device.FP4 && !inputs.says("dynamic") && inputs.flag("symmetric", true) && inputs.word("strategy", "tensor") == "tensor"
		}
	}
	return l
}

// readStrategy reads which numbers share a scale.
func readStrategy(l *layout, args settings) {
	size, strategy := args.group("group_size", 0), "tensor"
	if size > 0 {
		strategy = "group"
	} else if args.has("group_size") {
		strategy = "channel"
	}
	switch strategy = args.word("strategy", strategy); {
	case strategy == "tensor_group" && l.code == device.FP4 && size == nvfp4.blockCols:
		*l = nvfp4
	case strategy == "group" && l.code == device.FP4 && size == mxfp4.blockCols:
		*l = mxfp4
	case l.code == device.FP4:
		args.refuse("group_size", "use NVFP4, with strategy tensor_group and groups of 16, or MXFP4, with strategy group and groups of 32")
	case strategy == "tensor" && !l.zeros:
	case strategy == "channel":
		l.blockRows = 1
	case strategy == "group":
		l.blockRows, l.blockCols = 1, size
		if size == 0 {
			args.refuse("group_size", "strategy group needs a positive one")
		}
	case strategy == "block" && !l.zeros:
		if l.blockRows, l.blockCols = args.block("block_structure"); l.blockRows == 0 {
			args.refuse("block_structure", "strategy block needs one")
		}
	default:
		args.refuse("strategy", useAnother)
	}
	if l.code != device.FP4 && strings.HasSuffix(args.word("scale_dtype", ""), "uint8") {
		args.refuse("scale_dtype", useAnother)
	}
}

func findCompressed(t *tensors, l layout) {
	packed := t.has("weight_packed")
	switch {
	case l.code == device.FP8:
		t.byteCodes("F8_E4M3")
	case l.code == device.FP4:
		t.nibbleCodes("weight_packed")
	case l.code == device.Int8 && !packed:
		t.byteCodes("I8")
	case !packed && !l.zeros && t.has("weight"):
		stored := t.take("weight", []string{"I8"}, t.Rows, t.Cols)
		t.source.codes = wideCodes{name: stored.Name, data: stored.Data, stride: t.Cols}
	default:
		words := wordsFor(t.Cols, l.code)
		t.source.codes = rowCodes{data: t.take("weight_packed", []string{"I32"}, t.Rows, words).Data, stride: 4 * words, offsetBinary: l.code == device.Int8}
	}
	t.scalesByRow("weight_scale", l)
	if l.scale == twoLevelScales {
		t.globalScale("weight_global_scale", true)
	}
	if l.zeros {
		groups := blocks(t.Cols, l.blockCols)
		stored := t.take("weight_zero_point", []string{"I32"}, wordsFor(t.Rows, l.code), groups)
		t.source.zeros = newZeros(stored, groups, 1, inOrder, l)
	} else {
		t.allZero("weight_zero_point") // which early versions stored for symmetric weights too
	}
	t.storedShape("weight_shape")
	t.groupIndex("weight_g_idx")
	t.inputScale("input_scale", l)
}
