package grammar

import (
	"encoding/binary"
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"lockstep/internal/excerpt"
)

const maxPatternBytes = 2048

// patternWork is charged for each pattern, since one mask may have to walk the vocabulary for each.
const patternWork = 3000

// compilePattern accepts the strings in which expr finds a match.
func compilePattern(expr string, work *budget) (*dfa, error) {
	if len(expr) > maxPatternBytes {
		return nil, fmt.Errorf("it is longer than %d bytes", maxPatternBytes)
	}
	expr = respellEscapes(expr)
	if !work.spend(patternWork + parseWork(expr)) {
		return nil, errTooComplex
	}
	tree, err := syntax.Parse(expr, syntax.Perl)
	if bad, ok := errors.AsType[*syntax.Error](err); ok {
		return nil, fmt.Errorf("%s: %s; lookaround and backreferences are not supported", bad.Code, excerpt.Quote(bad.Expr))
	}
	if err != nil {
		return nil, err
	}
	if !work.spend(4 * expandedSize(tree)) {
		return nil, errTooComplex
	}
	program, err := syntax.Compile(tree.Simplify())
	if err != nil {
		return nil, err
	}
	for _, inst := range program.Inst {
		if inst.Op == syntax.InstEmptyWidth && syntax.EmptyOp(inst.Arg)&^(syntax.EmptyBeginText|syntax.EmptyEndText) != 0 {
			return nil, errors.New("word boundaries and multi-line anchors are not supported")
		}
	}
	s := search{program, work, strings.Contains(strings.ToLower(expr), `\s`)}
	d := explore(work, s.close(nil, syntax.EmptyBeginText), s.visit)
	if !work.spend(0) {
		return nil, errTooComplex
	}
	return d, nil
}

// ignoresCase finds a flag that may turn on case folding.
var ignoresCase = regexp.MustCompile(`\(\?[a-zA-Z-]*i`)

// parseWork is at least the work of syntax.Parse, which cannot be stopped. That copies and sorts a table
// for each Unicode class, and where case is ignored, it folds the characters of a range one at a time.
func parseWork(expr string) int {
	const workPerClass, foldsPerStep, lastFolded = 2000, 4, 0x1ffff
	work := 4*len(expr) + workPerClass*strings.Count(strings.ToLower(expr), `\p`)
	if !ignoresCase.MatchString(expr) {
		return work
	}
	for _, afterDash := range strings.Split(expr, "-")[1:] {
		last, _ := utf8.DecodeRuneInString(afterDash)
		if digits, ok := strings.CutPrefix(afterDash, `\x{`); ok {
			digits, _, _ = strings.Cut(digits, "}")
			code, _ := strconv.ParseInt(digits, 16, 32) // a bad one ends the parse
			last = rune(code)
		}
		work += int(min(max(last, 0o777), lastFolded)) / foldsPerStep // no other escape exceeds \777
	}
	return work
}

// expandedSize is about the number of instructions that a parsed pattern compiles to.
func expandedSize(tree *syntax.Regexp) int {
	size := 1
	if tree.Op == syntax.OpLiteral {
		size = len(tree.Rune)
	}
	for _, sub := range tree.Sub {
		size += expandedSize(sub)
	}
	if tree.Op == syntax.OpRepeat {
		size *= max(tree.Min, tree.Max, 1)
	}
	return size
}

// respellEscapes turns ECMAScript's \uXXXX into Go's \x{XXXX}.
func respellEscapes(expr string) string {
	var out strings.Builder
	for {
		before, after, _ := strings.Cut(expr, `\`)
		switch {
		case after == "":
			return out.String() + expr
		case after[0] == 'u' && len(after) >= 5:
			out.WriteString(before + `\x{` + after[1:5] + "}")
			expr = after[5:]
		default:
			out.WriteString(before + `\` + after[:1])
			expr = after[1:]
		}
	}
}

// A search is the subset construction for one program.
type search struct {
	*syntax.Prog
	work       *budget
	namesSpace bool // the pattern has \s or \S
}

// A threadSet lists program counters, four bytes each, in order.
type threadSet string

// matched is the set after a match, when anything may follow.
const matched threadSet = "!"

func (t threadSet) counters() (pcs []uint32) {
	for raw := []byte(t); len(raw) > 0; raw = raw[4:] {
		pcs = append(pcs, binary.BigEndian.Uint32(raw))
	}
	return pcs
}

// close follows all that reads no character, from pending and from the start of
// the program, since a match may begin anywhere.
func (s search) close(pending []uint32, holds syntax.EmptyOp) threadSet {
	var waiting []uint32
	seen := map[uint32]bool{}
	for pending = append(pending, uint32(s.Start)); len(pending) > 0 && s.work.spend(1); {
		pc := pending[len(pending)-1]
		if pending = pending[:len(pending)-1]; seen[pc] {
			continue
		}
		seen[pc] = true
		switch inst := &s.Inst[pc]; inst.Op {
		case syntax.InstMatch:
			return matched
		case syntax.InstAlt, syntax.InstAltMatch:
			pending = append(pending, inst.Out, inst.Arg)
		case syntax.InstCapture, syntax.InstNop:
			pending = append(pending, inst.Out)
		case syntax.InstEmptyWidth:
			if op := syntax.EmptyOp(inst.Arg); op&^holds == 0 {
				pending = append(pending, inst.Out)
			} else if op == syntax.EmptyEndText {
				waiting = append(waiting, pc)
			}
		default:
			waiting = append(waiting, pc)
		}
	}
	slices.Sort(waiting)
	var raw []byte
	for _, pc := range waiting {
		raw = binary.BigEndian.AppendUint32(raw, pc)
	}
	return threadSet(raw)
}

func (s search) visit(t threadSet) (edges []edge[threadSet], accepts bool) {
	if t == matched {
		return appendRange(edges, 0, unicode.MaxRune, matched), true
	}
	pcs := t.counters()
	cuts, targets := s.cuts(pcs), map[string]threadSet{}
	for i, lo := range cuts[:len(cuts)-1] {
		if !s.work.spend(1 + len(pcs)/4) {
			break
		}
		var next []uint32
		var key []byte
		for _, pc := range pcs {
			if inst := &s.Inst[pc]; s.reads(inst, lo) {
				next, key = append(next, inst.Out), binary.BigEndian.AppendUint32(key, pc)
			}
		}
		to, ok := targets[string(key)]
		if !ok {
			to = s.close(next, 0)
			targets[string(key)] = to
		}
		edges = appendRange(edges, lo, cuts[i+1]-1, to)
	}
	return edges, s.close(pcs, syntax.EmptyEndText) == matched
}

// disputed are the characters that are white space or line ends to some regex
// dialects and not to Go's.
const disputed = "\v\x1c\x1d\x1e\x1f\u0085\u00a0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a" +
	"\u2028\u2029\u202f\u205f\u3000\ufeff"

// reads leaves out of . and \S what another dialect would, so that a string
// passes whichever validates it.
func (s search) reads(inst *syntax.Inst, r rune) bool {
	switch {
	case len(inst.Rune) == 0:
		return false
	case inst.Op == syntax.InstRuneAnyNotNL && (r == '\r' || r == '\u2028' || r == '\u2029'):
		return false
	case s.namesSpace && len(inst.Rune) > 1 && !inst.MatchRune(' ') && strings.ContainsRune(disputed, r):
		return false
	}
	return inst.MatchRune(r)
}

// cuts returns the sorted points between which every character is read alike.
func (s search) cuts(pcs []uint32) []rune {
	cuts := []rune{0, unicode.MaxRune + 1, '\r', '\r' + 1, '\u2028', '\u2029' + 1}
	if s.namesSpace {
		for _, r := range disputed {
			cuts = append(cuts, r, r+1)
		}
	}
	for _, pc := range pcs {
		ranges := s.Inst[pc].Rune
		if !s.work.spend(1 + len(ranges)/4) {
			break
		}
		if len(ranges) == 1 { // one character, perhaps in any case
			cuts = append(cuts, ranges[0], ranges[0]+1)
			for r := unicode.SimpleFold(ranges[0]); r != ranges[0]; r = unicode.SimpleFold(r) {
				cuts = append(cuts, r, r+1)
			}
			continue
		}
		for i, r := range ranges {
			cuts = append(cuts, r+rune(i%2))
		}
	}
	slices.Sort(cuts)
	return slices.Compact(cuts)
}
