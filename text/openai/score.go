package openai

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/tidwall/gjson"

	"lockstep/runner"
)

// PoolingURLs are the endpoints that ParsePooling reads, as Endpoint spells them.
func PoolingURLs() []string { return []string{EmbeddingsURL, ClassifyURL, ScoreURL, RerankURL} }

// aliases are vLLM's other names for endpoints.
var aliases = map[string]string{"/score": ScoreURL, "/rerank": RerankURL, "/v2/rerank": RerankURL}

// Aliases lists the other urls under which a server answers the PoolingURLs.
func Aliases() []string { return slices.Sorted(maps.Keys(aliases)) }

// Pair is a query and a document to score.
type Pair struct{ Query, Document string }

func (r *PoolingRequest) readClassify(b *fields) {
	r.readInputs(b)
	r.Logits = !b.flagOr("use_activation", true)
}

func (r *PoolingRequest) readScore(b *fields) {
	queryName, documentName := "text_1", "text_2"
	if !slices.ContainsFunc(b.left, func(f field) bool { return f.name == queryName }) &&
		slices.ContainsFunc(b.left, func(f field) bool { return f.name == "queries" }) {
		queryName, documentName = "queries", "documents"
	}
	queries, documents := b.texts(queryName), b.texts(documentName)
	if len(queries) > 1 && len(queries) != len(documents) {
		b.refuse(CodeInvalid, queryName, "has %d texts for the %d of %q; give one, or as many", len(queries), len(documents), documentName)
	}
	r.readPairs(b, queries, documents, documentName)
}

func (r *PoolingRequest) readRerank(b *fields) {
	query := read[string](b, "query", "a string")
	if query == nil {
		b.refuse(CodeInvalid, "query", "is missing")
	}
	r.TopN = value(b.integer("top_n", 0, math.MaxInt32))
	r.readPairs(b, []string{value(query)}, b.texts("documents"), "documents")
}

func (r *PoolingRequest) readPairs(b *fields, queries, documents []string, param string) {
	r.Param, r.Logits = param, !b.flagOr("use_activation", true)
	r.Instruction = read[string](b, "instruction", "a string")
	if b.failure != nil {
		return
	}
	r.Pairs = make([]Pair, len(documents))
	for i, document := range documents {
		r.Pairs[i] = Pair{queries[i%len(queries)], document}
	}
}

// texts takes a string or a list of them, which must be there.
func (b *fields) texts(name string) (texts []string) {
	given := b.take(b.atMost(name, maxInputs))
	for _, item := range given.Array() { // of which a lone value is the only one
		if item.Type != gjson.String {
			b.refuse(CodeInvalid, name, "must be a string or a list of strings")
			return nil
		}
		texts = append(texts, item.Str)
	}
	if len(texts) == 0 {
		b.refuse(CodeInvalid, name, "is missing or empty")
	}
	return texts
}

// CheckClasses refuses a classification whose response could pass MaxResponseBytes.
func (r *PoolingRequest) CheckClasses(classes int) *runner.Failure {
	if len(r.Inputs)*classes*tokenBytes > MaxResponseBytes {
		return Refuse(CodeInvalid, "input", "the response could take more than the limit of %d MiB; send fewer inputs", MaxResponseBytes>>20)
	}
	return nil
}

// Class is a classifier's answer for one input.
type Class struct {
	Label string
	Probs []float32 // finite
}

// Classified returns the body of a response from ClassifyURL, on one line.
func Classified(classes []Class, model string, tokens int) []byte {
	var out encoder
	index := 0
	list(out.raw(`{"object":"list","data":`), classes, func(c *Class) {
		out.raw(`{"index":`).integer(index).raw(`,"label":`).text([]byte(c.Label))
		list(out.raw(`,"probs":`), c.Probs, func(p *float32) { out.float(*p) })
		out.raw(`,"num_classes":`).integer(len(c.Probs)).raw("}")
		index++
	})
	return out.endPooled(model, tokens)
}

// Scored returns the body of the response to r, given a finite score for each pair. Of equal documents, a ranking has the earlier first.
func (r *PoolingRequest) Scored(scores []float32, model string, tokens int) []byte {
	var out encoder
	order := make([]int, len(scores))
	for i := range order {
		order[i] = i
	}
	if r.URL == ScoreURL {
		list(out.raw(`{"object":"list","data":`), order, func(i *int) {
			out.raw(`{"index":`).integer(*i).raw(`,"object":"score","score":`).float(scores[*i]).raw("}")
		})
		return out.endPooled(model, tokens)
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(scores[b], scores[a]) })
	list(out.raw(`{"results":`), order[:min(cmp.Or(r.TopN, len(order)), len(order))], func(i *int) {
		out.raw(`{"index":`).integer(*i).raw(`,"document":{"text":`).text([]byte(r.Pairs[*i].Document))
		out.raw(`},"relevance_score":`).float(scores[*i]).raw("}")
	})
	return out.endPooled(model, tokens)
}
