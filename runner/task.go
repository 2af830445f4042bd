package runner

// Task is what a model makes of a text that comes without a request, as a table's row does.
type Task struct {
	URL      string   // to which such a text goes
	Labels   []string // of a classifier, in the order of its probabilities
	Unusable error    // why it can take none, or nil
}
