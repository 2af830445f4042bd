package model_test

import (
	"testing"

	"lockstep/model"
	"lockstep/model/identity/identitytest"
)

func TestEveryFieldOfAConfigIsInItsIdentity(t *testing.T) {
	// Package quant tests the fields of a Scheme that only it can set.
	identitytest.Covers(t, model.Config.Identity, "DraftLayers", "OwnCode", "Precision",
		"Quantization.rules", "Quantization.mentioned", "Quantization.endings", "Quantization.cache", "Quantization.fp8Tables")
}
