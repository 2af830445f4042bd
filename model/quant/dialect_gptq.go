package quant

import (
	"strings"

	"lockstep/device"
)

// parseGPTQ reads the dialect of AutoGPTQ and GPTQModel.
func parseGPTQ(s *Scheme, in settings) {
	const useGPTQ = "use a release in the gptq or gptq_v2 format"
	in.refuseAny(useGPTQ, "is_marlin_format")
	in.oneOf("pack_dtype", useGPTQ+", packed in int32", "int32", "torch.int32")
	offset := 0
	if in.oneOf(in.spelling("checkpoint_format", "format"), useGPTQ, "gptq", "gptq_v2") == "gptq" {
		offset = 1
	}

	// The first pattern that matches a module excludes it, or changes its settings.
	dynamic := in.object("dynamic")
	for _, text := range dynamic.keys {
		if expr, excluded := strings.CutPrefix(text, "-:"); excluded {
			s.add(in.regexPattern("dynamic", text, expr), layout{})
			continue
		}
		own := dynamic.object(text).over(in, "bits", "group_size", "sym", "desc_act", "static_groups")
		s.add(in.regexPattern("dynamic", text, strings.TrimPrefix(text, "+:")), gptqLayout(own, offset))
	}
	s.excludeKeys(in, "modules_to_not_convert")
	s.add(pattern{}, gptqLayout(in, offset))

	const only = "modules_in_block_to_quantize"
	if in.is(only, in.values[only].IsArray(), "a list of lists") {
		for _, list := range in.values[only].Array() {
			s.endings = append(s.endings, in.textsIn(only, list)...)
		}
	}
}

func gptqLayout(in settings, zeroOffset int) layout {
	in.refuseAny("use a release without a rotation or an adapter", "rotation", "adapter")
	l := layout{blockRows: 1, blockCols: in.group("group_size", 128), zeros: !in.flag("sym", true), zeroOffset: zeroOffset}
	if l.code = map[int]device.Code{4: device.Int4, 8: device.Int8}[in.size("bits", 0)]; l.code == 0 {
		in.refuse("bits", useOtherWidths)
	}
	if l.zeros && l.code != device.Int4 {
		in.refuse("sym", useSymmetric)
	}
	// With one group, or groups that were fixed before the inputs were ordered, nothing is shuffled.
	if in.flag("desc_act", false) && l.blockCols > 0 && !in.flag("static_groups", false) {
		in.refuse("desc_act", useUnshuffled)
	}
	return l
}

func findGPTQ(t *tensors, l layout) {
	t.source.codes = gptqCodes{data: t.take("qweight", []string{"I32"}, wordsFor(t.Cols, l.code), t.Rows).Data, rows: t.Rows}
	t.groupsFirst(l, inOrder)
	t.groupIndex("g_idx")
	if !t.Bias {
		t.allZero("bias") // which AutoGPTQ gave every module
	}
}
