package quant

import (
	"fmt"
	"path"
	"regexp"
	"strings"
	"time"

	"github.com/dlclark/regexp2/v2"

	"lockstep/internal/excerpt"
)

// Python's regular expressions backtrack, so a config could keep a match going for ever.
var (
	maxMatchTime = 2 * time.Second  // of one pattern on one name
	maxTotalTime = 60 * time.Second // of all on all
)

// maxPatternBytes is far beyond any published pattern.
const maxPatternBytes = 1 << 16

// pattern picks modules. The zero pattern picks all.
type pattern struct {
	kind patternKind
	text string          // as the config has it
	re   *regexp2.Regexp // of byRegex, and of a byKey that is more than a name
}

type patternKind uint8

const (
	everything patternKind = iota
	byName
	byClass
	byRegex // from the start of a name, as Python's re.match
	byGlob  // as Python's fnmatch
	// byKey is Transformers' rule: a regular expression for a module or one that holds it, or else the end of a name.
	byKey
)

// Python reads these constructs differently from regexp2: an interval without a start, and a POSIX class.
var foreignSyntax = regexp.MustCompile(`\{,[0-9]*\}|\[:\^?[a-z]+:\]`)

// regex compiles expr, which is made of text, to match at the start of a name.
func (s settings) regex(key, text, expr string) *regexp2.Regexp {
	if *s.err != nil {
		return nil
	}
	if len(expr) <= maxPatternBytes && !foreignSyntax.MatchString(expr) {
		// The RE2 option adds Python's (?P<name>), and takes nothing away.
		if re, err := regexp2.Compile(`\A(?:`+expr+`)`, regexp2.RE2); err == nil {
			re.MatchTimeout = maxMatchTime
			return re
		}
	}
	s.fail(key, "has the pattern %s, which Lockstep cannot read; list the modules by name", excerpt.Quote(text))
	return nil
}

// regexPattern is for a text whose regular expression is expr.
func (s settings) regexPattern(key, text, expr string) pattern {
	return pattern{kind: byRegex, text: text, re: s.regex(key, text, expr)}
}

// keyPattern is for an entry of a list such as modules_to_not_convert.
func (s settings) keyPattern(key, text string) pattern {
	p := pattern{kind: byKey, text: text}
	if strings.ContainsAny(text, `\+*?()|[]{}^$`) {
		// Some lists have globs such as "*.gate", which as they stand are no regular expressions.
		expr := text
		if strings.HasPrefix(expr, "*") {
			expr = "." + expr
		}
		p.re = s.regex(key, text, `(?:`+expr+`)(?:(?<=\.)|(?=\.|$))`)
	}
	return p
}

func globPattern(text string) pattern {
	if !strings.ContainsAny(text, "*?[") {
		return pattern{kind: byName, text: text}
	}
	return pattern{kind: byGlob, text: text}
}

// matches reports whether the pattern picks a module.
func (p pattern) matches(name string, class Class) (bool, error) {
	switch {
	case p.kind == everything:
		return true, nil
	case p.kind == byName:
		return name == p.text, nil
	case p.kind == byClass:
		return string(class) == p.text, nil
	case p.kind == byGlob:
		if !strings.HasPrefix(name, p.text[:strings.IndexAny(p.text, "*?[")]) {
			return false, nil
		}
		ok, _ := path.Match(strings.ReplaceAll(p.text, "[!", "[^"), name) // a stray bracket matches no module
		return ok, nil
	case p.kind == byKey && strings.HasSuffix(name, p.text):
		return true, nil
	case p.re == nil:
		rest, ok := strings.CutPrefix(name, p.text)
		return ok && (strings.HasPrefix(rest, ".") || strings.HasSuffix(p.text, ".")), nil
	}
	ok, err := p.re.MatchString(name)
	if err != nil {
		return false, fmt.Errorf("the quantisation config's pattern %s takes too long to match; list the modules by name", excerpt.Quote(p.text))
	}
	return ok, nil
}

// matcher finds the first rule for a module. Configs may list every module by name, so names are looked up.
type matcher struct {
	rules  []rule
	named  map[string]int // the first rule for each name
	others []int
	spent  time.Duration
}

func newMatcher(rules []rule) *matcher {
	m := &matcher{rules: rules, named: map[string]int{}}
	for i, r := range rules {
		if r.kind != byName {
			m.others = append(m.others, i)
		} else if _, taken := m.named[r.text]; !taken {
			m.named[r.text] = i
		}
	}
	return m
}

// layout is that of the first rule that matches, or the zero layout.
func (m *matcher) layout(name string, class Class) (layout, error) {
	first, named := m.named[name]
	if at := strings.Index(name, ".experts."); !named && at >= 0 {
		first, named = m.named[name[:at]+".experts"] // which stands for all that it holds
	}
	start := time.Now()
	defer func() { m.spent += time.Since(start) }()
	for n, i := range m.others {
		if named && i > first {
			break
		}
		r := m.rules[i]
		if (r.re != nil || n%1024 == 0) && m.spent+time.Since(start) > maxTotalTime {
			return layout{}, fmt.Errorf("the quantisation config's %d patterns take too long to match; list the modules by name", len(m.others))
		}
		if ok, err := r.matches(name, class); ok || err != nil {
			return r.layout, err
		}
	}
	if named {
		return m.rules[first].layout, nil
	}
	return layout{}, nil
}
