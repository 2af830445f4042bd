package model_test

import (
	"testing"

	"lockstep/model"
	"lockstep/model/identity/identitytest"
)

func TestEveryFieldOfAConfigIsInItsIdentity(t *testing.T) {
	identitytest.Covers(t, model.Config.Identity, "DraftLayers")
}
