package grammar

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
)

// maxAlternatives is the most forms of array or object that one value can have. Each
// is a reading that every byte of the value must be tried against.
const maxAlternatives = 1000

// A rule is the set of values that satisfy several schemas at once, as a choice of shapes.
type rule struct {
	shapes  []*shape
	schemas []*schema
	// loose keeps every value that any validator could accept, and only what decides
	// whether there is one. It serves to show that the branches of a oneOf are disjoint.
	loose bool

	built       bool
	satisfiable bool
	neededBy    []need
}

// A program is a compiled schema.
type program struct {
	root  *rule
	steps int // that it took
	// scarceNames is set if a name that has been begun may have only endings that its object has used.
	scarceNames bool
}

// A compiler builds the rules of one schema.
type compiler struct {
	reader
	program

	rules        map[string]*rule
	queue        []*rule // those yet to be pruned, in the order first needed
	shapes       int32
	uniqueArrays []uniqueArray

	anyString   *schema
	keys        map[string]*shape // by property name
	mismatching map[[2]*dfa]*dfa  // by the arguments of mismatches
	alike       map[*dfa][]int32
}

func compile(ctx context.Context, text string) (program, error) {
	document, err := parseDocument(text)
	if err != nil {
		return program{}, err
	}
	work := newBudget(ctx)
	c := &compiler{
		reader: reader{document: document, work: work, patterns: map[string]*dfa{}, sources: map[*dfa]string{}},
		rules:  map[string]*rule{}, keys: map[string]*shape{}, mismatching: map[[2]*dfa]*dfa{}, alike: map[*dfa][]int32{},
	}
	err = c.compile()
	c.steps = maxWork - work.left
	// Once the work has run out, other errors may be mere effects of that.
	return c.program, cmp.Or(work.err(), err)
}

func (c *compiler) compile() (err error) {
	if c.draft, err = draftOf(c.document); err != nil {
		return err
	}
	top, err := c.read(c.document)
	if err != nil {
		return err
	}
	if err := c.checkReferences(); err != nil {
		return err
	}
	if err := c.separateBranches(); err != nil {
		return err
	}
	c.anyString = c.newSchema()
	c.anyString.types = typeString
	c.root = c.rule(false, top)
	remains := c.remains()
	if err := c.buildQueue(); err != nil {
		return err
	}
	for i, r := range remains {
		if r != nil && !r.satisfiable {
			return c.exclusions[i].keyword.refuse("cannot be enforced, as %s", c.exclusions[i].problem)
		}
	}
	if !c.root.satisfiable {
		return errors.New("no value satisfies the schema; look for bounds that cross, an enum of the wrong type, " +
			"required recursion, or a oneOf whose branches match the same values")
	}
	return nil
}

// buildQueue builds the rules that have been asked for, and those that they need, and prunes them.
func (c *compiler) buildQueue() error {
	for i := 0; i < len(c.queue); i++ {
		if err := c.build(c.queue[i]); err != nil {
			return err
		}
	}
	for _, a := range c.uniqueArrays {
		if err := c.listValues(a); err != nil {
			return err
		}
	}
	if err := c.work.err(); err != nil {
		return err
	}
	prune(c.queue)
	c.queue = nil
	return nil
}

func (c *compiler) build(r *rule) error {
	if r.built {
		return nil
	}
	r.built = true
	if err := c.expand(r, nil, r.schemas, nil); err != nil {
		return err
	}
	containers := 0
	for _, s := range r.shapes {
		if s.chars == nil {
			containers++
		}
	}
	if containers > maxAlternatives && !r.loose {
		return fmt.Errorf("the schema is too complex: one value has %d alternative arrays and objects, and the limit is %d", containers, maxAlternatives)
	}
	return c.work.err()
}

// checkReferences refuses a schema that is defined as itself.
func (c *compiler) checkReferences() error {
	finished := map[*schema]bool{} // false while a schema is being visited
	var loops func(s *schema) bool
	loops = func(s *schema) bool {
		if done, seen := finished[s]; seen {
			return !done
		}
		finished[s] = false
		finished[s] = !slices.ContainsFunc(slices.Concat(s.all, s.any, s.not), loops)
		return !finished[s]
	}
	for _, ref := range c.refs {
		if loops(ref.parent.schema) {
			return ref.refuse("leads into a circle; recursion must pass through a property or an item")
		}
	}
	return nil
}

// separateBranches finds the branches of each oneOf that share a value, and makes each fail the other.
func (c *compiler) separateBranches() error {
	type overlap struct {
		first, second int
		both          *rule
	}
	overlaps := make([][]overlap, len(c.oneOfs))
	contexts := make([]*schema, len(c.oneOfs))
	for n, o := range c.oneOfs {
		contexts[n] = c.without(o.owner, o.choice)
		for j, second := range o.choice.any {
			for i, first := range o.choice.any[:j] {
				if !c.work.spend(1) {
					return errTooComplex
				}
				overlaps[n] = append(overlaps[n], overlap{i, j, c.rule(true, contexts[n], first, second)})
			}
		}
	}
	if err := c.buildQueue(); err != nil {
		return err
	}
	for n, o := range c.oneOfs {
		branches := o.choice.any
		except := make([][]*schema, len(branches))
		for _, pair := range overlaps[n] {
			if pair.both.satisfiable {
				except[pair.first] = append(except[pair.first], branches[pair.second])
				except[pair.second] = append(except[pair.second], branches[pair.first])
				o.choice.except = except
			}
		}
		for i, others := range o.choice.except {
			if others != nil {
				problem := fmt.Sprintf("branch %d cannot be told from the others; use anyOf, or give each branch a required property with a const of its own", i)
				if c.draft <= draft7 {
					problem += "; the draft in $schema ignores keywords beside $ref, and const before draft 6"
				}
				c.exclusions = append(c.exclusions, exclusion{o.keyword, []*schema{contexts[n], branches[i]}, others, problem})
			}
		}
	}
	return nil
}

// without returns what a schema demands apart from one of its choices.
func (c *compiler) without(owner, choice *schema) *schema {
	c.work.spend(len(owner.all) + len(owner.required)/8)
	rest := c.copyOf(owner)
	rest.all = slices.DeleteFunc(slices.Clone(owner.all), func(s *schema) bool { return s == choice })
	for _, s := range rest.all {
		if s.unchecked { // a discriminator's property is in every output
			rest.required = slices.Concat(rest.required, s.required)
		}
	}
	return rest
}

// remains returns the values that are left by each exclusion that may take away
// more than it should, and nil for the others.
func (c *compiler) remains() []*rule {
	rules := make([]*rule, len(c.exclusions))
	for i, e := range c.exclusions {
		if !c.failuresKnown(e.failed, map[*schema]bool{}) {
			failing := c.newDerived(allTypes)
			failing.not = e.failed
			schemas := append(e.satisfied, failing)
			if e.keyword.name != "oneOf" { // a branch may be there only for other uses of the schema
				schemas = append(schemas, c.surroundings(e.keyword.parent)...)
			}
			rules[i] = c.rule(false, schemas...)
		}
	}
	return rules
}

// surroundings returns the keywords of a schema and of those that hold it in allOf, without their choices and references.
func (c *compiler) surroundings(e *element) (schemas []*schema) {
	for ; e.schema != nil && c.work.spend(20); e = e.parent.parent {
		own := c.copyOf(e.schema)
		own.all, own.not, own.derived = nil, nil, true
		schemas = append(schemas, own)
		if e.parent == nil || e.parent.name != "allOf" || !e.parent.IsArray() {
			break
		}
	}
	return schemas
}

func (c *compiler) copyOf(s *schema) *schema {
	own := c.newSchema()
	id := own.id
	*own = *s
	own.id, own.unchecked, own.opposite = id, false, nil
	return own
}

// rule returns the rule for the values that satisfy all the schemas that are not
// nil. Its shapes come later, which lets rules refer to each other.
func (c *compiler) rule(loose bool, schemas ...*schema) *rule {
	c.work.spend(4 + len(schemas))
	schemas = slices.DeleteFunc(schemas, func(s *schema) bool { return s == nil })
	slices.SortFunc(schemas, func(a, b *schema) int { return cmp.Compare(a.id, b.id) })
	schemas = slices.Compact(schemas)
	var key []byte
	for _, s := range schemas {
		key = binary.BigEndian.AppendUint32(key, uint32(s.id))
	}
	if loose {
		key = append(key, 0)
	}
	r := c.rules[string(key)]
	if r == nil {
		r = &rule{schemas: schemas, loose: loose}
		c.rules[string(key)], c.queue = r, append(c.queue, r)
	}
	return r
}

// expand gives r the shapes that satisfy the term and all of pending, and fail
// all of excluded. It takes each branch of each choice in turn.
func (c *compiler) expand(r *rule, t term, pending, excluded []*schema) error {
	for len(pending) > 0 {
		s := pending[0]
		if pending = pending[1:]; !c.work.spend(1 + (len(t)+len(pending)+len(s.all)+len(excluded)+len(s.not))/8) {
			return errTooComplex
		}
		if slices.Contains(t, s) || r.loose && s.unchecked {
			continue
		}
		t, pending, excluded = append(t, s), slices.Concat(s.all, pending), slices.Concat(excluded, s.not)
		if s.any == nil {
			continue
		}
		for i, branch := range s.any {
			others := excluded
			if s.except != nil {
				others = slices.Concat(excluded, s.except[i])
			}
			if err := c.expand(r, t, append([]*schema{branch}, pending...), others); err != nil {
				return err
			}
		}
		return nil
	}
	m := t.merge(c.work, r.loose)
	if m.types == 0 {
		return nil
	}
	if len(excluded) == 0 || r.loose {
		return c.addShapes(r, t, &m)
	}
	for _, way := range c.waysToFail(nil, t, &m, excluded[0]) {
		if err := c.expand(r, t, []*schema{way}, excluded[1:]); err != nil {
			return err
		}
	}
	return nil
}
