//go:build cuda

package cuda

import (
	"slices"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/opcheck"
)

// pageTable holds the pages of all the batch's spans in one cache group, span after span.
//
// A recorded pass needs each table at a fixed address, but their lengths vary. Group 0's
// travels in the batch's image, after the padded lists, which spares most models a copy.
// Each other group's has memory of its own.
type pageTable struct {
	pages       []int32
	pagesNeeded int             // in the group's cache
	at          kernels.Address // 0 unless it was staged
	own         device.Tensor   // the zero Tensor in group 0, and in a group without a cache
}

// longestTable is the most entries that a pageTable can have.
func (d *Device) longestTable() int {
	return d.mostSpans() * (max(d.options.MaxContext, opcheck.QuickRows)/kernels.Page + 1)
}

func (d *Device) openPageTable(group int) (err error) {
	t := &d.batch.tables[group]
	if group == 0 || t.own.Mem != nil {
		return nil
	}
	t.pages = make([]int32, 0, d.longestTable())
	t.at = 0
	t.own, err = d.reserve(device.Dense(device.F32, 1, d.longestTable()))
	return err
}

// addPages appends the first count pages of a span to each table, and returns where they start.
func (b *batch) addPages(from *device.PageTable, count int) int32 {
	start := b.tableLength
	b.tableLength += count
	for group, pages := range from {
		if len(pages) == 0 {
			continue
		}
		t := &b.tables[group]
		t.pages = append(t.pages, pages[:count]...)
		t.pagesNeeded = max(t.pagesNeeded, int(slices.Max(pages[:count]))+1)
	}
	return int32(start)
}

// sendPageTables copies the tables that are not part of the image.
func (d *Device) sendPageTables() {
	for group := range d.batch.tables {
		if t := &d.batch.tables[group]; t.own.Mem != nil {
			t.at = address(t.own)
			d.Write(t.own.ColRange(0, len(t.pages)), device.Raw(t.pages))
		}
	}
}
