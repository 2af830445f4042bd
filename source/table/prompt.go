package table

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"lockstep/internal/excerpt"
	"lockstep/source/table/tablefile"
	"lockstep/text/jinja"
)

// rowVariable holds all the columns, for those whose names are not words. A column of that name hides it.
const rowVariable = "row"

// prompt is the files that make a row's text.
type prompt struct {
	templates []template // the document's, and then any query's
	system    string
	digest    uint64
}

type template struct {
	*jinja.Template
	name string
}

func (p *prompt) load(o Options) (err error) {
	var sources []string
	for _, t := range [][2]string{{"--template", o.Template}, {"--query-template", o.QueryTemplate}} {
		if t[1] == "" {
			continue
		}
		source, err := readText(t[0], t[1])
		if err != nil {
			return err
		}
		if err := p.add(t[1], source); err != nil {
			return err
		}
		sources = append(sources, source)
	}
	if o.System != "" {
		if p.system, err = readText("--system", o.System); err != nil {
			return err
		}
		if p.system = strings.TrimSuffix(p.system, "\n"); strings.TrimSpace(p.system) == "" { // as Jinja drops a template's last one
			return refuse("--system: %s is empty", o.System)
		}
	}
	p.digest = xxh3.HashString(fmt.Sprintf("%q %q", sources, p.system))
	return nil
}

func (p *prompt) add(name, source string) error {
	t, err := jinja.Compile(source)
	if err != nil {
		return refuse("the template %s: %w", name, err)
	}
	p.templates = append(p.templates, template{t.Strict(), name})
	return nil
}

// named lists the columns that a template names.
func (t template) named() []string {
	keys, _ := t.Keys(rowVariable)
	return slices.Concat(slices.DeleteFunc(t.Variables(), func(name string) bool { return name == rowVariable }), keys)
}

func (p *prompt) wanted(idColumn string) (names []string) {
	for _, t := range p.templates {
		names = append(names, t.named()...)
	}
	if idColumn != "" {
		names = append(names, idColumn)
	}
	return names
}

// uses reports whether a template may read a column.
func (t template) uses(column string, all []tablefile.Column) bool {
	if slices.Contains(tablefile.Names(all), rowVariable) {
		return t.Mentions(column)
	}
	keys, only := t.Keys(rowVariable)
	return t.Mentions(column) || t.Mentions(rowVariable) && (!only || slices.Contains(keys, column))
}

// check refuses names that are not columns.
func (p *prompt) check(columns []tablefile.Column, o Options) error {
	names := tablefile.Names(columns)
	if o.IDColumn != "" && !slices.Contains(names, o.IDColumn) {
		return refuse("--id-column %s is not a column; the table has %s", excerpt.Quote(o.IDColumn), tablefile.List(columns))
	}
	for _, t := range p.templates {
		named := t.named()
		if slices.Contains(names, rowVariable) {
			named = t.Variables()
		}
		for _, name := range named {
			at := slices.Index(names, name)
			if at < 0 {
				return refuse(`the template %s reads %s, which is not a column; the table has %s; a name that is not one word is written row["a name"]`,
					t.name, excerpt.Quote(name), tablefile.List(columns))
			} else if columns[at].IsBinary() {
				return refuse("the template %s reads %s, which holds bytes and not text; store it as a string", t.name, excerpt.Quote(name))
			}
		}
	}
	if len(p.templates) > 0 && !slices.ContainsFunc(names, func(name string) bool { return p.templates[0].uses(name, columns) }) {
		return refuse("the template %s reads no column, so every row would get the same prompt; write one as {{ name }}; the table has %s",
			p.templates[0].name, tablefile.List(columns))
	}
	if t, err := jinja.Compile(p.system); err == nil && slices.ContainsFunc(names, t.Mentions) {
		return refuse("--system: %s names a column, but is plain text, the same for every row; move that part to the template", o.System)
	}
	return nil
}
