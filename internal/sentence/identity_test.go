package sentence

import (
	"testing"

	"lockstep/internal/identity/identitytest"
)

func TestEveryFieldOfARecipeIsInItsIdentity(t *testing.T) {
	identitytest.Covers(t, Recipe.Identity)
}
