package generate

import (
	"testing"

	"lockstep/internal/identity/identitytest"
)

func TestEveryDefaultIsInTheIdentity(t *testing.T) {
	identitytest.Covers(t, defaults.identity)
}
