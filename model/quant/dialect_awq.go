package quant

import "lockstep/device"

// awqOrder is the rows that the nibbles of a word hold, from its lowest bits on.
var awqOrder = [8]int{0, 2, 4, 6, 1, 3, 5, 7}

// parseAWQ reads AutoAWQ's dialect, in the spelling of config.json or of quant_config.json.
func parseAWQ(s *Scheme, in settings) {
	const useGEMM = "use an AWQ release of version gemm, with zero points"
	if key := in.spelling("bits", "w_bit"); in.size(key, 4) != 4 {
		in.refuse(key, useOtherWidths)
	}
	in.oneOf(in.spelling("version", "format"), useGEMM, "gemm")
	if !in.flag("zero_point", true) {
		in.refuse("zero_point", useGEMM)
	}
	if in.word("backend", "") == "llm-awq" {
		in.refuse("backend", useGEMM)
	}
	s.excludeKeys(in, "modules_to_not_convert")
	s.add(pattern{}, layout{code: device.Int4, blockRows: 1, blockCols: in.group(in.spelling("group_size", "q_group_size"), 128), zeros: true})
}

func findAWQ(t *tensors, l layout) {
	words := wordsFor(t.Rows, l.code)
	t.source.codes = awqCodes{data: t.take("qweight", []string{"I32"}, t.Cols, words).Data, words: words, cols: t.Cols}
	t.groupsFirst(l, awqOrder)
}
