package quant

import "lockstep/device"

// parseModelOpt reads NVIDIA's dialect, in the spelling of config.json or of hf_quant_config.json.
// The config_groups of the former only repeat quant_algo and quantized_layers.
func parseModelOpt(s *Scheme, in settings) {
	s.cache = cacheOf(in, in.spelling("kv_cache_quant_algo", "kv_cache_scheme"))
	for _, key := range []string{"ignore", "exclude_modules"} {
		for _, text := range in.texts(key) {
			s.add(globPattern(text), layout{})
			s.mentioned = append(s.mentioned, text)
		}
	}
	if in.word("quant_algo", "") != "mixed_precision" {
		// The weights are plain if quant_algo is null, or if only a cache's scheme is given.
		if _, stated := in.values["quant_algo"]; in.has("quant_algo") || !stated && s.cache == unsaidCache {
			s.add(pattern{}, modelOptLayout(in))
		}
		return
	}
	layers := in.object("quantized_layers")
	if len(layers.keys) == 0 {
		in.refuse("quantized_layers", "MIXED_PRECISION needs them; download or copy hf_quant_config.json too")
	}
	for _, name := range layers.keys {
		s.add(globPattern(name), modelOptLayout(layers.object(name)))
	}
}

func modelOptLayout(in settings) (l layout) {
	const useModelOpt = "use the model's bf16 release, or one that ModelOpt quantised to FP8, NVFP4 or W4A16_NVFP4"
	switch in.word("quant_algo", "") {
	case "fp8":
		l = layout{code: device.FP8, inputs: device.FP8, static: true}
	case "fp8_per_channel_per_token":
		l = layout{code: device.FP8, blockRows: 1, inputs: device.FP8}
	case "nvfp4":
		l = nvfp4
		l.inputs = device.FP4
	case "w4a16_nvfp4":
		l = nvfp4
	default:
		in.refuse("quant_algo", useModelOpt)
	}
	if l.code == device.FP4 {
		l.blockCols = in.size("group_size", l.blockCols)
	}
	in.refuseAny(useModelOpt+" without AWQ or smoothing", "pre_quant_scale", "has_zero_point")
	return l
}

func findModelOpt(t *tensors, l layout) {
	if l.code == device.FP4 {
		t.nibbleCodes("weight")
		t.globalScale("weight_scale_2", false)
	} else {
		t.byteCodes("F8_E4M3")
	}
	t.scalesByRow("weight_scale", l)
	t.inputScale("input_scale", l)
}
