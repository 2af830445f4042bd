package store

import "context"

// Statements are written once, in what both engines accept. Their arguments are $1, $2 and so on,
// and "IN $1" takes a []int64. Text that a user chose, and that must come back exactly, is a BLOB,
// since PostgreSQL's TEXT holds neither NUL nor invalid UTF-8.
//
// To read an index in order, a statement says "a BETWEEN $1 AND $1 ORDER BY a, id". With "a = $1",
// PostgreSQL may walk the primary key instead, through every finished row.

// row is the current row of a query.
type row interface{ Scan(dest ...any) error }

// querier runs a statement, and calls each for every row. each must not run statements.
type querier interface {
	query(ctx context.Context, sql string, args []any, each func(row) error) error
}

// engine is what differs between SQLite and PostgreSQL. Its own queries see the last commit.
type engine interface {
	querier
	// begin waits until no other transaction is open. One goroutine calls it.
	begin(ctx context.Context) (transaction, error)
	// checkRoom fails if the disk is known to be full.
	checkRoom() error
	// makeRoom gives up some disk space that was set aside for deletions, and reports whether there was any.
	makeRoom() bool
	// tidy returns some unused space to the disk. With scrub, it also wipes old copies of deleted rows.
	tidy(ctx context.Context, scrub bool) error
	close() error
	String() string
}

type transaction interface {
	querier
	// exec runs a statement by the next query or flush, which returns its error.
	exec(sql string, args ...any)
	flush(ctx context.Context) error
	// define runs statements that change the schema.
	define(ctx context.Context, sql string) error
	// end commits what has been flushed, or rolls it back.
	end(ctx context.Context, commit bool) error
}

// into scans a row into dest, which stays as it is if there is none.
func into(dest ...any) func(row) error {
	return func(r row) error { return r.Scan(dest...) }
}

// collect returns a value for each row.
func collect[T any](ctx context.Context, q querier, scan func(row, *T) error, sql string, args ...any) (all []T, err error) {
	err = q.query(ctx, sql, args, func(r row) error {
		all = append(all, *new(T))
		return scan(r, &all[len(all)-1])
	})
	return all, err
}

// column scans a row of one column, for collect.
func column[T any](r row, v *T) error { return r.Scan(v) }
