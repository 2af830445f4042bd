package docs

import (
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// A page is a Markdown file, split into its fenced blocks and the lines outside them.
type page struct {
	prose  []string
	blocks []block
}

type block struct {
	line     int // of the opening fence, from 1
	language string
	text     string
}

func readPage(t *testing.T, path string) page {
	t.Helper()
	text, err := os.ReadFile(path)
	fixture.Must(t, err)
	return parsePage(string(text))
}

func parsePage(text string) page {
	var p page
	var open *block
	for i, line := range strings.Split(text, "\n") {
		language, fence := strings.CutPrefix(line, "```")
		switch {
		case fence && open == nil:
			open = &block{line: i + 1, language: language}
		case fence:
			p.blocks = append(p.blocks, *open)
			open = nil
		case open != nil:
			open.text += line + "\n"
		default:
			p.prose = append(p.prose, line)
		}
	}
	return p
}

var (
	codeSpan    = regexp.MustCompile("`[^`]*`")
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading     = regexp.MustCompile(`^#+ (.*)`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

// links returns the targets of the page's links and images, except those on other sites.
func (p page) links() []string {
	var targets []string
	for _, line := range p.prose {
		for _, match := range link.FindAllStringSubmatch(codeSpan.ReplaceAllString(line, ""), -1) {
			if !strings.Contains(match[1], "://") {
				targets = append(targets, match[1])
			}
		}
	}
	return targets
}

// anchors returns the names that GitHub gives the page's headings.
func (p page) anchors() []string {
	var anchors []string
	uses := map[string]int{}
	for _, line := range p.prose {
		match := heading.FindStringSubmatch(line)
		if match == nil {
			continue
		}
		name := punctuation.ReplaceAllString(strings.ToLower(match[1]), "")
		name = strings.ReplaceAll(name, " ", "-")
		anchor := name
		if uses[name] > 0 {
			anchor += "-" + strconv.Itoa(uses[name])
		}
		uses[name]++
		anchors = append(anchors, anchor)
	}
	return anchors
}

func TestParsePage(t *testing.T) {
	p := parsePage("# The `run` flags, v1.2\n[a](a.md#b), `x[0](y)`, [c](https://c.example) and [`d`](../d)\n" +
		"```sh\n# no heading\n[no](link)\n```\n## Files\n### Files\n")
	if got, want := p.links(), []string{"a.md#b", "../d"}; !slices.Equal(got, want) {
		t.Errorf("the links are %q, want %q", got, want)
	}
	if got, want := p.anchors(), []string{"the-run-flags-v12", "files", "files-1"}; !slices.Equal(got, want) {
		t.Errorf("the anchors are %q, want %q", got, want)
	}
	if want := []block{{line: 3, language: "sh", text: "# no heading\n[no](link)\n"}}; !slices.Equal(p.blocks, want) {
		t.Errorf("the blocks are %+v, want %+v", p.blocks, want)
	}
}
