package sentence

import (
	"testing"

	"lockstep/model/identity/identitytest"
)

func TestEveryFieldOfARecipeIsInItsIdentity(t *testing.T) {
	identitytest.Covers(t, Recipe.Identity, "Prompts", "SkipPrompt")
}
