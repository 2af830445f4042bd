//go:build cuda

package cuda

import (
	"reflect"
	"testing"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

// These values and records of package device reach the kernels without being translated.
func TestKernelsAgreeWithPackageDevice(t *testing.T) {
	for name, pair := range map[string][2]int{
		"F32":              {kernels.F32, int(device.F32)},
		"F16":              {kernels.F16, int(device.F16)},
		"BF16":             {kernels.BF16, int(device.BF16)},
		"Identity":         {kernels.Identity, int(device.Identity)},
		"GELU":             {kernels.GELU, int(device.GELU)},
		"GELUTanh":         {kernels.GELUTanh, int(device.GELUTanh)},
		"GatedSiLU":        {kernels.GatedSiLU, int(device.GatedSiLU)},
		"GatedGELUTanh":    {kernels.GatedGELUTanh, int(device.GatedGELUTanh)},
		"GatedGELU":        {kernels.GatedGELU, int(device.GatedGELU)},
		"GatedClampedSiLU": {kernels.GatedClampedSiLU, int(device.GatedClampedSiLU)},
		"PoolMean":         {kernels.PoolMean, int(device.PoolMean)},
		"PoolFirst":        {kernels.PoolFirst, int(device.PoolFirst)},
		"PoolLast":         {kernels.PoolLast, int(device.PoolLast)},
		"PoolMax":          {kernels.PoolMax, int(device.PoolMax)},
		"MaxExperts":       {kernels.MaxExperts, device.MaxExperts},
		"MaxExpertGroups":  {kernels.MaxExpertGroups, device.MaxExpertGroups},
		"Unseen":           {kernels.Unseen, device.Unseen},
		"NotFinite":        {kernels.NotFinite, device.NotFinite},
		"NoneAllowed":      {kernels.NoneAllowed, device.NoneAllowed},
		"NoLogprobs":       {kernels.NoLogprobs, device.NoLogprobs},
	} {
		if pair[0] != pair[1] {
			t.Errorf("%s is %d in the kernels and %d in package device", name, pair[0], pair[1])
		}
	}
	if !reflect.TypeFor[device.LogitAdjustment]().ConvertibleTo(reflect.TypeFor[kernels.LogitAdjustment]()) {
		t.Error("LogitAdjustment has other fields in the kernels than in package device")
	}
}
