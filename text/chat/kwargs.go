package chat

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"lockstep/text/jinja"
)

// Kwargs holds more variables for a template, such as enable_thinking. The zero value has none.
type Kwargs map[string]jinja.Value

// ParseKwargs reads valid JSON as Python does: keys keep their order, and 1 differs from 1.0.
// Its errors are worded to follow the parameter's name.
func ParseKwargs(data []byte) (Kwargs, error) {
	v, err := jinja.FromJSON(data)
	if err != nil {
		return nil, err
	}
	object, ok := v.(*jinja.Dict)
	if !ok {
		return nil, errors.New("must be an object")
	}
	for name, value := range object.All() {
		// Transformers would act on the last two itself.
		if name == "messages" || name == "chat_template" || name == "continue_final_message" && value != nil && value != false {
			return nil, fmt.Errorf("cannot set %q", name)
		}
	}
	return maps.Collect(object.All()), nil
}

// At returns k with the template's clock stopped at a time.
func (k Kwargs) At(now time.Time) Kwargs {
	stopped := Kwargs{clockFunction: strftimeNow(func() time.Time { return now })}
	maps.Copy(stopped, k)
	return stopped
}

// MapStrings returns a copy of k in which f has rewritten every string, at any depth.
// It leaves the variables' own names, and the values of those that name a token, such as bos_token.
func (k Kwargs) MapStrings(f func(string) string) Kwargs {
	mapped := maps.Clone(k)
	for name, value := range k {
		if !strings.HasSuffix(name, "_token") {
			mapped[name] = jinja.MapStrings(value, f)
		}
	}
	return mapped
}
