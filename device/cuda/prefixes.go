//go:build cuda

package cuda

import (
	"slices"

	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
)

const (
	// Tiles take a launch and merges of their own, so they must save one in so many of the batch's reads.
	worthSharing = 8
	// A shared prefix is worth a tile from so many rows and pages on.
	leastSharers     = 8
	leastSharedPages = leastPiece / kernels.Page
)

// sharePrefixes finds decoding rows whose page tables start alike. Those pages are then read once for a tile of rows.
func (b *batch) sharePrefixes() {
	if len(b.uncut) < leastSharers || len(b.tables[0].pages) != b.tableLength {
		return
	}
	rows := append(b.sorted[:0], b.uncut...)
	slices.SortStableFunc(rows, func(x, y kernels.Piece) int { return slices.Compare(b.pastPages(x), b.pastPages(y)) })

	// The rows that share move to the front, tile by tile.
	tiles, sharers, saved := &b.tiles[kernels.Shared], 0, 0
	for first := 0; first < len(rows); {
		count, pages := b.sharedBy(rows[first:])
		if count < max(leastSharers, b.fill.tileReads+1) {
			first++
			continue
		}
		end := int32(pages*kernels.Page) / pieceStep * pieceStep
		tiles.list = append(tiles.list, kernels.Tile{Row: int32(sharers), Count: int32(count), SpanEnd: end, Pages: rows[first].Pages})
		saved += (count - b.fill.tileReads) * int(end)
		for range count {
			rows[first].Begin = end
			rows[sharers], rows[first] = rows[first], rows[sharers]
			sharers, first = sharers+1, first+1
		}
	}
	all := 0
	for _, row := range rows {
		all += int(row.End)
	}
	if saved < all/worthSharing {
		tiles.list = tiles.list[:0]
	}
	if len(tiles.list) == 0 {
		return
	}

	b.cutSharedTiles(rows)
	b.unshared.cut(rows, b.fill.pieces, 0)
	for _, m := range b.unshared.merges.list[:sharers] {
		b.sharers.list = append(b.sharers.list, kernels.Sharer{Row: m.Row, Slot: m.Slot})
	}
	if b.bucket > 0 {
		tiles.pad(max(b.bucket/leastSharers, b.fill.tiles))
		b.sharers.pad(b.bucket)
		b.unshared.pad(b.bucket, b.fill.pieces)
		b.unshared.merges.pad(b.bucket)
	}
}

// pastPages is a decoding row's pages before the one that it writes.
func (b *batch) pastPages(row kernels.Piece) []int32 {
	return b.tables[0].pages[row.Pages:][:(row.End-1)/kernels.Page]
}

// sharedBy returns how many of the first sorted rows make a tile, and the pages that they all start with.
// A further row that shares less joins only if the tile then saves more reads.
func (b *batch) sharedBy(rows []kernels.Piece) (count, pages int) {
	common := b.pastPages(rows[0])
	for count = 1; count < min(len(rows), tileRows); count++ {
		own, same := b.pastPages(rows[count]), 0
		for same < min(len(own), len(common)) && own[same] == common[same] {
			same++
		}
		if same < leastSharedPages || count >= leastSharers && count*same < (count-1)*len(common) {
			break
		}
		common = common[:same]
	}
	return count, len(common)
}

// cutSharedTiles cuts the prefixes if their tiles are too few to fill the GPU, and tells each row how many parts its own has.
func (b *batch) cutSharedTiles(rows []kernels.Piece) {
	tiles := &b.tiles[kernels.Shared]
	parts := max(b.fill.tiles/len(tiles.list), 1)
	for i, whole := range tiles.list {
		size := int32(intmath.RoundUp(max(intmath.CeilDiv(int(whole.SpanEnd), parts), leastPiece), pieceStep))
		tiles.list[i].SpanEnd = min(size, whole.SpanEnd)
		part := whole
		for part.Position, part.Index = size, 1; part.Position < whole.SpanEnd; part.Position, part.Index = part.SpanEnd, part.Index+1 {
			part.SpanEnd = min(part.Position+size, whole.SpanEnd)
			tiles.list = append(tiles.list, part)
		}
		for j := range whole.Count {
			rows[whole.Row+j].Slot = part.Index
		}
	}
}
