package model_test

import (
	"testing"

	"lockstep/internal/identity/identitytest"
	"lockstep/internal/model"
)

func TestEveryFieldOfAConfigIsInItsIdentity(t *testing.T) {
	identitytest.Covers(t, model.Config.Identity, "DraftLayers")
}
