package httpapi

import (
	"net/http"
	"strconv"

	"lockstep/service/store"
)

// List is a page of a list.
type List[T any] struct {
	Object  string  `json:"object"`
	Data    []T     `json:"data"`
	FirstID *string `json:"first_id,omitempty"`
	LastID  *string `json:"last_id,omitempty"`
	HasMore bool    `json:"has_more"`
}

// listOf shows up to limit rows. One more says that the list goes on.
func listOf[Row, T any](rows []Row, limit int, show func(Row) T) *List[T] {
	list := &List[T]{Object: "list", Data: make([]T, min(len(rows), limit)), HasMore: len(rows) > limit}
	for i := range list.Data {
		list.Data[i] = show(rows[i])
	}
	return list
}

// withIDs adds the ids by which OpenAI's clients turn pages.
func (l *List[T]) withIDs(id func(T) string) *List[T] {
	if n := len(l.Data); n > 0 {
		l.FirstID, l.LastID = new(id(l.Data[0])), new(id(l.Data[n-1]))
	}
	return l
}

// number reads a query parameter from 1 to most.
func number(r *http.Request, name string, usual, most int) (int, error) {
	text := r.URL.Query().Get(name)
	if text == "" {
		return usual, nil
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 || n > most {
		return 0, invalid(name, "%s must be a whole number from 1 to %d", name, most)
	}
	return n, nil
}

// readPage asks for one row more than the limit that it returns.
func readPage(r *http.Request, usual, most int) (p store.Page, limit int, err error) {
	query := r.URL.Query()
	p.After, p.Ascending = query.Get("after"), query.Get("order") == "asc"
	if p.After != "" && !isName(p.After) {
		return p, 0, invalid("after", "after must be an id from this list")
	}
	if order := query.Get("order"); order != "" && order != "asc" && order != "desc" {
		return p, 0, invalid("order", "order must be asc or desc")
	}
	limit, err = number(r, "limit", usual, most)
	p.Limit = limit + 1
	return p, limit, err
}
