package quant

// parseMXFP4 reads the dialect of gpt-oss, in which only fused experts are quantised.
func parseMXFP4(s *Scheme, in settings) {
	s.excludeKeys(in, "modules_to_not_convert")
	s.add(pattern{kind: byClass, text: string(Experts)}, mxfp4)
}

func findMXFP4(t *tensors, l layout) {
	groups := ceilDiv(t.Cols, l.blockCols)
	blocks := t.take("blocks", []string{"U8"}, t.Rows, groups, l.blockCols/2)
	t.source.codes = rowCodes{data: blocks.Data, stride: groups * l.blockCols / 2}
	t.scalesByRow("scales", l)
	t.alternating = true
}
