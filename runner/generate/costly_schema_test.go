package generate_test

import (
	"fmt"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

func TestACostlySchemaFailsAloneOnEveryRank(t *testing.T) {
	if testing.Short() {
		t.Skip("each rank uses up the request's allowance")
	}
	var branches []string
	for i := range 3000 {
		branches = append(branches, fmt.Sprintf(`{"type":"string","minLength":%d}`, 400+i))
	}
	costly := `{"anyOf":[` + strings.Join(branches, ",") + `]}`
	body := map[string]any{"prompt": "the", "n": 8, "temperature": 2, "max_tokens": 200}
	j := exact(fixture.Dir(sampled))
	j.ranks, j.limits.Overlap = 2, true
	j.run(t, bodies{
		"costly": with(body, map[string]any{"response_format": format(costly)}),
		"usual":  with(body, map[string]any{"response_format": format(personSchema)}),
	})
	if failure := j.results["costly"].Failure; failure == nil || !strings.Contains(failure.Message, "too much work") {
		t.Errorf("the costly request got %v", failure)
	}
	for _, c := range j.response(t, "usual").Choices {
		if c.FinishReason != "stop" {
			t.Errorf("its neighbour got %q (%s)", c.Text, c.FinishReason)
		}
	}
}
