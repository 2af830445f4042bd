package generate

import (
	"testing"

	"lockstep/model/identity/identitytest"
)

func TestEveryDefaultIsInTheIdentity(t *testing.T) {
	identitytest.Covers(t, defaults.identity)
}
