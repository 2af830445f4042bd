// Package convert turns a list of one type into a list of another.
package convert

// All returns f of each item.
func All[From, To any](list []From, f func(From) To) []To {
	converted := make([]To, len(list))
	for i, item := range list {
		converted[i] = f(item)
	}
	return converted
}
