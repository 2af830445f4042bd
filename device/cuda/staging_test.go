//go:build cuda

package cuda

import (
	"bytes"
	"testing"

	"lockstep/device"
)

// Together these go round the ring of pinned slots several times, with no Wait between them.
func TestTransfersLargerThanStaging(t *testing.T) {
	d := open(t, Options{})
	shapes := []device.Shape{
		device.Padded(device.F32, 3000, 1001), device.Dense(device.BF16, 5000, 1001), device.Padded(device.F32, 2, slotBytes/4+5),
		device.Padded(device.F16, 3, 1), device.Dense(device.F32, 0, 4), device.Dense(device.F32, 4, 0),
	}
	got := make([][]byte, len(shapes))
	for i, s := range shapes {
		tensor := alloc(t, d, s)
		data := randomBytes(byte(i), s.Rows*rowBytes(tensor))
		d.Write(tensor, data)
		clear(data)
		got[i] = data
		d.Read(got[i], tensor)
	}
	noError(t, device.Sync(d))
	for i, s := range shapes {
		if !bytes.Equal(got[i], randomBytes(byte(i), len(got[i]))) {
			t.Errorf("%+v came back changed", s)
		}
	}
}

func TestEachReadSeesItsOwnMoment(t *testing.T) {
	d := open(t, Options{})
	cell := alloc(t, d, device.Dense(device.F32, 1, 1))
	got, fences := make([]int32, 5*fencesInFlight), make([]device.Fence, 5*fencesInFlight)
	for i := range got {
		d.Write(cell, device.Raw([]int32{int32(i + 1)}))
		d.Read(device.Raw(got[i:i+1]), cell)
		fences[i] = d.Fence()
	}
	for i, fence := range fences {
		if noError(t, d.Wait(fence)); got[i] != int32(i+1) {
			t.Fatalf("read %d got %d", i+1, got[i])
		}
	}
}

func TestLoadLargerThanASlot(t *testing.T) {
	host := device.Dense(device.BF16, 4500, 1100)
	view := device.HostTensor(host, randomBytes(0, host.Bytes())).ColRange(5, 1006)
	for _, float32s := range []bool{false, true} {
		d := open(t, Options{Float32: float32s})
		w, err := d.Load(device.DenseLinear(view.RowRange(0, 7), view.RowRange(7, view.Rows)))
		noError(t, err)
		loaded := w.(*weight).Tensor
		got := device.HostTensor(device.Dense(loaded.Type, loaded.Rows, loaded.Cols), download(t, d, loaded))
		a, b := make([]float32, view.Cols), make([]float32, view.Cols)
		for r := range view.Rows {
			device.Widen(a, got.Row(r), got.Type)
			if device.Widen(b, view.Row(r), view.Type); !bytes.Equal(device.Raw(a), device.Raw(b)) {
				t.Fatalf("row %d differs as %s", r, got.Type)
			}
		}
	}
}

func TestCopy(t *testing.T) {
	d := open(t, Options{})
	// Each is the columns of both tensors, then the first column in each and the number to copy.
	for _, c := range [][4]int{{64, 8, 16, 24}, {64, 2, 8, 24}, {64, 1, 8, 24}, {64, 8, 8, 7}, {61, 0, 0, 8}, {64, 3, 3, 0}, {300_000, 1, 0, 299_000}} {
		s, to, from, cols := device.Dense(device.BF16, 3, c[0]), c[1], c[2], c[3]
		dst, src := alloc(t, d, s), alloc(t, d, s)
		want, data := device.HostTensor(s, randomBytes(1, s.Bytes())), device.HostTensor(s, randomBytes(2, s.Bytes()))
		d.Write(dst, want.Flat().Row(0))
		d.Write(src, data.Flat().Row(0))
		d.Copy(dst.RowRange(1, 3).ColRange(to, to+cols), src.RowRange(0, 2).ColRange(from, from+cols))
		for r := range 2 {
			copy(want.ColRange(to, to+cols).Row(r+1), data.ColRange(from, from+cols).Row(r))
		}
		if !bytes.Equal(download(t, d, dst), want.Flat().Row(0)) {
			t.Errorf("%v: the copy differs", c)
		}
	}
}
