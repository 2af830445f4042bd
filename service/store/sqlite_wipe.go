package store

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/binary"
	"errors"
	"maps"
	"slices"
)

// secure_delete overwrites a row where it lies. But when SQLite moves rows between pages, it can leave old copies in the
// gap in the middle of a page. VACUUM would drop those, but holds up all writes and needs as much room again. So
// wipeGaps clears the gaps itself. https://www.sqlite.org/fileformat.html#b_tree_pages describes the pages.

const (
	// wipeStep is the pages that are looked at together, and so the most that one turn at the writer changes.
	wipeStep = 256

	// tableLeaf is the first byte of a page of rows. That of a page outside the b-trees is below 6,
	// or else the highest byte of a page number. So it is a sure sign in a file of fewer than maxWipedPages.
	tableLeaf       = 0x0d
	maxWipedPages   = tableLeaf << 24
	leafHeaderBytes = 8
)

// wipeGaps searches the whole file as a reader, and so holds up writes only for the pages that it must change.
func (e *sqlite) wipeGaps(ctx context.Context) error {
	for first := int64(2); ; first += wipeStep { // page 1 holds only the schema
		numbers := make([]int64, wipeStep)
		for i := range numbers {
			numbers[i] = first + int64(i)
		}
		dirty, found, err := dirtyPages(ctx, e, numbers)
		if err == nil && len(dirty) > 0 {
			err = e.wipe(ctx, slices.Sorted(maps.Keys(dirty)))
		}
		if err != nil || found < wipeStep {
			return err
		}
	}
}

// dirtyPages reads pages, and returns by number those whose gaps are not all zeros. It also counts those that exist.
func dirtyPages(ctx context.Context, q querier, numbers []int64) (dirty map[int64][]byte, found int, err error) {
	dirty = map[int64][]byte{}
	err = q.query(ctx, `SELECT pgno, data FROM sqlite_dbpage WHERE pgno IN $1`, []any{numbers}, func(r row) error {
		var number int64
		var page sql.RawBytes
		err := r.Scan(&number, &page)
		if gap := gapOf(page); bytes.Count(gap, []byte{0}) < len(gap) {
			dirty[number] = bytes.Clone(page)
		}
		found++
		return err
	})
	return dirty, found, err
}

func (e *sqlite) wipe(ctx context.Context, numbers []int64) error {
	t, err := e.begin(ctx)
	if err != nil {
		return err
	}
	err = clearGaps(ctx, t, numbers)
	return errors.Join(err, t.end(ctx, err == nil))
}

// clearGaps reads the pages again, since only what was read in this transaction may be written back.
func clearGaps(ctx context.Context, t transaction, numbers []int64) error {
	var count int64
	if err := t.query(ctx, `SELECT * FROM pragma_page_count`, nil, into(&count)); err != nil || count >= maxWipedPages {
		return err
	}
	dirty, _, err := dirtyPages(ctx, t, numbers)
	if err != nil {
		return err
	}
	for number, page := range dirty {
		clear(gapOf(page))
		t.exec(`UPDATE sqlite_dbpage SET data = $2 WHERE pgno = $1`, number, page)
	}
	return t.flush(ctx)
}

// gapOf returns the unused bytes between the offsets of a page's rows and the rows. It is nil for any other page.
func gapOf(page []byte) []byte {
	if len(page) < leafHeaderBytes || page[0] != tableLeaf {
		return nil
	}
	rows := int(binary.BigEndian.Uint16(page[3:]))
	start, end := leafHeaderBytes+2*rows, int(binary.BigEndian.Uint16(page[5:]))
	if start > end || end > len(page) {
		return nil
	}
	return page[start:end]
}
