package tokenizer

// A behavior says what becomes of the matches when a piece is split on a pattern.
type behavior uint8

const (
	isolated behavior = iota
	removed
	mergedWithPrevious
	mergedWithNext
	contiguous
)

func parseBehavior(name string) (behavior, error) {
	switch name {
	case "Isolated":
		return isolated, nil
	case "Removed":
		return removed, nil
	case "MergedWithPrevious":
		return mergedWithPrevious, nil
	case "MergedWithNext":
		return mergedWithNext, nil
	case "Contiguous":
		return contiguous, nil
	}
	return 0, unsupported("Split behavior", name, "Isolated, Removed, MergedWithPrevious, MergedWithNext or Contiguous")
}

// joins reports whether two adjacent spans belong to one word, given which of
// them are matches.
func (b behavior) joins(left, right bool) bool {
	switch b {
	case mergedWithPrevious:
		return !left && right
	case mergedWithNext:
		return left && !right
	case contiguous:
		return left == right
	default:
		return false
	}
}

// splitOn cuts pieces at a pattern's matches. With invert, the text between the
// matches counts as matching instead.
func splitOn(find pattern, how behavior, invert bool) splitter {
	return func(p piece, next sink) error {
		c := cutter{piece: p, next: next, how: how}
		err := find(p.text, func(start, end int) {
			if c.end < start {
				c.extend(start, invert)
			}
			c.extend(end, !invert)
		})
		if err != nil {
			return err
		}
		if c.end < len(p.text) {
			c.extend(len(p.text), invert)
		}
		c.flush()
		return c.err
	}
}

// A cutter gathers the consecutive spans of a piece into words.
type cutter struct {
	piece      piece
	next       sink
	how        behavior
	start, end int  // the word being gathered
	matched    bool // whether its last span is a match
	err        error
}

func (c *cutter) extend(end int, matched bool) {
	if !c.how.joins(c.matched, matched) {
		c.flush()
	}
	c.end, c.matched = end, matched
}

func (c *cutter) flush() {
	drop := c.how == removed && c.matched
	if c.start < c.end && !drop && c.err == nil {
		c.err = c.next(c.piece.slice(c.start, c.end))
	}
	c.start = c.end
}
