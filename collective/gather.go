package collective

import "encoding/json"

// Gather returns the value of each rank, which travels as JSON. Every rank calls it.
func Gather[T any](g Host, own T) ([]T, error) {
	all := make([]T, g.Size())
	for r := range all {
		text, err := json.Marshal(own)
		if err == nil {
			text, err = g.Announce(text, r)
		}
		if err == nil {
			err = json.Unmarshal(text, &all[r])
		}
		if err != nil {
			return nil, err
		}
	}
	return all, nil
}
