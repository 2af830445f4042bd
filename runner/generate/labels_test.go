package generate_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

// An echo's logprobs are held to Transformers' elsewhere. These families keep a full cache, a window and recurrent state.
func TestLabelsAreRatedAsAnEchoScoresThem(t *testing.T) {
	const question = "1+2+3+4+5+6+7+8+9+1+2+3+4+5+6+7+8+9="
	turn := func(text string) string { return "<|im_start|>" + text + "<|im_end|>" }
	prompt, labels := turn(question), []string{"4", "4+5", "7*7*7"}
	for _, family := range []string{"llama-biases", "gemma3-text", "qwen3-5"} {
		dir := ofFamily(t, family)
		j := exact(dir)
		j.ranks = 2
		requests := bodies{"rated": {"messages": []map[string]string{{"role": "user", "content": question}}, "labels": labels}}
		for _, text := range []string{"", turn(labels[0]), turn(labels[1]), turn(labels[2])} {
			requests[prompt+text] = map[string]any{"prompt": prompt + text, "add_special_tokens": false, "echo": true, "logprobs": 0, "max_tokens": 0}
		}
		fixture.Must(t, j.try(t.Context(), requests))
		whole := func(text string) (sum float64) {
			for _, logprob := range j.response(t, prompt+text).Choices[0].Logprobs.Values[1:] {
				sum += *logprob
			}
			return sum
		}
		var want [3]float64
		for i, label := range labels {
			want[i] = math.Exp(whole(turn(label)) - whole(""))
		}
		j.response(t, "rated")
		for i := range labels {
			got := gjson.GetBytes(j.results["rated"].Output, fmt.Sprintf("choices.0.labels.%d.probability", i)).Num
			if want := want[i] / (want[0] + want[1] + want[2]); !(math.Abs(got/want-1) < 1e-3) {
				t.Errorf("%s: %q has %g, want %g", dir, labels[i], got, want)
			}
		}
	}
}
