package collective

import "encoding/json"

// Tell gives root's value, which travels as JSON, to every rank. Root may take for ever.
func Tell[T any](g Host, own T, root int) (theirs T, err error) {
	text, err := json.Marshal(own)
	if err == nil {
		text, err = g.Announce(text, root)
	}
	if err == nil {
		err = json.Unmarshal(text, &theirs)
	}
	return theirs, err
}

// Gather returns the value of each rank. Every rank calls it, at about the same time.
func Gather[T any](g Host, own T) (all []T, err error) {
	all = make([]T, g.Size())
	for r := range all {
		if all[r], err = Tell(g, own, r); err != nil {
			return nil, err
		}
	}
	return all, nil
}
