package quant

import "lockstep/device"

// parseFP8 reads the dialect of Transformers and of vLLM, with a scale for each block or for each tensor.
func parseFP8(s *Scheme, in settings) {
	l := layout{code: device.FP8, inputs: device.FP8}
	l.blockRows, l.blockCols = in.block("weight_block_size")
	l.static = in.oneOf("activation_scheme", useAnother, "dynamic", "static") == "static"
	if in.oneOf("scale_fmt", useE4M3, "float", "ue8m0") == "ue8m0" {
		l.scale = powerScales
	}
	in.oneOf("fmt", useE4M3, "e4m3", "e4m3fn", "float8_e4m3fn")
	in.oneOf("expert_dtype", useE4M3, "fp8")
	if in.says("kv_cache_scheme") {
		s.cache = fp8Cache
	}
	s.fp8Tables = in.says("modules_to_convert")
	s.excludeKeys(in, "modules_to_not_convert", "ignored_layers")
	s.add(pattern{}, l)
}

// parseFBGEMM reads Meta's dialect, with a scale for each row. Its activation_scale_ub only bounds the rounding of inputs.
func parseFBGEMM(s *Scheme, in settings) {
	s.excludeKeys(in, "modules_to_not_convert")
	s.add(pattern{}, layout{code: device.FP8, blockRows: 1, inputs: device.FP8})
}

func findFP8(t *tensors, l layout) {
	if t.Transposed {
		t.Rows, t.Cols = t.Cols, t.Rows
		defer t.transpose()
	}
	t.byteCodes("F8_E4M3")
	// Every spelling holds what multiplies the codes.
	t.scalesByRow(t.spelling("weight_scale_inv", "weight_scale", "scale"), l)
	t.inputScale(t.spelling("input_scale", "activation_scale"), l)
}
