package store

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
)

// secure_delete overwrites a row where it lies. But when SQLite moves rows between pages, it can leave old copies in the
// gap in the middle of a page. VACUUM would drop those, but holds up all writes and needs as much room again. So
// wipeGaps clears the gaps itself. https://www.sqlite.org/fileformat.html#b_tree_pages describes the pages.

const (
	// wipeStep is the pages that are looked at in one turn at the writer.
	wipeStep = 256

	// tableLeaf is the first byte of a page of rows. That of a page outside the b-trees is below 6,
	// or else the highest byte of a page number. So it is a sure sign in a file of fewer than maxWipedPages.
	tableLeaf       = 0x0d
	maxWipedPages   = tableLeaf << 24
	leafHeaderBytes = 8
)

func (e *sqlite) wipeGaps(ctx context.Context) error {
	for first, more := int64(2), true; more; first += wipeStep { // page 1 holds only the schema
		if err := ctx.Err(); err != nil {
			return err
		}
		t, err := e.begin(ctx)
		if err != nil {
			return err
		}
		more, err = wipeSome(ctx, t, first)
		if err := errors.Join(err, t.end(ctx, err == nil)); err != nil {
			return err
		}
	}
	return nil
}

func wipeSome(ctx context.Context, t transaction, first int64) (more bool, err error) {
	var count int64
	if err := t.query(ctx, `SELECT * FROM pragma_page_count`, nil, into(&count)); err != nil || count >= maxWipedPages {
		return false, err
	}
	for number := first; number < first+wipeStep && number <= count; number++ {
		var page []byte
		if err := t.query(ctx, `SELECT data FROM sqlite_dbpage WHERE pgno = $1`, []any{number}, into(&page)); err != nil {
			return false, err
		}
		if gap := gapOf(page); slices.ContainsFunc(gap, func(b byte) bool { return b != 0 }) {
			clear(gap)
			t.exec(`UPDATE sqlite_dbpage SET data = $2 WHERE pgno = $1`, number, page)
		}
	}
	return first+wipeStep <= count, t.flush(ctx)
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
